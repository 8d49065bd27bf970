"""Runs recorded rows through the paged kernels, and compares what they give with the dense reference."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sim.checks.reference import DenseReference
from sim.core.evidence import Forward, Piece, Transcript
from sim.executors.parts import NumericParts
from sim.executors.runner import Layout, Pass, Runner, block_table
from sim.models.weights import Model
from sim.studies.audit.text import Keys, Text, scramble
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


class _NoEvidence:
    """The ledger follows the slots, so the runner's own account of them is not kept."""

    def on_forward(self, forward: Forward) -> None:
        pass

    def on_transcript(self, transcript: Transcript) -> None:
        pass


class Device:
    def __init__(self, model: Model, num_blocks: int, block_size: int) -> None:
        self._model = model
        self._block_size = block_size
        self._runner = Runner(model, NumericParts(), 0, _NoEvidence(), itertools.count())
        self._cache = KvCache([model.kv_heads(layer) for layer in model.layers], num_blocks, block_size, model.head_dim)
        self._cache.hold(num_blocks)

    def embed(self, tokens: Ints) -> Floats:
        """Each id of any vocabulary gets its own mixture of the small model's embeddings."""
        table = self._model.embedding
        digits = scramble(tokens)
        x = np.zeros((len(tokens), table.shape[1]), np.float32)
        for weight in _MIXTURE:
            digits, token = np.divmod(digits, np.uint64(len(table)))
            x += np.float32(weight) * table[token]
        return x

    def forward(self, step: int, pieces: list[Piece], tokens: Ints, slots: Ints) -> list[Floats]:
        """The hidden states of each piece. Slots past the last token's are those of padding rows."""
        layout = Layout(pieces, block_table(pieces, self._block_size, 0))
        x = self.embed(tokens)
        given = Pass(
            step=step,
            depth=0,
            layout=layout,
            x=x,
            residual=x,
            positions=np.column_stack([layout.index] * 3),
            table=layout.table,
            lengths=layout.lengths,
            slots=slots,
            embedded=x,
        )
        hidden, _, _ = self._runner.forward(self._model.layers, self._cache, given)
        return [hidden[first:end].copy() for first, end in itertools.pairwise(layout.firsts)]

    def errors(self, text: Text, computed: list[Rows]) -> Iterator[tuple[Rows, Floats]]:
        """The largest logit error of each row. Rows that the text has since replaced, as rejected drafts, are cut."""
        length = min(len(text.tokens), max(rows.start + len(rows.keys) for rows in computed))
        # The reference looks tokens up in a table, so it gets one with a line for each position.
        model = replace(self._model, embedding=self.embed(text.for_reference(length)))
        spec = RequestSpec(id=0, arrival_ns=0, input_len=length, output_len=1)
        reference = DenseReference(model, spec, np.arange(length + 1), spare=0, tapped=False)
        expected = reference.base().hidden
        for rows in computed:
            keys = text.keys[rows.start : rows.start + len(rows.keys)]
            if kept := int((keys == rows.keys[: len(keys)]).sum()):
                right = reference.logits(expected[rows.start : rows.start + kept])
                errors = np.abs(self._runner.logits(rows.hidden[:kept]) - right).max(1)
                yield rows, np.nan_to_num(errors, nan=_NOT_FINITE, posinf=_NOT_FINITE)
