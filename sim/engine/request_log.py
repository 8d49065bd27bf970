"""Follows each request through one replica's steps."""

from collections.abc import Sequence

from sim.core.records import Step
from sim.engine.gaps import Gaps
from sim.workload.progress import NOT_YET, RequestProgress


class RequestLog:
    def __init__(self, requests: Sequence[RequestProgress], gaps: Gaps) -> None:
        self._requests = requests
        self._gaps = gaps
        self._previous_end_ns = 0  # of the last step, or of the cohort's last if it has sat out since
        self._cohort_waits = False

    def on_step(self, step: Step) -> None:
        requests = self._requests
        end_ns = step.end_ns
        batch = step.batch
        if batch.received or batch.preempted:
            self._follow_moves(step)
        for chunk in batch.prefills:
            request = requests[chunk.request]
            request.running_on = step.replica
            request.prefilled = 0 if chunk.samples else chunk.start + chunk.rows
            if request.scheduled_ns == NOT_YET:
                request.scheduled_ns = step.scheduled_ns
                request.cached_tokens = chunk.start
        if step.cohort:
            gaps_ns = step.durations
            if step.start_ns > self._previous_end_ns:  # a dummy batch, or prefills alone, ran in between
                gaps_ns = [gaps_ns[0] + step.start_ns - self._previous_end_ns, *gaps_ns[1:]]
            self._gaps.add_steps(gaps_ns, step.cohort.emitting)
            self._cohort_waits = step.cohort.staying
            for departure in step.cohort.departures:
                request = requests[departure.request]
                request.generated += departure.tokens
                request.last_token_ns = end_ns if departure.in_this_step else self._previous_end_ns
        for index in step.output.tokens:
            request = requests[index]
            if request.finished:  # this step was scheduled before that was known
                continue
            if request.generated:
                self._gaps.add_one(end_ns - request.last_token_ns)
            else:
                request.first_token_ns = end_ns
            request.generated += len(step.output.tokens[index])
            request.last_token_ns = end_ns
        if step.cohort or not self._cohort_waits:
            self._previous_end_ns = end_ns

    def _follow_moves(self, step: Step) -> None:
        for receipt in step.batch.received:
            self._requests[receipt.request].running_on = step.replica
        for index in step.batch.preempted:
            self._requests[index].preemptions += 1
            self._requests[index].running_on = NOT_YET
