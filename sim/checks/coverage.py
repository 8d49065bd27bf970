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
        self._saw_cache_hit = False
        self._saw_padding = False
        self._saw_drafts = False
        self._saw_images = False
        self._saw_overlap = False
        self._saw_transfer = False
        self._saw_host_load = False

    def on_step(self, step: Step) -> None:
        batch = step.batch
        for request in batch.preempted:
            self._computed.pop(request, None)
        for chunk in batch.prefills:
            self._saw_cache_hit |= chunk.start > self._computed.pop(chunk.request, 0)
            if not chunk.samples:
                self._computed[chunk.request] = chunk.start + chunk.rows
        rows = step.cost.prefill_rows + step.cost.decode_rows
        self._saw_padding |= rows < self._largest_graph and rows not in self._scenario.engine.cudagraph_capture_sizes
        self._saw_drafts |= step.cost.decode_rows - step.cost.decoders > sum(step.output.unused_draft_rows.values())
        self._saw_images |= bool(batch.images)
        self._saw_overlap |= step.scheduled_ns < step.start_ns
        self._saw_host_load |= any(not copy.to_host for copy in batch.copies)
        self._saw_transfer |= bool(batch.received)

    def not_covered(self, quantised_weights: bool, sampled: bool) -> list[str]:
        """Dotted keys. A checkpoint's own precision counts as `engine.quantization`.

        `sampled` says that some request had a temperature above 0.
        """
        scenario = self._scenario
        engine = scenario.engine
        names = engine.changed(*_TIMING_ONLY)
        if quantised_weights and "quantization" not in names:
            names.insert(0, "quantization")
        if not self._saw_images:
            names += engine.changed(*_FOR_IMAGES)
        unused = {
            "enable_prefix_caching": engine.enable_prefix_caching and not self._saw_cache_hit,
            "cudagraph_capture_sizes": engine.cudagraph_capture_sizes and not self._saw_padding,
            "kv_offloading_size": engine.kv_offloading_size and not self._saw_host_load,
            "kv_offloading_ratio": engine.kv_offloading_ratio and not self._saw_host_load,
            "async_scheduling": engine.async_scheduling and not self._saw_overlap,
            "speculative_config": engine.speculation and not self._saw_drafts,
        }
        names += [name for name, is_unused in unused.items() if is_unused]
        if speculation := engine.speculation:
            idle = speculation.acceptance_keys
            if not sampled:  # every strategy is then greedy
                idle += speculation.changed("verify_strategy")
            names += [f"speculative_config.{name}" for name in idle]
        keys = [f"engine.{name}" for name in names]
        if scenario.cluster.prefill_replicas and not self._saw_transfer:
            keys.append("cluster.prefill_replicas")
        return keys
