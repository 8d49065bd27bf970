"""What numeric mode adds to a simulation: a model, its executors, and the observers that check them."""

import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from sim.assembly.compiling import with_compiled_kernels
from sim.assembly.setup import Setup
from sim.checks.checker import Checker, Correctness
from sim.checks.coverage import Coverage
from sim.checks.findings import Finding
from sim.core import limits
from sim.core.errors import InputError, log
from sim.core.settings import EngineSettings
from sim.executors.numeric import NumericExecutor, Shared
from sim.executors.parts import NumericParts
from sim.executors.sampler import temperature_of
from sim.io import processes
from sim.io.usercode import check_signature, load_function, takes_keyword
from sim.models.loading import load_model
from sim.models.prompts import Prompts
from sim.models.weights import Model
from sim.scenario.schema import Scenario
from sim.workload.answers import Answers
from sim.workload.progress import RequestProgress
from sim.workload.spec import RequestSpec
from sim_kernels.arrays import Floats

_WARN_MINUTES = 5
_SMALL_MODEL_WIDTH = 256  # below it, BLAS threads only spin, and a second core is better spent on the reference
_OWN_PROCESS_SECONDS = 3  # in a run that is estimated to take longer, the reference gets a process of its own
_ROUNDING_TOLERANCE = 0.5
_RUN_LESS = "Set workload.limit to run fewer requests, or mode: timing"


class NumericRun:
    def __init__(
        self, setup: Setup, parts: NumericParts, requests: Sequence[RequestProgress], is_endless: bool
    ) -> None:
        def spec_of(request: int) -> RequestSpec:
            return requests[request].spec

        self.is_endless = is_endless
        self._requests = requests
        scenario = setup.scenario
        self._setup = setup
        _check_roles(setup)
        self.model = model = load_model(scenario.numerics.model, scenario.numerics.kv_cache_dtype)
        if setup.deployment.draft_method == "mtp" and model.draft is None:
            raise InputError(
                f"numerics.model: {model.name} has no MTP head. Set engine.speculative_config.method: ngram."
            )
        if model.tower is None and any(request.spec.images for request in requests):
            raise InputError(f"numerics.model: {model.name} has no vision tower. Use the embedded model for images.")
        lengths = [(request.spec.input_len, request.spec.output_len) for request in requests if not request.reason]
        seconds = estimate_seconds(model, lengths)
        _check_time(seconds, len(lengths), scenario.numerics.max_minutes)
        _check_memory(setup, model, lengths, is_endless)
        self._small = model.embedding.shape[1] < _SMALL_MODEL_WIDTH
        own_process = self._small and seconds > _OWN_PROCESS_SECONDS and processes.has_spare_core()
        self.answers = Answers(spec_of)
        self.notes: list[str] = []
        prompts = Prompts(model, scenario.seed, self.answers.of)
        if target := scenario.numerics.attention:
            parts = self._with_users_kernel(parts, target)
        parts = with_compiled_kernels(parts, scenario.numerics.compiled, model, seconds, self.notes)
        self.checker = Checker(self._with_tolerance(scenario), spec_of, self.answers, prompts, own_process, is_endless)
        self.coverage = Coverage(scenario)
        caches_prefixes = any(setup.settings(role).enable_prefix_caching for role in ("both", "prefill"))
        self._shared = Shared(scenario, model, parts, self.checker, spec_of, prompts, caches_prefixes)
        self._executors: list[NumericExecutor] = []

    def _with_users_kernel(self, parts: NumericParts, target: str) -> NumericParts:
        log.warning(f"numerics.attention: loading and running Python code from {target}.")
        kernel = load_function(target)
        has_window = takes_keyword(kernel, "window")
        keywords: tuple[str, ...] = ("cu_seqlens_q", "seq_lens", "block_table", "scale")
        if has_window:
            keywords += ("window",)
        check_signature(kernel, target, 3, keywords, "Only check-kernel has adapters, so wrap it.")
        guarded = functools.partial(self._guarded, kernel)
        if has_window:
            plain = functools.partial(guarded, window=None)
            return replace(parts, attention=plain, prefill_window_attention=guarded, decode_window_attention=guarded)
        if any(layer.window for layer in self.model.attention_layers):
            self.notes.append("numerics.attention takes no `window`, so the window layer ran on the built-in kernel.")
        return replace(parts, attention=guarded)

    def _with_tolerance(self, scenario: Scenario) -> Scenario:
        """A user's kernel computes in float32, so a later key may round to another number than the reference's."""
        numerics = scenario.numerics
        if not (numerics.attention and numerics.kv_cache_dtype) or numerics.changed("logit_tolerance"):
            return scenario
        self.notes.append(f"With numerics.attention on quantised KV, logit_tolerance is {_ROUNDING_TOLERANCE}.")
        numerics = numerics.model_copy(update={"logit_tolerance": _ROUNDING_TOLERANCE})
        return scenario.model_copy(update={"numerics": numerics})

    def _guarded(self, kernel: Callable[..., Any], q: Floats, *caches: Floats, **lengths: Any) -> Floats:
        try:
            with redirect_stdout(sys.stderr):
                out = np.asarray(kernel(q.astype(np.float32), *caches, **lengths), np.float32)
            if out.shape == q.shape:
                return out
            self.checker.kernel_failed(f"the kernel returned shape {out.shape} for q of shape {q.shape}")
        except (Exception, SystemExit) as error:
            self.checker.kernel_failed(f"the kernel raised {type(error).__name__}: {error}")
        return np.zeros_like(q)

    def executor(self, replica: int, settings: EngineSettings) -> NumericExecutor:
        shared = self._shared
        if (setup := self._setup.for_role(settings.role)) is not self._setup:
            shared = replace(shared, scenario=setup.scenario)
        self._executors.append(NumericExecutor(shared, replica, settings))
        return self._executors[-1]

    @property
    def peak_window_blocks(self) -> int | None:
        windows = (executor.caches.window for executor in self._executors)
        return max((window.peak_blocks for window in windows if window), default=None)

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = 1 if self._small else None
        try:
            with threadpool_limits(threads, "blas"), np.errstate(all="ignore"):  # a NaN is for the checks to report
                self.checker.start()
                yield
        finally:
            self.checker.close()

    def conclude(self, engine_findings: Sequence[Finding], completed: Collection[int]) -> Correctness:
        sampled = any(temperature_of(self._setup.scenario, request.spec.temperature) for request in self._requests)
        not_covered = self.coverage.not_covered(self._setup.deployment.is_quantised, sampled)
        return self.checker.conclude(engine_findings, completed, not_covered)


