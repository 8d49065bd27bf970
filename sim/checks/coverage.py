"""Which settings changed no tensor in a run, so that a pass says nothing about them."""

from sim.core.records import Step
from sim.scenario.schema import Scenario

# These set time and capacity for the served model. The numeric model always runs whole, in float32.
_TIMING_ONLY = (
    *("quantization", "kv_cache_dtype", "dtype"),
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel", "expert_parallel_size"),
)
_FOR_IMAGES = ("max_mm_prefills_per_step", "disable_chunked_mm_input", "encoder_cache_size")


class Coverage:
    """Watches the steps of every replica for what each setting needs in order to act."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._largest_graph = max(scenario.engine.cudagraph_capture_sizes, default=0)
        self._computed: dict[int, int] = {}  # how far each prefill has got
        self._cache_hit = self._padded = self._drafts = self._images = self._overlap = self._transfer = False
        self._loaded = False

    def on_step(self, step: Step) -> None:
        batch = step.batch
        for request in batch.preempted:
            self._computed.pop(request, None)
        for chunk in batch.prefills:
            self._cache_hit |= chunk.start > self._computed.pop(chunk.request, 0)
            if not chunk.samples:
                self._computed[chunk.request] = chunk.start + chunk.rows
        rows = step.cost.prefill_rows + step.cost.decode_rows
        self._padded |= rows < self._largest_graph and rows not in self._scenario.engine.cudagraph_capture_sizes
        self._drafts |= step.cost.decode_rows - step.cost.decoders > sum(step.output.unused_draft_rows.values())
        self._images |= bool(batch.images)
        self._overlap |= step.scheduled_ns < step.start_ns
        self._loaded |= any(not copy.to_host for copy in batch.copies)
        self._transfer |= bool(batch.received)

    def not_covered(self, quantised_weights: bool, sampled: bool) -> list[str]:
        """Dotted keys. A checkpoint's own precision counts as `engine.quantization`.

        `sampled` says that some request had a temperature above 0.
        """
        scenario = self._scenario
        engine = scenario.engine
        names = engine.changed(*_TIMING_ONLY)
        if quantised_weights and "quantization" not in names:
            names.insert(0, "quantization")
        if not self._images:
            names += engine.changed(*_FOR_IMAGES)
        unused = {
            "enable_prefix_caching": engine.enable_prefix_caching and not self._cache_hit,
            "cudagraph_capture_sizes": engine.cudagraph_capture_sizes and not self._padded,
            "kv_offloading_size": engine.kv_offloading_size and not self._loaded,
            "kv_offloading_ratio": engine.kv_offloading_ratio and not self._loaded,
            "async_scheduling": engine.async_scheduling and not self._overlap,
            "speculative_config": engine.speculation and not self._drafts,
        }
        names += [name for name, is_unused in unused.items() if is_unused]
        if speculation := engine.speculation:
            idle = speculation.acceptance_keys
            if not sampled:  # every strategy is then greedy
                idle += speculation.changed("verify_strategy")
            names += [f"speculative_config.{name}" for name in idle]
        keys = [f"engine.{name}" for name in names]
        if scenario.cluster.prefill_replicas and not self._transfer:
            keys.append("cluster.prefill_replicas")
        return keys
