"""A benchmark that tests a plan's prediction on the real engine."""

import math
from typing import NamedTuple

from sim.io.documents import Overrides
from sim.scenario.schema import Scenario
from sim.scenario.to_engine import quoted_path
from sim.studies.parallel.slo_detail import SloDetail

_FEWEST_PROMPTS = 16
_REQUESTS_PER_CLIENT = 4
_DEFAULT_PORT = 8000
_LONG = 2  # times the usual prompt
_LONG_PROMPTS = 4
_LONG_OUTPUT_LEN = 32


class Benchmark(NamedTuple):
    overrides: Overrides  # on the planned scenario, to simulate it
    what: str  # in words
    seed: int = 0  # of its text; another benchmark's prompts must not be in the server's cache

    @property
    def input_len(self) -> int:
        return int(self.overrides["workload"]["input_len"])

    def line(self, scenario: Scenario, model: str, port: int) -> str:
        """vLLM's client measures any server that has the OpenAI API."""
        workload = self.overrides["workload"]
        load = "max_concurrency" if "max_concurrency" in workload else "request_rate"
        bounds = " ".join(f"{name.removesuffix('_ms')}:{ms:g}" for name, ms in scenario.slo.bounds.items())
        address = "" if port == _DEFAULT_PORT else f" --port {port}"
        seed = f" --seed {self.seed}" if self.seed else ""
        return (
            f"vllm bench serve --model {quoted_path(model)}{address} --dataset-name random{seed} "
            f"--random-input-len {workload['input_len']} --random-output-len {workload['output_len']} "
            f"--num-prompts {workload['num_prompts']} --{load.replace('_', '-')} {workload.get(load, 'inf')} "
            f"--ignore-eos --goodput {bounds} --save-result --save-detailed"
        )


def benchmark_of(scenario: Scenario, clients: int | None, slo: SloDetail) -> Benchmark:
    """The busiest minute, as text of its mean lengths: one replica's share, or all of it for a split."""
    minute = slo["busiest_minute"]
    is_split = scenario.cluster.prefill_replicas > 0
    shares = 1 if is_split else scenario.cluster.replicas
    own_clients = math.ceil((clients or 0) / shares)
    workload: dict[str, float] = {
        "input_len": max(1, minute["input_len"]),
        "output_len": max(1, minute["output_len"]),
        "num_prompts": max(_FEWEST_PROMPTS, _REQUESTS_PER_CLIENT * own_clients, math.ceil(minute["requests"] / shares)),
    }
    if own_clients:
        workload["max_concurrency"] = own_clients
    else:
        rate = minute["rate"] if minute["requests"] >= _FEWEST_PROMPTS else slo["offered_rate"]
        if rate:
            workload["request_rate"] = float(f"{rate / shares:.3g}")
    if is_split:
        return Benchmark({"workload": workload}, "The busiest minute, sent through the router to all the replicas")
    return Benchmark({"workload": workload, "cluster.replicas": 1}, "One replica's share of the busiest minute")


def long_benchmark_of(usual: Benchmark, slo: SloDetail) -> Benchmark | None:
    """If the prompts that may miss the SLO are far longer than the usual ones, which say little about them."""
    at_risk = slo["at_risk"]
    if at_risk is None or at_risk["input_len"] < _LONG * usual.input_len:
        return None
    workload = {
        "input_len": at_risk["input_len"],
        "output_len": max(1, min(at_risk["output_len"], _LONG_OUTPUT_LEN)),
        "num_prompts": _LONG_PROMPTS,
        "max_concurrency": 1,
    }
    what = "Prompts as long as those that may miss the SLO, one at a time"
    return Benchmark(usual.overrides | {"workload": workload}, what, seed=1)
