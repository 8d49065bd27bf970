"""What a run assumes, and the keys that were set and cannot change it."""

from collections.abc import Sequence

from sim.assembly.user_classes import UserClasses
from sim.cost.deployment import Deployment
from sim.cost.precision import PLAIN
from sim.executors.timing import DEFAULT_ACCEPTANCE
from sim.faults.catalogue import FAULTS
from sim.scenario.schema import Scenario, Section, Speculation
from sim.scheduling.user import can_abort
from sim.workload.spec import RequestSpec

_ONLY_FOR = {
    "fastdeploy": (
        "max_prefill_batch",
        "enc_dec_block_num",
        "prealloc_dec_block_slot_num_threshold",
        "enable_output_caching",
    ),
    "vllm": ("long_prefill_token_threshold", "disable_chunked_mm_input"),
    "sglang": ("scheduler_recv_interval",),
    "trtllm": ("enable_chunked_prefill",),
}
_CPU_TIER = ("kv_offloading_size", "kv_offloading_ratio")
_EVERY_BUILT_IN = (
    *_CPU_TIER,
    "policy",
    "scheduling_policy",
    "max_prefills_per_step",
    "max_mm_prefills_per_step",
    "encoder_cache_size",
)
_VLLM_CLASS = ("scheduling_policy", "encoder_cache_size", "enable_chunked_prefill", *_ONLY_FOR["vllm"])
_SCHEDULING_KEYS = (*_EVERY_BUILT_IN, *(name for names in _ONLY_FOR.values() for name in names))


def _changed(section: Section, *names: str) -> str:
    return ", ".join(section.changed(*names))


def has_aborts(scenario: Scenario, specs: Sequence[RequestSpec]) -> bool:
    return bool(scenario.workload.abort_share) or any(spec.abort_after_ns is not None for spec in specs)


def workload_notes(scenario: Scenario, specs: Sequence[RequestSpec], classes: UserClasses) -> list[str]:
    notes = _priority_notes(scenario, specs)
    if scenario.mode == "timing" and any(spec.temperature is not None for spec in specs):
        notes.append("Not modelled in timing mode: the requests' temperatures.")
    draft = scenario.engine.speculation
    if draft and draft.verify_strategy == "greedy" and any(spec.temperature for spec in specs):
        notes.append("Not modelled with greedy verification: the requests' temperatures.")
    if scenario.cluster.router == "session_aware" and not any(spec.turn for spec in specs):
        notes.append("The workload has no sessions for the router to keep together. Set workload.turns.")
    if (cls := classes.scheduler) and not can_abort(cls) and has_aborts(scenario, specs):
        notes.append(f"{cls.__name__} has no abort method, so a request whose client left runs to its end.")
    return notes


def _priority_notes(scenario: Scenario, specs: Sequence[RequestSpec]) -> list[str]:
    engine = scenario.engine
    if engine.scheduler_cls or engine.policy:  # the user's code may read priorities
        return []
    has_priorities = any(spec.priority != specs[0].priority for spec in specs)
    if has_priorities and engine.scheduling_policy != "priority":
        return ["Not modelled without engine.scheduling_policy: priority: the requests' priorities."]
    if not has_priorities and engine.scheduling_policy == "priority":
        return ["Every request has the same priority. Set it in workload.requests, or name workload.columns.priority."]
    return []


def _unread(scenario: Scenario, classes: UserClasses) -> str:
    """The scheduling keys that are set, and that this run's scheduler does not read."""
    engine = scenario.engine
    read: tuple[str, ...] = ()
    if classes.vllm:
        read = _VLLM_CLASS
    elif not classes.scheduler:
        read = (*_EVERY_BUILT_IN, *_ONLY_FOR.get(engine.scheduler, ()))
    if engine.enable_chunked_prefill and not classes.scheduler:  # the others always split long prompts
        read += ("enable_chunked_prefill",)
    if scenario.cluster.prefill_replicas:  # it sizes the room that a transfer reserves
        read += ("enc_dec_block_num",)
    return _changed(engine, *(name for name in _SCHEDULING_KEYS if name not in read))


def _faults_in_unused_parts(names: Sequence[str], classes: UserClasses) -> str:
    """A scheduler's class brings its own encoder cache and preemption, and one of vLLM's its own pool too."""
    replaced = {"encoder_cache", "unschedule"} if classes.any_scheduler else set()
    if classes.vllm:
        replaced.add("pool")
    return ", ".join(f"the fault {name}" for name in names if name in FAULTS and FAULTS[name].part in replaced)


