"""Prometheus metrics, under vLLM's names or FastDeploy's."""

from collections.abc import Sequence
from typing import Literal, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest

from sim.core.records import Chunk, Step, Usage
from sim.core.settings import EngineSettings
from sim.workload.progress import RequestProgress

M = TypeVar("M", Counter, Gauge, Histogram)
Dialect = Literal["vllm", "fastdeploy"]
_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_IN_FASTDEPLOY = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "request_time_per_output_token_seconds": "time_per_output_token_seconds",
    "prefix_cache_hits": "prefix_cache_token_num",
}


class Metrics:
    def __init__(self, dialect: Dialect, model: str, settings: EngineSettings) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._dialect = dialect
        self._labels = {"model_name": model, "engine": "0"} if dialect == "vllm" else {}
        self._running = self._gauge("num_requests_running", "Requests that hold a slot.")
        self._waiting = self._gauge("num_requests_waiting", "Requests that wait for one.")
        self._kv_usage = self._gauge("kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.")
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens.")
        self._output_tokens = self._counter("generation_tokens", "Output tokens.")
        self._queries = self._counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._hits = self._counter("prefix_cache_hits", "Those that were found.")
        self._preemptions = self._counter("num_preemptions", "Preemptions.")
        ended = Counter(
            self._name("request_success"),
            "Requests that have ended.",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )
        self._ended = {why: ended.labels(*self._labels.values(), why) for why in ("length", "stop", "abort")}
        self._ttft = self._histogram("time_to_first_token_seconds", "TTFT.")
        self._tpot = self._histogram("request_time_per_output_token_seconds", "TPOT.")
        self._e2el = self._histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue = self._histogram("request_queue_time_seconds", "The wait for the first admission.")
        self._lag = Counter("mixstep:clock_lag_seconds", "Time lost to the clock.", registry=self._registry)
        self._speculates = settings.num_speculative_tokens > 0
        if self._speculates:
            self._rounds = self._counter("spec_decode_num_drafts", "Rounds that had drafts.")
            self._drafted = self._counter("spec_decode_num_draft_tokens", "Draft tokens that were verified.")
            self._accepted = self._counter("spec_decode_num_accepted_tokens", "Those that were accepted.")
        config = {
            "block_size": settings.block_size,
            "num_gpu_blocks": settings.num_blocks,
            "enable_prefix_caching": settings.enable_prefix_caching,
        }
        info = Gauge(f"{dialect}:cache_config_info", "One engine's KV cache.", list(config), registry=self._registry)
        info.labels(*config.values()).set(1)

    def _name(self, name: str) -> str:
        return f"{self._dialect}:{_IN_FASTDEPLOY.get(name, name) if self._dialect == 'fastdeploy' else name}"

    def _labelled(self, metric: M) -> M:
        return metric.labels(*self._labels.values()) if self._labels else metric

    def _gauge(self, name: str, description: str) -> Gauge:
        return self._labelled(Gauge(self._name(name), description, self._labels, registry=self._registry))

    def _counter(self, name: str, description: str) -> Counter:
        return self._labelled(Counter(self._name(name), description, self._labels, registry=self._registry))

    def _histogram(self, name: str, description: str) -> Histogram:
        histogram = Histogram(self._name(name), description, self._labels, registry=self._registry, buckets=_SECONDS)
        return self._labelled(histogram)

    def on_first_token(self, request: RequestProgress) -> None:
        self._prompt_tokens.inc(request.spec.input_len)
        self._queries.inc(request.spec.input_len)
        self._hits.inc(request.cached_tokens)
        self._ttft.observe((request.first_token_ns - request.sent_ns) / 1e9)
        self._queue.observe((request.scheduled_ns - request.queued_ns) / 1e9)

    def on_finish(self, request: RequestProgress, why: str) -> None:
        self._ended[why].inc()
        self._e2el.observe((request.last_token_ns - request.sent_ns) / 1e9)
        if (tokens := min(request.generated, request.spec.output_len)) > 1:
            self._tpot.observe((request.last_token_ns - request.first_token_ns) / 1e9 / (tokens - 1))

    def on_abort(self) -> None:
        self._ended["abort"].inc()

    def on_lag(self, seconds: float) -> None:
        self._lag.inc(seconds)

    def on_step(self, step: Step, emitted: int, live: Sequence[Chunk]) -> None:
        """`live` are its decodes whose clients were still waiting."""
        self._output_tokens.inc(emitted)
        if step.batch.preempted:
            self._preemptions.inc(len(step.batch.preempted))
        if self._speculates:
            drafts = [chunk.draft_rows - step.output.unused_draft_rows.get(chunk.request, 0) for chunk in live]
            self._rounds.inc(sum(map(bool, drafts)))
            self._drafted.inc(sum(drafts))
            self._accepted.inc(sum(len(step.output.tokens[chunk.request]) - 1 for chunk in live))

    def text(self, usages: Sequence[Usage], blocks: int) -> bytes:
        """`usages` and `blocks` are of all engines."""
        self._running.set(sum(usage.slots - usage.transfers for usage in usages))
        self._waiting.set(sum(usage.waiting + usage.transfers for usage in usages))
        self._kv_usage.set(sum(usage.blocks for usage in usages) / blocks)
        return generate_latest(self._registry)