def estimate_seconds(model: Model, lengths: Sequence[tuple[int, int]]) -> float:
    """Rough CPU time for requests of these input and output lengths, on the slow side."""
    layers = len(model.layers) + 1
    params = sum(array.size for layer in model.attention_layers for array in (layer.qkv, layer.gate_up, layer.down))
    pair_s = sum(len(layer.out) for layer in model.attention_layers) * (4e-9 / model.head_dim + 8e-11)
    key_s = model.kv_values * 1.5e-9
    token_s = layers * 1e-4 + params * 2e-10

    def request_s(input_len: int, output_len: int) -> float:
        total = input_len + output_len
        return total**2 * pair_s + total * (output_len * key_s + params * 1e-10) + output_len * token_s

    return sum(request_s(input_len, output_len) for input_len, output_len in lengths)


def _check_roles(setup: Setup) -> None:
    """KV and drafts are copied between the roles as they are, and one reference checks both."""
    decode = setup.scenario.engine
    prefill = setup.for_role("prefill").scenario.engine
    for name, on_prefill, on_decode in (
        ("block_size", prefill.block_size, decode.block_size),
        ("speculative_config", prefill.speculation, decode.speculation),
    ):
        if on_prefill != on_decode:
            raise InputError(
                f"cluster.prefill: numeric mode needs the same {name} on the prefill and the decode replicas. "
                f"Set engine.{name} and leave it out of cluster.prefill, or set mode: timing."
            )


def _check_time(seconds: float, requests: int, max_minutes: float) -> None:
    minutes = seconds / 60
    if minutes > 60:
        span = f"{minutes / 60:,.1f} hours"
    elif minutes >= 2:
        span = f"{minutes:.0f} minutes"
    else:
        span = f"{seconds:.0f} seconds"
    message = f"mode: a numeric run of these {requests:,} requests would take about {span}. {_RUN_LESS}"
    if minutes > max_minutes:
        raise InputError(f"{message}. To run it all, raise numerics.max_minutes.")
    if minutes > _WARN_MINUTES:
        log.warning(f"{message}.")


def _check_memory(setup: Setup, model: Model, lengths: Sequence[tuple[int, int]], is_endless: bool) -> None:
    cluster = setup.scenario.cluster
    engine = setup.scenario.engine
    assert engine.block_size
    most_running = blocks = 0  # on all engines together
    for role, replicas in ((setup, cluster.replicas), (setup.for_role("prefill"), cluster.prefill_replicas)):
        engines = replicas * role.deployment.dp
        settings = role.settings("both")
        most_running += engines * settings.max_num_seqs
        blocks += engines * (role.blocks + settings.host_blocks)

    slots = blocks * engine.block_size
    if not is_endless:  # the workload is known, and may not fill the pools
        spare = 3 * engine.block_size
        needs = sorted((input_len + output_len + spare for input_len, output_len in lengths), reverse=True)
        slots = min(slots, sum(needs if engine.enable_prefix_caching else needs[:most_running]))
    output_lens = sorted((output_len for _, output_len in lengths), reverse=True)
    logits = sum(output_lens[:most_running]) * model.vocab_size
    size = 4 * (slots * model.kv_values + logits)  # in float32
    if size > limits.NUMERIC_BYTES:
        raise InputError(
            f"mode: this numeric run would hold {size / 2**30:.0f} GiB of KV and logits, over the limit of "
            f"{limits.NUMERIC_BYTES >> 30} GiB. {_RUN_LESS}, or lower engine.num_gpu_blocks_override."
        )
