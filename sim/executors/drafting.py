"""The MTP stage. At position i the draft takes token i + 1 and the base's hidden state at i."""

from typing import NamedTuple

import numpy as np

from sim.core.evidence import Piece, RowTrace
from sim.core.settings import EngineSettings
from sim.executors.layout import Layout, Pass
from sim.executors.parts import NumericParts
from sim.executors.row import Row
from sim.executors.runner import Runner
from sim.executors.sampler import Sampler
from sim.models.weights import Model
from sim_kernels.arrays import Floats, Ints
from sim_kernels.cache_write import slot_mapping
from sim_kernels.device import KvCache


class Kept(NamedTuple):
    """The rows of a base piece that survived verification."""

    piece: Piece
    row: Row
    hidden: Floats
    samples: bool


class MtpDrafter:
    def __init__(self, model: Model, k: int, parts: NumericParts, runner: Runner, sampler: Sampler) -> None:
        assert model.draft is not None
        self._model, self._head, self._k = model, model.draft, k
        self._parts, self._runner, self._sampler = parts, runner, sampler

    def run(self, step: int, cache: KvCache, block_table: Ints, kept: list[Kept], settings: EngineSettings) -> None:
        """Write the draft's KV for the kept rows, and leave up to k proposals with each request that sampled."""
        parts, block_size = self._parts, cache.block_size
        pieces, request_rows = [one.piece for one in kept], [one.row for one in kept]
        hidden = np.concatenate([one.hidden for one in kept])
        proposing = [n for n, one in enumerate(kept) if one.samples]
        for row in (request_rows[n] for n in proposing):
            slots_left = settings.length_limit(row.spec.total_len) - row.known + 2  # from its last kept row on
            row.drafts = max(1, min(self._k, slots_left))
            row.draft_logits = []
        for depth in range(1, self._k + 1):
            layout = Layout(pieces, block_table)
            tokens = np.concatenate(
                [t.tokens[p.start + 1 : p.start + p.rows + 1] for p, t in zip(pieces, request_rows)]
            )
            positions = np.concatenate([parts.chunk_positions(t, p) for p, t in zip(pieces, request_rows)])
            table, lengths = layout.table, layout.lengths
            if depth == 1:
                slots = parts.first_draft_slots(self._runner.write_slots(layout, block_size), pieces, self._k)
            else:
                owners = parts.later_draft_owners(len(pieces), self._k)
                table, lengths = table[owners], lengths[owners]
                index = parts.later_draft_index(layout.index, positions)[owners]
                slots = slot_mapping(table, layout.owner, index, block_size)
            x, residual = self._join(tokens, hidden)
            given = Pass(step, depth, layout, x, residual, positions, table, lengths, slots, embedded=x)
            hidden = self._propose(cache, given, request_rows, proposing)
            going_on = [place for place, n in enumerate(proposing) if request_rows[n].drafts > depth]
            if not going_on:
                return
            if len(going_on) < len(proposing):
                hidden = hidden[going_on]
                proposing = [proposing[place] for place in going_on]
            block_table = block_table[proposing]
            request_rows = [request_rows[n] for n in proposing]
            pieces = [Piece(p.request, p.start + p.rows, 1, False, p.table) for p in (pieces[n] for n in proposing)]
            proposing = list(range(len(pieces)))

    def _join(self, tokens: Ints, hidden: Floats) -> tuple[Floats, Floats]:
        embedded = self._model.embedding.take(tokens, 0)
        both = [self._norm(embedded, self._head.embedding_norm), self._norm(hidden, self._head.hidden_norm)]
        return np.concatenate(both, 1).dot(self._head.join), embedded

    def _norm(self, x: Floats, weight: Floats) -> Floats:
        return self._parts.rms_norm(x, weight, self._model.eps)

    def _propose(self, cache: KvCache, given: Pass, request_rows: list[Row], proposing: list[int]) -> Floats:
        """Run one forward. Returns the last hidden state of each proposing request."""
        layout = given.layout
        hidden, taps, forward = self._runner.forward([self._head.layer], cache, given)
        hidden = hidden.take([layout.firsts[n + 1] - 1 for n in proposing], 0)
        logits = self._runner.logits(hidden)
        at = [piece.start + piece.rows + 1 for piece in layout.pieces]
        temperatures = np.array([request_rows[n].temperature for n in proposing], np.float32)
        proposals = self._sampler.sample(logits, [(request_rows[n], at[n], 1) for n in proposing], temperatures)
        places = {n: place for place, n in enumerate(proposing)}
        for n, (piece, row, first) in enumerate(zip(layout.pieces, request_rows, layout.firsts)):
            own_logits, proposal = None, -1
            if (place := places.get(n)) is not None:
                own_logits, proposal = logits[place : place + 1], proposals[place]
                row.tokens[at[n]] = proposal
                row.draft_logits.append(logits[place])
            own_taps = taps[first : first + piece.rows]
            row.transcript.traces.append(RowTrace(forward, first, piece.start, own_taps, own_logits, proposal))
        return hidden