def scenario_notes(scenario: Scenario, deployment: Deployment, classes: UserClasses) -> list[str]:
    engine = scenario.engine
    model = deployment.model
    draft = engine.speculation
    timing = scenario.mode == "timing"
    notes = [*model.notes, *_precision_notes(deployment)]

    def unmodelled(keys: str, where: str) -> None:
        if keys:
            notes.append(f"Not modelled {where}: {keys}.")

    scheduler = "with engine.scheduler_cls" if classes.any_scheduler else f"under the {engine.scheduler} scheduler"
    unmodelled(_unread(scenario, classes), scheduler)
    unmodelled(_faults_in_unused_parts(scenario.faults, classes), scheduler)
    if timing:
        unmodelled(
            _changed(scenario.numerics, "temperature", "attention", "compiled", "logit_tolerance", "kv_cache_dtype"),
            "in timing mode",
        )
    if timing and not scenario.workload.prompts:
        unmodelled(_changed(scenario.numerics, "model") and "numerics.model", "in timing mode")
    if not model.experts:
        unmodelled(_changed(engine, "enable_expert_parallel", "expert_parallel_size"), "for a model without experts")
    if not scenario.cluster.prefill_replicas:
        unmodelled(_changed(scenario.cluster, "prefill") and "cluster.prefill", "without prefill replicas")
        together = deployment.cards_per_engine * (deployment.dp if deployment.steps_together else 1)
        if together <= deployment.hardware.cards_per_node:
            links = _changed(scenario.cluster, "network_gb_s", "cards_per_node")
            unmodelled(links, "without prefill replicas, while an engine fits in a node")
    if engine.num_gpu_blocks_override:
        unmodelled(_changed(engine, "kv_cache_memory_bytes"), "with num_gpu_blocks_override")
    elif engine.kv_cache_memory_bytes:
        unmodelled(_changed(engine, "gpu_memory_utilization"), "with kv_cache_memory_bytes")
    if not (engine.kv_offloading_size or engine.kv_offloading_ratio or scenario.cluster.prefill):
        unmodelled(_changed(scenario.cluster, "host_link_gb_s"), "without engine.kv_offloading_size")
    elif not engine.enable_prefix_caching:
        unmodelled(_changed(engine, *_CPU_TIER), "without enable_prefix_caching")
    elif engine.kv_offloading_size:
        unmodelled(_changed(engine, "kv_offloading_ratio"), "with kv_offloading_size")
    if not scenario.frontend.image_ms:
        unmodelled(_changed(scenario.frontend, "workers"), "while frontend.image_ms is 0")
    if not deployment.kept.per_token and deployment.kept.windows[0][0] < (engine.max_model_len or model.context):
        notes.append("Every layer has a sliding window. It shortens KV reads; blocks outside it are not freed.")
    if (engine.max_model_len or 0) > model.context:
        notes.append(f"max_model_len is beyond the {model.context:,} tokens that {model.name} was made for.")
    if draft:
        if draft.verify_strategy != "top_p":
            unmodelled(_changed(draft, "top_p", "max_candidate_len"), "without top_p verification")
        if draft.method == "ngram":
            unmodelled(_changed(draft, "num_model_steps"), "without a draft model")
        if timing:
            unmodelled(_changed(draft, "verify_strategy", "max_ngram_size"), "in timing mode")
        notes += _draft_notes(scenario, deployment, draft)
    return notes


def _precision_notes(deployment: Deployment) -> list[str]:
    card = deployment.hardware
    slow = [format_ for format_ in deployment.quantization.formats if format_.arithmetic in ("fp8", "int8", "fp4")]
    names = sorted(format_.name for format_ in slow if not card.peak_tflops(format_.arithmetic))
    notes = [f"{card.name} has no {name} arithmetic, so those weights are multiplied in 16 bits." for name in names]
    model = deployment.model
    own = sorted(format_.name for format_ in model.quantization.formats - {PLAIN})
    if own and deployment.quantization != model.quantization:
        notes.append(
            f"{model.name}'s weights are stored as {' and '.join(own)}. The run uses engine.quantization instead."
        )
    return notes


def _draft_notes(scenario: Scenario, deployment: Deployment, draft: Speculation) -> list[str]:
    notes = []
    if draft.method == "mtp" and not deployment.model.has_mtp:
        notes.append(f"{deployment.model.name} has no MTP layer, so it is given one of its own shape.")
    if scenario.mode == "timing":
        if not draft.acceptance_keys:
            notes.append(
                f"Acceptance is the default, {DEFAULT_ACCEPTANCE} for each draft given the one before. "
                "Set engine.speculative_config.acceptance to your own figures."
            )
        return notes
    if draft.acceptance_keys:
        notes.append(
            f"Not modelled in numeric mode, where acceptance comes from real logits: {draft.acceptance_keys[0]}."
        )
    if 0 < deployment.draft_forwards < deployment.draft_tokens:
        notes.append("num_model_steps sets only the time in numeric mode, where the draft layer makes every draft.")
    if draft.verify_strategy == "greedy" and scenario.numerics.temperature:
        notes.append("Greedy verification makes all sampling greedy, whatever the temperature.")
    return notes
