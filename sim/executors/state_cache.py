"""Recurrent state: of each running request, and at the end of each block for later prefix hits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sim.core.evidence import Piece
from sim.kv.block_ids import BlockIds
from sim.models.weights import RecurrentLayer
from sim_kernels.arrays import Floats, Ints
from sim_kernels.recurrence import scan, sigmoid

_JUNK = 3.0  # in what nobody has written


class Member(NamedTuple):
    """A piece, and what the persistent batch says of its state."""

    piece: Piece
    first_row: int
    slot: int
    accepted: int  # drafts in its step before, which selects among the states that that step left
    resumes: bool  # from its slot. Else it starts afresh, or after a prefix hit.
    placeholders: int  # rows that pad a one-token prefill to a decode's size


def state_after_prefill(states: Floats, tokens: int) -> Floats:
    """`states` is as `scan` gives it, and goes on past the real tokens for any placeholders."""
    last: Floats = states[tokens]
    return last


class StateCache:
    """A slot has a state for each row of a decode, since a recurrence cannot be rolled back."""

    def __init__(
        self,
        layers: Sequence[RecurrentLayer],
        drafts: int,
        block_size: int,
        keeps_checkpoints: bool,
        after_prefill: Callable[[Floats, int], Floats],
    ) -> None:
        self._junk = np.full((len(layers), len(layers[0].keep_bias)), _JUNK, layers[0].keep_bias.dtype)
        self._drafts = drafts
        self._block_size = block_size
        self._keeps_checkpoints = keeps_checkpoints
        self._after_prefill = after_prefill
        self._ids = BlockIds(0, 0)
        self._slot_of: dict[int, int] = {}
        self._slots: list[Floats] = []  # each [1 + drafts, layers, width]
        self.checkpoints: dict[int, Floats] = {}  # by full-attention block; each [layers, width]

    def allocate(self, request: int) -> int:
        (slot,) = self._ids.take(1)
        if slot == len(self._slots):
            self._slots.append(np.stack([self._junk] * (1 + self._drafts)))
        self._slot_of[request] = slot
        return slot

    def release(self, request: int) -> None:
        self._ids.give([self._slot_of.pop(request)])

    def prefilled(self, request: int) -> Floats:
        """A view of the state that a prefill leaves."""
        state: Floats = self._slots[self._slot_of[request]][0]
        return state

    def run(
        self, number: int, layer: RecurrentLayer, keep: Floats, value: Floats, members: Sequence[Member], dummies: Ints
    ) -> tuple[Floats, Floats]:
        """The state before and after each row, in the recurrent layer of that number."""
        before, after = np.zeros_like(keep), np.zeros_like(keep)
        idle_keep = sigmoid(layer.keep_bias)[None]  # a row of padding has an input of zeros
        # A hit may be on a block that this step fills, and its writer starts earlier.
        for member in sorted(members, key=lambda member: member.piece.start):
            piece = member.piece
            rows = slice(member.first_row, member.first_row + piece.rows)
            own_keep = np.concatenate([keep[rows], idle_keep.repeat(member.placeholders, 0)])
            own_value = np.concatenate([value[rows], np.zeros_like(own_keep[piece.rows :])])
            states = scan(self._first_state(member)[number], own_keep, own_value)
            before[rows], after[rows] = states[: piece.rows], states[1 : piece.rows + 1]
            if piece.prefill:
                self._slots[member.slot][0, number] = self._after_prefill(states, piece.rows)
            else:
                self._slots[member.slot][: piece.rows, number] = after[rows]
            if self._keeps_checkpoints:
                self._checkpoint(number, piece, states)
        for slot in dummies[dummies >= 0]:
            self._slots[slot][0, number] *= idle_keep[0]
        return before, after

    def _first_state(self, member: Member) -> Floats:
        piece = member.piece
        if member.resumes:
            state: Floats = self._slots[member.slot][member.accepted]
            return state
        if not piece.start:
            return np.zeros_like(self._junk)
        blocks = piece.table[: piece.start // self._block_size]
        return self.checkpoints.get(blocks[-1], self._junk) if blocks else self._junk

    def _checkpoint(self, number: int, piece: Piece, states: Floats) -> None:
        """Like KV, one that a rejected draft left is written again before anyone can hit its block."""
        size = self._block_size
        for column in range(piece.start // size, min((piece.start + piece.rows) // size, len(piece.table))):
            checkpoint = self.checkpoints.get(piece.table[column], self._junk).copy()
            checkpoint[number] = states[(column + 1) * size - piece.start]
            self.checkpoints[piece.table[column]] = checkpoint
