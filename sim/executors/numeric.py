"""The executor of numeric mode: every scheduled batch goes through the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np

from sim.engine.encoder_cache import EncoderCache
from sim.engine.request import Batch, Chunk, Request
from sim.executors.drafting import Kept, MtpDrafter
from sim.executors.evidence import ForwardId, Piece, Round, Sighting, Transcript, Witness
from sim.executors.parts import NumericParts, request_positions
from sim.executors.runner import Layout, Pass, Runner, block_table
from sim.executors.sampler import Sampler
from sim.models import corpus
from sim.models.prompts import Prompts
from sim.models.weights import Model
from sim.scenario.schema import Scenario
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
    witness: Witness
    transcripts: dict[int, Transcript]  # of the requests in progress
    order: "count[int]" = field(default_factory=count)

    def __post_init__(self) -> None:
        self.prompts = Prompts(self.model, self.scenario.seed)


class _BaseOutput(NamedTuple):
    forward: ForwardId
    layout: Layout
    transcripts: list[Transcript]  # in packed order, as the rest are
    sampled: list[int]  # how many of each piece's last rows sample
    hidden: list[Floats]
    taps: Floats
    logits: Floats  # of the rows that sample


class NumericExecutor:
    def __init__(self, shared: Shared, replica: int, encoder: EncoderCache) -> None:
        self._shared, self._model, self._parts, self._encoder = shared, shared.model, shared.parts, encoder
        self._engine = shared.scenario.engine
        self._speculation = draft = self._engine.speculation
        self._k = draft.num_speculative_tokens if draft else 0
        self._runner = Runner(self._model, self._parts, replica, shared.witness, shared.order)
        self._sampler = Sampler(shared.scenario, self._parts.resample_stream)
        uses_mtp = draft is not None and draft.method == "mtp"
        self._mtp = MtpDrafter(self._model, self._k, self._parts, self._runner, self._sampler) if uses_mtp else None
        self._features: dict[int, Floats] = {}
        self._kept: list[Kept] = []

    def allocate(self, blocks: int) -> None:
        assert self._engine.block_size
        model = self._model
        self.base_cache, self.draft_cache = (
            KvCache([model.kv_heads(layer) for layer in layers], blocks, self._engine.block_size, model.head_dim)
            for layers in (model.layers, [model.draft.layer] if self._mtp and model.draft else [])
        )

    def resize(self, blocks: int) -> None:
        self._parts.resize_caches(self.base_cache, self.draft_cache, blocks)

    def receive(self, blocks: Sequence[int], source: "NumericExecutor", source_blocks: Sequence[int]) -> None:
        """Copy base and draft KV from another replica."""
        for own, theirs in ((self.base_cache, source.base_cache), (self.draft_cache, source.draft_cache)):
            own.receive(np.array(blocks), theirs, np.array(source_blocks))

    def vision(self, batch: Batch) -> None:
        tower, cells = self._model.tower, np.array([image.tokens for image in batch.images])
        assert tower is not None
        pixels = np.concatenate([corpus.pixels(image.digest, image.tokens) for image in batch.images])
        features = np.split(encode_images(pixels, cells, tower.patch, tower.pool, tower.out), cells.cumsum()[:-1])
        self._features = {digest: kept for digest, kept in self._features.items() if digest in self._encoder.sizes}
        self._features.update(zip((image.digest for image in batch.images), features))

    def _transcript(self, request: Request) -> Transcript:
        if (transcript := self._shared.transcripts.get(request.index)) is None:
            spec = request.spec
            tokens = np.zeros(spec.input_len + spec.output_len + 2 * self._k + 1, np.int64)
            tokens[: spec.input_len] = self._shared.prompts.tokens(spec)
            transcript = Transcript(request.index, spec, tokens, request_positions(spec, len(tokens)), spec.input_len)
            self._shared.transcripts[request.index] = transcript
        return transcript

    def base(self, batch: Batch) -> None:
        cache, parts = self.base_cache, self._parts
        chunks = [chunk for group in (batch.prefills, batch.decodes) for chunk in sorted(group, key=_slot)]
        transcripts = [self._transcript(chunk.request) for chunk in chunks]
        prefills = len(batch.prefills)
        pieces = [Piece(c.request.index, c.start, c.rows, n < prefills, c.request.table) for n, c in enumerate(chunks)]
        layout = Layout(pieces, block_table(pieces, cache.block_size, self._k))

        # The engine holds a batch in slot order. The kernels want prefill rows first.
        by_slot = sorted(range(len(chunks)), key=lambda n: _slot(chunks[n]))
        rows = [layout.rows[n] for n in by_slot]
        own_rows = [slice(end - layout.rows[n], end) for n, end in sorted(zip(by_slot, accumulate(rows)))]
        x = self._embed([(transcripts[n], pieces[n]) for n in by_slot])
        order = parts.regroup_order(np.array([layout.rows[n] * (n < prefills) for n in by_slot]), np.array(rows))

        positions = np.concatenate([parts.chunk_positions(t, p) for t, p in zip(transcripts, pieces)])
        slots = self._runner.write_slots(layout, cache.block_size)
        if sizes := [size for size in self._engine.cudagraph_capture_sizes if size >= len(x)]:
            slots = np.concatenate([slots, parts.padding_slots(min(sizes) - len(x), cache)])
        packed, embedded = x.take(order, 0), np.concatenate([x[at] for at in own_rows])
        given = Pass(batch.step, 0, layout, packed, packed, positions, layout.table, layout.lengths, slots, embedded)
        hidden, taps, forward = self._runner.forward(self._model.layers, cache, given)
        hidden = ungroup(hidden, order)

        sampled = [int(chunk.samples) if n < prefills else chunk.rows for n, chunk in enumerate(chunks)]
        own = [hidden[at] for at in own_rows]
        logits = self._runner.logits(np.concatenate([states[len(states) - n :] for states, n in zip(own, sampled)]))
        self._output = _BaseOutput(forward, layout, transcripts, sampled, own, taps, logits)
        if not self._k:
            self.verify(batch)

    def _embed(self, members: list[tuple[Transcript, Piece]]) -> Floats:
        """Token embeddings, with image features at their placeholders, each image trimmed to its chunk."""
        x: Floats = self._model.embedding[np.concatenate([self._parts.chunk_tokens(t, p) for t, p in members])]
        placeholders, features, first = [], [], 0
        for transcript, piece in members:
            own = []
            for image in transcript.spec.images:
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

    def verify(self, batch: Batch) -> None:
        forward, layout, transcripts, sampled, hidden, taps, logits = self._output
        samples = self._sampler.sample(logits, [(t, t.known, rows) for t, rows in zip(transcripts, sampled) if rows])
        self._kept, first_row, first = [], 0, 0
        for piece, transcript, states, rows in zip(layout.pieces, transcripts, hidden, sampled):
            kept, own_logits = piece.rows, None
            if rows:
                at, known = slice(first, first + rows), transcript.known
                drafts = transcript.tokens[known : known + rows - 1].tolist()
                emitted = self._sampler.verify(transcript, drafts, logits[at], samples[at])
                entry = Round(forward, piece.prefill, known, drafts, transcript.draft_logits, len(emitted) - 1)
                transcript.rounds.append(entry)
                transcript.tokens[known : known + len(emitted)] = emitted
                transcript.known += len(emitted)
                # Rollback changes lengths only. The KV of rejected drafts is overwritten later.
                kept, own_logits = piece.rows - rows + len(emitted), logits[first : first + len(emitted)].copy()
            own_taps = taps[first_row : first_row + kept]
            transcript.sightings.append(Sighting(forward, first_row, piece.start, own_taps, own_logits))
            if kept < piece.rows:
                self._kept.append(Kept(piece._replace(rows=kept), transcript, states[:kept], True))
            else:
                self._kept.append(Kept(piece, transcript, states, rows > 0))
            first_row, first = first_row + piece.rows, first + rows

    def draft(self, batch: Batch) -> None:
        if self._mtp:
            return self._mtp.run(batch.step, self.draft_cache, self._output.layout.table, self._kept)
        assert self._speculation is not None
        for transcript in (row.transcript for row in self._kept if row.samples):
            drafts = ngram_drafts(transcript.tokens[: transcript.known], self._speculation.max_ngram_size, self._k)
            transcript.drafts = len(drafts)
            transcript.tokens[transcript.known : transcript.known + len(drafts)] = drafts

    def accepted(self, chunk: Chunk) -> int:
        return self._shared.transcripts[chunk.request.index].rounds[-1].accepted

    def drafted(self, request: Request) -> int:
        return self._shared.transcripts[request.index].drafts

    def finish(self, request: Request) -> None:
        self._sampler.forget(request.index)
        self._shared.witness.finish(self._shared.transcripts.pop(request.index))


def _slot(chunk: Chunk) -> int:
    return chunk.request.slot
