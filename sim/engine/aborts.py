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


class IdleSpeeds(NamedTuple):
    """What is needed to work out the least time that a request can take, on an idle engine."""

    prefill: CostModel
    decode: CostModel
    tokens_per_step: int  # at most
    frontend_ns: int


class Aborts:
    """Makes clients leave: at the time that the workload gives, or at random for a `share` of the requests.

    A request's duration is not known in advance. So a random moment is drawn within the shortest possible prefill,
    counted from when the request reaches the engine, or within the shortest decode, counted from its first token.
    """

    def __init__(
        self,
        agenda: Agenda,
        requests: Sequence[RequestProgress],
        share: float,
        seed: int,
        speeds: IdleSpeeds,
        leave: Callable[[RequestProgress], None],
    ) -> None:
        self._agenda = agenda
        self._requests = requests
        self._share = share
        self._seed = seed
        self._prefill_cost = speeds.prefill
        one_decode = Chunk(request=0, slot=0, start=1, rows=1, block_tables=((),))
        self._token_ns = speeds.decode.price(Batch(decodes=(one_decode,))).gpu_ns / speeds.tokens_per_step
        self._frontend_ns = speeds.frontend_ns
        self._leave = leave
        self._after_first_token_ns: dict[int, int] = {}  # by request

    def on_send(self, request: RequestProgress) -> None:
        spec = request.spec
        if spec.abort_after_ns is not None:
            self._leave_at(request.sent_ns + spec.abort_after_ns, request)
        chosen, early, moment = (make_key(self._seed, Stream.ABORT, spec.id, draw) / 2**64 for draw in range(3))
        if chosen >= self._share:
            return
        if spec.output_len > 1:  # even if it should leave early: a cache hit may bring its first token sooner
            self._after_first_token_ns[request.index] = int(moment * (spec.output_len - 1) * self._token_ns)
        if spec.output_len == 1 or early < _EARLY_SHARE:
            self._leave_at(request.sent_ns + self._frontend_ns + int(moment * self._prefill_ns(spec)), request)

    def _prefill_ns(self, spec: RequestSpec) -> int:
        rows = 1 if spec.may_share and spec.output_len == 1 else spec.input_len
        prefill = Chunk(request=0, slot=0, start=0, rows=rows, block_tables=((),))
        return self._prefill_cost.price(Batch(prefills=(prefill,))).gpu_ns

    def on_step(self, step: Step) -> None:
        for chunk in step.batch.prefills:
            if chunk.samples and (wait_ns := self._after_first_token_ns.pop(chunk.request, None)) is not None:
                self._leave_at(step.end_ns + wait_ns, self._requests[chunk.request])

    def _leave_at(self, time_ns: int, request: RequestProgress) -> None:
        self._agenda.add(time_ns, request.index, functools.partial(self._leave, request))
