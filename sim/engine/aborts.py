"""When clients leave."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sim.core.protocols import CostModel
from sim.core.records import Batch, Chunk, Step
from sim.engine.clock import Agenda
from sim.workload.progress import RequestProgress
from sim.workload.spec import RequestSpec
from sim_kernels.noise import Stream, make_key

_EARLY_SHARE = 0.4  # of the clients that leave at random: those who do so before their first token


class Speeds(NamedTuple):
    """What an idle engine takes."""

    prefill: CostModel
    decode: CostModel
    tokens_per_step: int  # at most
    frontend_ns: int


class Aborts:
    """How long a request will take is not known. So a random moment is drawn within the least that it could take:
    for its prompt, from when it reaches the engine, or for its output, from its first token.
    """

    def __init__(
        self,
        agenda: Agenda,
        requests: Sequence[RequestProgress],
        share: float,
        seed: int,
        speeds: Speeds,
        leave: Callable[[RequestProgress], None],
    ) -> None:
        self._agenda = agenda
        self._requests = requests
        self._share = share
        self._seed = seed
        self._prefill_cost = speeds.prefill
        self._token_ns = speeds.decode.price(Batch(decodes=(Chunk(0, 0, 1, 1, ((),)),))).gpu_ns / speeds.tokens_per_step
        self._frontend_ns = speeds.frontend_ns
        self._leave = leave
        self._after_first_token_ns: dict[int, int] = {}  # by request

    def on_send(self, request: RequestProgress) -> None:
        spec = request.spec
        if spec.abort_after_ns is not None:
            self._leave_at(request.sent_ns + spec.abort_after_ns, request)
        chosen, when, moment = (make_key(self._seed, Stream.ABORT, spec.id, draw) / 2**64 for draw in range(3))
        if chosen >= self._share:
            return
        if spec.output_len > 1:  # for an early one too, in case a cache hit brings its first token sooner
            self._after_first_token_ns[request.index] = int(moment * (spec.output_len - 1) * self._token_ns)
        if spec.output_len == 1 or when < _EARLY_SHARE:
            self._leave_at(request.sent_ns + self._frontend_ns + int(moment * self._prefill_ns(spec)), request)

    def _prefill_ns(self, spec: RequestSpec) -> int:
        rows = 1 if spec.may_share and spec.output_len == 1 else spec.input_len
        return self._prefill_cost.price(Batch(prefills=(Chunk(0, 0, 0, rows, ((),)),))).gpu_ns

    def on_step(self, step: Step) -> None:
        for chunk in step.batch.prefills:
            if chunk.samples and (wait_ns := self._after_first_token_ns.pop(chunk.request, None)) is not None:
                self._leave_at(step.end_ns + wait_ns, self._requests[chunk.request])

    def _leave_at(self, time_ns: int, request: RequestProgress) -> None:
        self._agenda.add(time_ns, request.index, functools.partial(self._leave, request))
