"""What a plan needs to know of its workload before any run."""

import functools
import math
import statistics

from sim.assembly.simulation import build_workload
from sim.io.documents import Overrides
from sim.scenario.schema import Scenario
from sim.studies.parallel.tasks import captured_log
from sim.workload.spec import output_segment, text_segments


class Traffic:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        requests = build_workload(scenario)
        self.specs = requests.specs
        self.clients = requests.max_concurrency
        self.mean_input_len = statistics.fmean(spec.input_len for spec in self.specs)
        self.mean_output_len = statistics.fmean(spec.output_len for spec in self.specs)
        self.has_sessions = any(spec.turn for spec in self.specs)
        self.mean_think_s = statistics.fmean(spec.turn.think_ns if spec.turn else 0 for spec in self.specs) / 1e9
        workload = scenario.workload
        self._mean_turns = statistics.fmean(workload.turns) if isinstance(workload.turns, tuple) else workload.turns
        self._is_synthetic = not (workload.trace or workload.prompts or workload.requests)

    @property
    def steady_rate(self) -> float | None:
        """The rate that a synthetic open loop asks for. It has no end, as a trace has."""
        workload = self._scenario.workload
        if not self._is_synthetic or self.clients or math.isinf(workload.request_rate) or not workload.time_scale:
            return None
        return workload.request_rate * self._mean_turns / workload.time_scale

    @property
    def rate(self) -> float | None:
        """Requests a second. None if all are sent at once."""
        span_ns = self.specs[-1].arrival_ns - self.specs[0].arrival_ns
        return self.steady_rate or (1e9 * (len(self.specs) - 1) / span_ns if span_ns else None)

    def drawn(self, count: int) -> Overrides:
        """Overrides that draw this many requests. A workload that cannot be drawn again needs none: it is repeated."""
        return (
            {"workload.num_prompts": math.ceil(count / self._mean_turns), "workload.limit": None}
            if self._is_synthetic
            else {}
        )

    @functools.cached_property
    def depends_on_seed(self) -> bool:
        with captured_log():
            other = build_workload(self._scenario.model_copy(update={"seed": self._scenario.seed + 1}))
        return other.specs != self.specs

    @functools.cached_property
    def new_tokens(self) -> list[int]:
        """For each request, the text that no earlier prompt began with. Even a perfect cache must compute it."""
        prefixes: dict[tuple[int, int], int] = {}  # a number for each, by its parent's number and its last segment
        counts = []
        for index, spec in enumerate(self.specs):
            parent = 0
            new = 0
            for name, length in text_segments(spec) if spec.may_share else ():
                new += 0 if (parent, name) in prefixes else length
                parent = prefixes.setdefault((parent, name), len(prefixes) + 1)
            if spec.turn:
                prefixes.setdefault((parent, output_segment(index, 0)[0]), len(prefixes) + 1)
            counts.append(new if spec.may_share else spec.input_len)
        return counts

    def deciding_prompt(self, attainment: float) -> int:
        """If a prompt of this many new tokens misses the SLO, so do too many others."""
        longest_first = sorted(self.new_tokens, reverse=True)
        total = len(longest_first)
        return next(tokens for missed, tokens in enumerate(longest_first, 1) if (total - missed) / total < attainment)
