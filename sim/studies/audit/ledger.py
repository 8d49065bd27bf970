"""What each KV slot holds and who wrote it, by the recording's real token ids."""

from collections.abc import Collection

import numpy as np

from sim.studies.audit.text import PLACEHOLDER, Keys, Text, prefix_keys
from sim_kernels.arrays import Ints

NOBODY = -1
PADDING = -2


class Ledger:
    """Only blocks that the recording uses take memory. They are numbered from 0, and -1 is any other block.

    Slots here follow that numbering. Those of block -1 lie at the end of each array, and are never written.
    """

    def __init__(self, blocks: Collection[int], block_size: int) -> None:
        self.block_size = block_size
        self.num_blocks = len(blocks)
        self._ids = np.array([*sorted(blocks), np.iinfo(np.int64).max], np.int64)
        slots = (len(blocks) + 1) * block_size
        self.keys: Keys = np.zeros(slots, np.uint64)
        self.tokens = np.zeros(slots, np.int64)
        self.positions = np.full(slots, -1, np.int32)
        self.writers = np.full(slots, NOBODY, np.int32)
        self.steps = np.zeros(slots, np.int64)
        self._after_placeholder = np.zeros(slots, bool)

    def own_blocks(self, recorded: Ints) -> Ints:
        places = self._ids.searchsorted(recorded)
        return np.where((self._ids[places] == recorded) & (places < self.num_blocks), places, -1)

    def own_slots(self, recorded: Ints) -> Ints:
        """-1 for a slot outside the pool."""
        blocks = self.own_blocks(recorded // self.block_size)
        return np.where(blocks < 0, -1, blocks * self.block_size + recorded % self.block_size)

    def slots_of(self, table: Ints, length: int) -> Ints:
        slots: Ints = (table[:, None] * self.block_size + np.arange(self.block_size)).ravel()
        return slots[:length]

    def write(self, slots: Ints, start: int, text: Text, writer: int, step: int) -> None:
        """`slots` take the text's positions from `start`. A negative slot drops its row."""
        rows = np.flatnonzero(slots >= 0)
        slots = slots[rows]
        positions = start + rows
        self.keys[slots] = text.keys[positions]
        self.tokens[slots] = text.tokens[positions]
        self.positions[slots] = positions
        self.writers[slots] = writer
        self.steps[slots] = step
        self._after_placeholder[slots] = positions >= text.first_placeholder()

    def write_padding(self, slots: Ints, step: int) -> None:
        slots = slots[slots >= 0]
        self.keys[slots] = 0
        self.positions[slots] = -1
        self.writers[slots] = PADDING
        self.steps[slots] = step

    def first_wrong(self, slots: Ints, text: Text) -> int | None:
        """The first position whose slot was not computed from the text up to there."""
        wrong = self.keys[slots] != text.keys[: len(slots)]
        return int(wrong.argmax()) if wrong.any() else None

    def could_be(self, slots: Ints, text: Text, open_from: int) -> int:
        """How many leading slots may hold this text, given placeholders, and any tokens from `open_from` on."""
        held = self.tokens[slots]
        own = text.tokens[: len(slots)]
        positions = np.arange(len(slots))
        fits = positions >= open_from
        fits[: len(own)] |= (held[: len(own)] == own) | (held[: len(own)] == PLACEHOLDER) | (own == PLACEHOLDER)
        blurred = self._after_placeholder[slots] | np.maximum.accumulate(held == PLACEHOLDER)
        fits &= (self.positions[slots] == positions) & ((self.keys[slots] == prefix_keys(held)) | blurred)
        return len(slots) if fits.all() else int(fits.argmin())
