"""Runs recorded rows through the paged kernels, and compares what they give with the dense reference."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sim.checks.reference import DenseReference
from sim.core.evidence import Forward, Piece, Transcript
from sim.executors.layout import Layout, Pass, table_width
from sim.executors.parts import NumericParts
from sim.executors.runner import Runner
from sim.models.embedded import load_embedded
from sim.studies.audit.ledger import Access
from sim.studies.audit.requests import Keys, Request, scramble
from sim.workload.spec import RequestSpec
from sim_kernels.arrays import Floats, Ints
from sim_kernels.device import KvCache

_MIXTURE = (0.8, 0.4, 0.3, 0.25, 0.2)
_NOT_FINITE = 1e30


class Rows(NamedTuple):
    """What the kernels gave for one request in one step."""

    step: int
    line: int
    start: int
    keys: Keys  # of the text that each row saw
    hidden: Floats


class Device:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self._model = model = load_embedded()
        self._runner = Runner(model, NumericParts(), 0, self, itertools.count())
        self._cache = KvCache(
            [model.kv_heads(layer) for layer in model.attention_layers], num_blocks, block_size, model.head_dim
        )
        self._cache.hold(num_blocks)

    def on_forward(self, forward: Forward) -> None:
        """The ledger follows the slots, so the runner's own evidence is not kept."""

    def on_transcript(self, transcript: Transcript) -> None:
        """The runner makes none."""

    def _embed(self, tokens: Ints) -> Floats:
        """Each id of any vocabulary gets its own mixture of the small model's embeddings."""
        table = self._model.embedding
        digits = scramble(tokens)
        x = np.zeros((len(tokens), table.shape[1]), np.float32)
        for weight in _MIXTURE:
            digits, token = np.divmod(digits, np.uint64(len(table)))
            x += np.float32(weight) * table[token]
        return x

    def forward(self, step: int, accesses: list[Access]) -> list[Floats]:
        """The hidden states of each sequence."""
        # The decode kernels take only a batch's last rows, and the recorded order must hold.
        prefill = any(seq.start < len(request.prompt) for request, seq, *_ in accesses)
        pieces = [Piece(a.request.index, a.seq.start, len(a.written), prefill, a.table) for a in accesses]
        table = np.full((len(pieces), table_width(pieces, self._cache.block_size, 0)), -1, np.int32)
        for row, piece in zip(table, pieces):
            row[: len(piece.table)] = piece.table
        layout = Layout(pieces, table)
        x = self._embed(np.concatenate([access.seq.token_ids for access in accesses]))
        given = Pass(
            step=step,
            depth=0,
            layout=layout,
            x=x,
            residual=x,
            positions=np.column_stack([layout.index] * 3),
            table=layout.table,
            lengths=layout.lengths,
            slots=np.concatenate([access.written for access in accesses]),
            embedded=x,
        )
        hidden, _, _ = self._runner.forward(self._model.layers, self._cache, given)
        return [hidden[first:end].copy() for first, end in itertools.pairwise(layout.firsts)]

    def errors(self, request: Request, computed: list[Rows]) -> Iterator[tuple[Rows, Floats]]:
        """The largest logit error of each row. Rows that have left the text, as rejected drafts do, are cut."""
        length = min(len(request.tokens), max(rows.start + len(rows.keys) for rows in computed))
        # The reference looks tokens up in a table, so it gets one with a line for each position.
        model = replace(self._model, embedding=self._embed(request.tokens[:length]))
        spec = RequestSpec(id=0, arrival_ns=0, input_len=length, output_len=1)
        reference = DenseReference(model, spec, np.arange(length + 1), spare=0, tapped=False)
        expected = reference.base().hidden
        for rows in computed:
            keys = request.keys[rows.start : rows.start + len(rows.keys)]
            if kept := int((keys == rows.keys[: len(keys)]).sum()):
                right = reference.logits(expected[rows.start : rows.start + kept])
                errors = np.abs(self._runner.logits(rows.hidden[:kept]) - right).max(1)
                yield rows, np.nan_to_num(errors, nan=_NOT_FINITE, posinf=_NOT_FINITE)
