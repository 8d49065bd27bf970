"""The executor of numeric mode: every scheduled batch goes through the kernels."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from sim.core.evidence import NO_PRELUDE, EvidenceObserver, ForwardId, Piece, Prelude, Round, RowTrace
from sim.core.records import Batch, Chunk, StepOutput
from sim.core.settings import EngineSettings
from sim.executors.caches import BlockData, Caches
from sim.executors.drafting import Kept, MtpDrafter
from sim.executors.input_batch import NONE
from sim.executors.layout import Layout, Pass, Recurrence, table_width
from sim.executors.parts import NumericParts
from sim.executors.row import Row, new_row
from sim.executors.runner import Runner
from sim.executors.sampler import Sampler, temperature_of
from sim.executors.state_cache import Member, StateCache
from sim.executors.window_cache import WindowCache
from sim.models import corpus
from sim.models.prompts import Prompts
from sim.models.weights import Layer, Model
from sim.scenario.schema import Scenario
from sim.workload.spec import RequestSpec
from sim_kernels.arrays import Floats
from sim_kernels.dense import encode_images
from sim_kernels.device import KvCache
from sim_kernels.regroup import ungroup
from sim_kernels.sampling import ngram_drafts


@dataclass
class Shared:
    """What the executors of all replicas have in common."""

    scenario: Scenario
    model: Model
    parts: NumericParts
    observer: EvidenceObserver
    spec_of: Callable[[int], RequestSpec]
    prompts: Prompts
    caches_prefixes: bool  # on some replica
    order: "count[int]" = field(default_factory=count)


class _Exported(NamedTuple):
    row: Row
    blocks: list[BlockData]
    state: Floats | None


class _BaseOutput(NamedTuple):
    forward: ForwardId
    layout: Layout
    request_rows: list[Row]  # in packed order, as the rest are
    batch_rows: list[int]  # in the persistent batch
    sampled: list[int]  # how many of each piece's last rows sample
    hidden: list[Floats]
    taps: Floats
    logits: Floats  # of the rows that sample


class NumericExecutor:
    def __init__(self, shared: Shared, replica: int, settings: EngineSettings) -> None:
        self._shared = shared
        self._settings = settings
        self._model = shared.model
        self._parts = shared.parts
        self._engine = shared.scenario.engine
        self._speculation = draft = self._engine.speculation
        self._k = draft.num_speculative_tokens if draft else 0
        self._runner = Runner(self._model, self._parts, replica, shared.observer, shared.order)
        self._sampler = Sampler(shared.scenario, self._parts.resample_stream)
        uses_mtp = draft is not None and draft.method == "mtp"
        self._mtp = MtpDrafter(self._model, self._k, self._parts, self._runner, self._sampler) if uses_mtp else None
        self._rows: dict[int, Row] = {}
        self._batch = self._parts.input_batch(settings, temperature_of(shared.scenario, None))
        self._imported_states: dict[int, Floats | None] = {}  # of requests whose KV has yet to be written
        self._features: dict[int, Floats] = {}
        self._encoded: deque[dict[int, Floats]] = deque()  # by step; in a pipeline, vision runs ahead of the base

        # The step in progress.
        self._step = -1
        self._kept: list[Kept] = []
        self._emitted: dict[int, tuple[int, ...]] = {}
        self._logits: dict[int, Floats] = {}
        self._unused_draft_rows: dict[int, int] = {}

    def start(self, profile_blocks: int, blocks: int) -> None:
        model = self._model
        caches_prefixes = self._shared.caches_prefixes
        base = self._new_cache([layer for layer in model.attention_layers if not layer.window], profile_blocks)
        draft = self._new_cache([model.draft.layer] if self._mtp and model.draft else [], profile_blocks)
        self._parts.resize_caches(base, draft, blocks)
        window = states = None
        if windowed := [layer for layer in model.attention_layers if layer.window]:
            window = WindowCache(self._new_cache(windowed, blocks), windowed[0].window or 0, caches_prefixes)
        if recurrent := model.recurrent_layers:
            states = StateCache(recurrent, self._k, base.block_size, caches_prefixes, self._parts.state_after_prefill)
        self.caches = Caches(base, draft, window, states)
        self._mover = self._parts.kv_mover(self.caches)

    def _new_cache(self, layers: list[Layer], blocks: int) -> KvCache:
        assert self._engine.block_size
        kv_heads = [self._model.kv_heads(layer) for layer in layers]
        return KvCache(kv_heads, blocks, self._engine.block_size, self._model.head_dim)

    def run(self, stage: str, batch: Batch) -> StepOutput | None:
        if stage == "vision":
            self._vision(batch)
        elif stage == "base":
            self._base(batch)
            if not self._k:  # without speculation there is no verify stage
                self._verify()
                return self._step_output()
        elif stage == "verify":
            self._verify()
        else:
            self._draft()
            return self._step_output()
        return None

    def finish(self, request: int) -> None:
        if row := self._give_up(request):
            self._shared.observer.on_transcript(row.transcript)

    def _give_up(self, request: int) -> Row | None:
        self._sampler.forget(request)
        self._imported_states.pop(request, None)
        self._leave_batch(request)
        return self._rows.pop(request, None)

    def _join_batch(self, row: Row) -> None:
        states = self.caches.states
        self._batch.add(row.index, row.temperature, states.allocate(row.index) if states else NONE)

    def _leave_batch(self, request: int) -> None:
        if self.caches.window:
            self.caches.window.release(request)
        if request in self._batch.row_of:
            self._batch.remove(request)
            self._rows[request].prefilled = None
            if self.caches.states:
                self.caches.states.release(request)

    def export_kv(self, request: int, blocks: Sequence[int]) -> object:
        copied = list(map(self.caches.copy_out, blocks))
        state = self.caches.states.prefilled(request).copy() if self.caches.states else None
        row = self._give_up(request)
        assert row
        return _Exported(row, copied, state)

    def import_kv(self, request: int, exported: object) -> None:
        assert isinstance(exported, _Exported)
        self._rows[request], self._mover.arrived[request], self._imported_states[request] = exported

    def _receive(self, request: int) -> None:
        if request not in self._imported_states:  # it was aborted
            return self._leave_batch(request)
        self._join_batch(self._rows[request])
        if self.caches.states:
            self.caches.states.prefilled(request)[:] = self._imported_states[request]
        del self._imported_states[request]

    def _update_batch(self, batch: Batch, chunks: list[Chunk], request_rows: list[Row]) -> Prelude:
        """Bring the caches and the persistent rows up to date."""
        moves = self._mover.run(batch.moves())
        for receipt in batch.received:
            self._receive(receipt.request)
        for request in batch.preempted:
            self._leave_batch(request)
        for row in request_rows:
            if row.index not in self._batch.row_of:
                self._join_batch(row)
        moved = self._batch.condense()
        for chunk in chunks:
            self._batch.set_table(chunk.request, chunk.block_tables[0])
        padded = [chunk.request for chunk in batch.prefills if chunk.draft_rows]
        return Prelude(moves, moved, padded) if moves or moved or padded else NO_PRELUDE

    def _recurrence(self, chunks: list[Chunk], layout: Layout, padding: int) -> Recurrence | None:
        if not self.caches.states:
            return None
        members = []
        for chunk, piece, first_row in zip(chunks, layout.pieces, layout.firsts):
            row = self._rows[piece.request]
            at = self._batch.row_of[piece.request]
            resumes = not piece.prefill or piece.start == row.prefilled
            placeholders = chunk.draft_rows if piece.prefill else 0
            slot, accepted = int(self._batch.state_slot[at]), int(self._batch.num_accepted[at])
            members.append(Member(piece, first_row, slot, accepted, resumes, placeholders))
            row.prefilled = piece.start + piece.rows if piece.prefill else None
        return Recurrence(self.caches.states, members, self._batch.dummy_state_slots(padding))

    def _vision(self, batch: Batch) -> None:
        tower = self._model.tower
        assert tower is not None
        cells = np.array([image.tokens for image in batch.images])
        pixels = np.concatenate([corpus.pixels(image.digest, image.tokens) for image in batch.images])
        features = np.split(encode_images(pixels, cells, tower.patch, tower.pool, tower.out), cells.cumsum()[:-1])
        self._encoded.append(dict(zip((image.digest for image in batch.images), features)))

    def _row(self, request: int) -> Row:
        if request not in self._rows:
            spec = self._shared.spec_of(request)
            temperature = temperature_of(self._shared.scenario, spec.temperature)
            self._rows[request] = new_row(request, spec, self._shared.prompts, self._k, temperature)
        return self._rows[request]

    def _decode_piece(self, chunk: Chunk, row: Row) -> Piece:
        """The scheduler may have run ahead, without knowing the last step's accepted tokens or proposals."""
        drafts = min(chunk.draft_rows, row.drafts)
        if drafts < chunk.draft_rows:
            self._unused_draft_rows[chunk.request] = chunk.draft_rows - drafts
        return Piece(chunk.request, row.known - 1, 1 + drafts, False, chunk.block_tables[0])

    def _base(self, batch: Batch) -> None:
        cache = self.caches.base
        parts = self._parts
        self._step += 1
        self._unused_draft_rows = {}
        if batch.images:
            self._features.update(self._encoded.popleft())
        chunks = sorted(batch.prefills, key=_slot) + sorted(batch.decodes, key=_slot)
        prefills = len(batch.prefills)
        request_rows = [self._row(chunk.request) for chunk in chunks]
        pieces = [Piece(c.request, c.start, c.rows - c.draft_rows, True, c.block_tables[0]) for c in chunks[:prefills]]
        pieces += map(self._decode_piece, chunks[prefills:], request_rows[prefills:])
        prelude = self._update_batch(batch, chunks, request_rows)
        batch_rows = [self._batch.row_of[chunk.request] for chunk in chunks]
        layout = Layout(pieces, self._batch.tables(batch_rows, table_width(pieces, cache.block_size, self._k)))

        # The engine holds a batch in slot order. The kernels want prefill rows first.
        by_slot = sorted(range(len(chunks)), key=lambda n: chunks[n].slot)
        own_rows = layout.rows_in_order(by_slot)
        x = self._embed([(request_rows[n], pieces[n]) for n in by_slot])
        for digest in set(batch.evicted_images).difference(image.digest for image in batch.images):
            self._features.pop(digest, None)
        seq_lens_this_time = np.array([layout.rows[n] for n in by_slot])
        seq_lens_encoder = np.array([layout.rows[n] if n < prefills else 0 for n in by_slot])
        order = parts.regroup_order(seq_lens_encoder, seq_lens_this_time)

        positions = np.concatenate([parts.chunk_positions(row, piece) for row, piece in zip(request_rows, pieces)])
        slots = self._runner.write_slots(layout, cache.block_size)
        sizes = [size for size in self._engine.cudagraph_capture_sizes if size >= len(x)]
        if padding := min(sizes, default=len(x)) - len(x):
            columns = self._batch.columns_after(batch_rows[-1], padding)
            slots = np.concatenate([slots, parts.padding_slots(columns, padding, cache)])
        packed = x.take(order, 0)
        embedded = np.concatenate([x[at] for at in own_rows])
        given = Pass(self._step, 0, layout, packed, packed, positions, layout.table, layout.lengths, slots, embedded)
        given.prelude = prelude
        given.window = self.caches.window
        given.recurrence = self._recurrence(chunks, layout, padding)
        hidden, taps, forward = self._runner.forward(self._model.layers, cache, given)
        hidden = ungroup(hidden, order)

        sampled = [int(chunk.samples) if n < prefills else layout.rows[n] for n, chunk in enumerate(chunks)]
        own = [hidden[at] for at in own_rows]
        logits = self._runner.logits(np.concatenate([states[len(states) - n :] for states, n in zip(own, sampled)]))
        self._output = _BaseOutput(forward, layout, request_rows, batch_rows, sampled, own, taps, logits)

    def _embed(self, members: list[tuple[Row, Piece]]) -> Floats:
        """Token embeddings, with image features at their placeholders, each image trimmed to its chunk."""
        x: Floats = self._model.embedding[np.concatenate([self._parts.chunk_tokens(t, p) for t, p in members])]
        placeholders, features, first = [], [], 0
        for row, piece in members:
            own = []
            for image in row.spec.images:
                start, end = max(image.start, piece.start), min(image.end, piece.start + piece.rows)
                if start < end:
                    placeholders.append(np.arange(start, end) + (first - piece.start))
                    own.append(self._features[image.digest][start - image.start : end - image.start])
            if own:
                features.append(np.concatenate(own))
            first += piece.rows
        if features:
            x[np.concatenate(placeholders)] = self._parts.join_features(features)
        return x

    def _verify(self) -> None:
        forward, layout, request_rows, batch_rows, sampled, hidden, taps, logits = self._output
        spans = [(row, row.known, sampling) for row, sampling in zip(request_rows, sampled) if sampling]
        samples = self._sampler.sample(logits, spans, self._batch.temperatures(batch_rows, sampled))
        self._kept = []
        self._emitted = {}
        self._logits = {}
        first_logit = 0
        for piece, row, states, sampling, first_row in zip(layout.pieces, request_rows, hidden, sampled, layout.firsts):
            kept = piece.rows
            own_logits = None
            if sampling:
                at = slice(first_logit, first_logit + sampling)
                known = row.known
                drafts = row.tokens[known : known + sampling - 1].tolist()
                emitted = self._sampler.verify(row, drafts, logits[at], samples[at])
                entry = Round(forward, piece.prefill, known, drafts, row.draft_logits, len(emitted) - 1)
                row.transcript.rounds.append(entry)
                row.tokens[known : known + len(emitted)] = emitted
                row.known += len(emitted)
                self._emitted[row.index] = tuple(emitted)
                # Rollback changes lengths only. The KV of rejected drafts is overwritten later.
                kept = piece.rows - sampling + len(emitted)
                own_logits = logits[first_logit : first_logit + len(emitted)].copy()
                if row.spec.wants_logits:
                    self._logits[row.index] = own_logits
            own_taps = taps[first_row : first_row + kept]
            row.transcript.traces.append(RowTrace(forward, first_row, piece.start, own_taps, own_logits))
            if kept < piece.rows:
                self._kept.append(Kept(piece._replace(rows=kept), row, states[:kept], True))
            else:
                self._kept.append(Kept(piece, row, states, sampling > 0))
            first_logit += sampling
        if self.caches.states:
            accepted = [0 if kept.piece.prefill else kept.piece.rows - 1 for kept in self._kept]
            self._batch.record_accepted(batch_rows, accepted)

    def _draft(self) -> None:
        if self._mtp:
            return self._mtp.run(self._step, self.caches.draft, self._output.layout.table, self._kept, self._settings)
        assert self._speculation is not None
        for row in (kept.row for kept in self._kept if kept.samples):
            drafts = ngram_drafts(row.tokens[: row.known], self._speculation.max_ngram_size, self._k)
            row.drafts = len(drafts)
            row.tokens[row.known : row.known + len(drafts)] = drafts

    def _step_output(self) -> StepOutput:
        drafts = {}
        for request in self._emitted:
            row = self._rows[request]
            drafts[request] = tuple(row.tokens[row.known : row.known + row.drafts].tolist())
        return StepOutput(self._emitted, drafts, self._unused_draft_rows, self._logits)


def _slot(chunk: Chunk) -> int:
    return chunk.slot
