"""Runs each engine's loop, and fills in the logs that the engine's observers would have filled."""

from collections.abc import Callable, Sequence

import numpy as np

from sim.core.protocols import Ints
from sim.cost.steps import StepPricer
from sim.engine.gaps import Gaps
from sim.engine.notable_steps import SLOWEST_STEPS, STEPS_OF_A_REQUEST, NotableSteps
from sim.engine.step_log import SAMPLED_STEPS, StepLog
from sim.scheduling.rules import Rules
from sim.wholerun.loop import Loop, PoolMatters, Traffic
from sim.wholerun.table import PassTable
from sim.workload.progress import RequestProgress

_STEPS_OF_A_WAIT = 100  # the slowest, of those that ran while a slow request was in the queue


class WholeRun:
    """The constructor simulates the run, and may raise `PoolMatters`. Requests and logs change only in `fill_in`."""

    def __init__(
        self,
        requests: Sequence[RequestProgress],
        replicas: int,
        clients: int | None,
        frontend_ns: int,
        rules: Rules,
        pricer: StepPricer,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self.gaps = Gaps()
        self._requests = requests
        self._tables: list[PassTable] = []
        sent = [request for request in requests if not request.reason]
        ended = len(requests) - len(sent)
        for replica in range(min(replicas, len(sent))):
            own = sent[replica::replicas]
            traffic = Traffic(
                sent_ns=[request.sent_ns for request in own],
                input_len=[request.spec.input_len for request in own],
                output_len=[request.spec.output_len for request in own],
                clients=clients,
                frontend_ns=frontend_ns,
            )
            loop = Loop(traffic, rules, pricer)
            for durations, decoders in loop.run():
                self.gaps.add(durations, decoders)
                if progress:
                    progress(ended + loop.ended, len(requests))
            ended += loop.ended
            self._tables.append(PassTable(replica, loop, [request.index for request in own]))
            if not self._tables[-1].pool_never_mattered():
                raise PoolMatters

    def fill_in(self, logs: Sequence[StepLog]) -> None:
        for table, log in zip(self._tables, logs):
            for passes in table.parts():
                log.add(table.log_columns(passes))
            log.prefill_attention_ns = table.loop.prefill_attention_ns
            log.hidden_host_ns = table.loop.hidden_host_ns
            self._fill_in_requests(table)

    def _fill_in_requests(self, table: PassTable) -> None:
        frontend_ns = table.loop.traffic.frontend_ns
        times = zip(
            table.loop.queued_ns,
            table.scheduled_ns[table.admitted_in].data,
            table.end_ns[table.first_token_in].data,
            table.end_ns[table.last_token_in].data,
        )
        for index, own in zip(table.indexes, times):
            request = self._requests[index]
            request.queued_ns, request.scheduled_ns, request.first_token_ns, request.last_token_ns = own
            request.sent_ns = request.queued_ns - frontend_ns
            request.replica = table.replica
            request.generated = request.spec.output_len
            request.finished = True

    def keep_steps(self, logs: Sequence[StepLog], notable: NotableSteps, stages: int) -> None:
        """Makes the steps that a page shows. Only a run that is saved needs them."""
        notable.rank_all_requests()
        notable.steps = []
        for table, log in zip(self._tables, logs):
            stride = len(table) * len(self._tables) // SAMPLED_STEPS + 1
            log.sample = table.as_steps(np.arange(0, len(table), stride), stages)
            notable.steps += table.as_steps(self._notable_passes(table, notable), stages)

    def _notable_passes(self, table: PassTable, notable: NotableSteps) -> Ints:
        every = np.arange(len(table))
        step_ns = (table.end_ns - table.start_ns(every)) // table.steps(every)

        def slowest(first: int, end: int, count: int) -> list[int]:
            places = np.argpartition(-step_ns[first:end], min(count, end - first) - 1)[:count]
            return list((first + places).tolist())

        kept = slowest(0, len(table), SLOWEST_STEPS // len(self._tables) + 1)
        if (wanted := notable.wanted.step) and wanted[0] == table.replica and wanted[1] < table.end_step[-1]:
            kept.append(int(table.end_step.searchsorted(wanted[1], "right")))
        for request in map(self._requests.__getitem__, notable.requests):
            if request.replica == table.replica:
                place = table.indexes.index(request.index)
                queued_in = int(table.end_ns.searchsorted(request.queued_ns, "right"))
                kept += slowest(queued_in, table.admitted_in[place] + 1, _STEPS_OF_A_WAIT)
                kept += range(table.admitted_in[place], table.first_token_in[place] + 1)
                kept += slowest(table.first_token_in[place], table.last_token_in[place] + 1, STEPS_OF_A_REQUEST)
        return np.array(sorted(set(kept)))
