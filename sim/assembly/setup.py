"""A scenario made concrete: every default filled in, the pool sized and the clock chosen."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from sim.assembly.defaults import default_async, fill_defaults, has_own_defaults
from sim.assembly.notes import scenario_notes
from sim.assembly.pool_size import asked_length, count_blocks, fit_length
from sim.assembly.refusals import refusals
from sim.assembly.user_classes import UserClasses, load_user_classes
from sim.core.errors import InputError, log
from sim.core.settings import EngineSettings, Role
from sim.cost.analytic import AnalyticCost
from sim.cost.deployment import Deployment
from sim.cost.hardware import Profile, load_hardware, load_profile, shipped_profile
from sim.cost.model_config import choose_model, load_shape
from sim.cost.tables import TableCost, Tables
from sim.executors.timing import acceptance_by_position
from sim.scenario import loading
from sim.scenario.engine_file import read_engine
from sim.scenario.schema import ENGINE_NAMES, Engine, Scenario

# Relative errors on TPOT and TTFT that `plan` allows for; docs/accuracy.md gives their grounds.
_TABLE_ERRORS, _OTHER_MODEL_ERRORS, _UNMEASURED_ERRORS = (0.05, 0.10), (0.10, 0.25), (0.30, 0.50)


class Standing(TypedDict):
    """What the step times rest on, and the relative errors that `plan` allows for."""

    calibrated: bool
    basis: str
    tpot_error: float
    ttft_error: float


@dataclass(frozen=True)
class Setup:
    scenario: Scenario  # with no engine file, and no default left open
    deployment: Deployment
    profile: Profile
    cost: AnalyticCost
    blocks: int
    profile_blocks: int
    acceptance: list[float]  # timing mode's, by position
    standing: Standing
    notes: list[str]
    classes: UserClasses
    prefill: "Setup | None" = None  # of the prefill replicas, if `cluster.prefill` makes them differ

    def for_role(self, role: Role) -> "Setup":
        return self.prefill if role == "prefill" and self.prefill else self

    def settings(self, role: Role) -> EngineSettings:
        if role == "prefill" and self.prefill:
            return self.prefill.settings(role)
        engine = self.scenario.engine
        assert engine.block_size and engine.max_num_seqs and engine.max_num_batched_tokens
        k = self.deployment.draft_tokens
        built_in = self.classes.any_scheduler is None
        return EngineSettings(
            block_size=engine.block_size,
            num_blocks=self.blocks,
            max_num_seqs=engine.max_num_seqs,
            max_num_batched_tokens=engine.max_num_batched_tokens,
            num_speculative_tokens=k,
            lookahead_slots=k - 1 if self.deployment.has_draft_layer else 0,
            enable_prefix_caching=engine.enable_prefix_caching,
            role=role,
            rules=engine.scheduler,
            depth=self._depth(),
            pipeline_stages=self.deployment.pp,
            draft_model=self.deployment.has_draft_layer,
            max_prefill_batch=engine.max_prefill_batch,
            max_prefills_per_step=(built_in and engine.max_prefills_per_step) or sys.maxsize,
            max_mm_prefills_per_step=(built_in and engine.max_mm_prefills_per_step) or sys.maxsize,
            long_prefill_token_threshold=engine.long_prefill_token_threshold or sys.maxsize,
            disable_chunked_mm_input=engine.disable_chunked_mm_input,
            enc_dec_block_num=engine.enc_dec_block_num,
            prealloc_dec_block_slot_num_threshold=engine.prealloc_dec_block_slot_num_threshold,
            encoder_cache_size=engine.encoder_cache_size or engine.max_num_batched_tokens,
            enable_chunked_prefill=self._chunks_prefills(),
            enable_output_caching=not built_in or engine.scheduler != "fastdeploy" or engine.enable_output_caching,
            max_model_len=engine.max_model_len or sys.maxsize,
        )

    def _depth(self) -> int:
        """A batch for each stage, and one more to run ahead. In a pipeline only vLLM runs ahead."""
        engine = self.scenario.engine
        may_run_ahead = self.deployment.pp == 1 or (engine.scheduler == "vllm" and not self.classes.scheduler)
        return self.deployment.pp + bool(engine.async_scheduling and may_run_ahead)

    def _chunks_prefills(self) -> bool:
        engine = self.scenario.engine
        if self.classes.vllm:
            return engine.enable_chunked_prefill is not False
        return bool(self.classes.scheduler or engine.scheduler != "trtllm" or engine.enable_chunked_prefill)


def resolve(scenario: Scenario, profile: Profile | None = None) -> Setup:
    """`profile` stands in for the scenario's, for those who fit one."""
    setup = _resolve_role(scenario, profile)
    if not (scenario.cluster.prefill and scenario.cluster.prefill_replicas):
        return setup
    keys = {name if name == "hardware" else f"engine.{name}": value for name, value in scenario.cluster.prefill.items()}
    return replace(setup, prefill=_resolve_role(loading.override(scenario, keys), profile))


def _resolve_role(scenario: Scenario, profile: Profile | None) -> Setup:
    scenario = scenario.model_copy(deep=True)
    given = scenario.engine
    file = read_engine(given)
    engine, named = file.engine, file.model
    scenario.engine = engine
    class_notes: list[str] = []
    classes = load_user_classes(scenario, class_notes)
    if named:
        given_model = scenario.model if "model" in scenario.model_fields_set else None
        scenario.model = choose_model(given_model, named, "engine.file", scenario.model)
    model, hardware = load_shape(scenario.model), load_hardware(scenario.hardware)
    deployment = Deployment.of(model, hardware, engine)
    if deployment.draft_method == "eagle3" and scenario.mode == "numeric":
        raise InputError("engine.speculative_config.method: eagle3 has no numeric head. Set mode: timing, or use mtp.")
    own = has_own_defaults(given, classes.vllm is not None)
    notes = scenario_notes(scenario, deployment, classes)
    blocks = _size(engine, deployment, classes, own, notes)
    notes += class_notes
    assert engine.max_num_seqs and engine.max_num_batched_tokens and engine.block_size
    seqs, budget = engine.max_num_seqs, engine.max_num_batched_tokens
    profile_blocks = seqs * (-(-(budget // seqs) // engine.block_size) + 2)

    path = Path(scenario.profile) if scenario.profile else None
    tables = path is not None and path.is_dir()
    if profile is None:
        profile = load_profile(path) if path and not tables else shipped_profile(scenario.hardware)
    foreign = profile.hardware not in ("", hardware.name)  # measured on something else
    if foreign:
        notes.append(f"The profile was fitted on {profile.hardware}, not {hardware.name}.")
    if scenario.frontend.latency_ms is None:
        scenario.frontend.latency_ms = profile.coefficients.frontend_ms
    if engine.async_scheduling is None:
        engine.async_scheduling = default_async(engine, own, profile, is_users=path is not None and not tables)
    coefficients = profile.coefficients
    cost: AnalyticCost
    if path and tables:
        cost = TableCost(Tables(path), deployment, coefficients, engine.cudagraph_capture_sizes)
        foreign = cost.foreign
    else:
        tile = hardware.mixed_query_tile if engine.scheduler == "vllm" else 1
        cost = AnalyticCost(deployment, coefficients, engine.cudagraph_capture_sizes, tile, profile.context_skew)
    acceptance = acceptance_by_position(engine.speculation) if engine.speculation else []
    standing = _standing(scenario, deployment, profile, tables, foreign)
    return Setup(scenario, deployment, profile, cost, blocks, profile_blocks, acceptance, standing, notes, classes)


def _size(engine: Engine, deployment: Deployment, classes: UserClasses, own: bool, notes: list[str]) -> int:
    """Fills in the engine's sizes, warns of those that the real engine would refuse, and returns the block count."""
    context, seqs_given = deployment.model.context, engine.max_num_seqs is not None
    fill_defaults(engine, deployment.hardware, context, own)
    blocks = count_blocks(engine, deployment, notes)
    as_started = engine.model_copy(update={"max_model_len": asked_length(engine, context, own)})
    engine.max_model_len = fit_length(engine, deployment, blocks, own, classes.vllm is not None)
    if engine.scheduler == "vllm" and not seqs_given:  # vLLM lowers its default to the budget
        as_started.max_num_seqs = 1
    if classes.any_scheduler is None:  # vLLM's classes refuse for themselves, and a user's is no engine's
        for refusal in refusals(as_started, blocks, deployment.hardware):
            log.warning(f"engine: {refusal}")
    return blocks


def _at_least(errors: tuple[float | None, float | None], floor: tuple[float, float]) -> tuple[float, float]:
    return max(errors[0] or 0, floor[0]), max(errors[1] or 0, floor[1])


def _standing(scenario: Scenario, deployment: Deployment, profile: Profile, tables: bool, foreign: bool) -> Standing:
    calibrated = (tables or bool(profile.fitted_to)) and not foreign
    basis = "operator tables measured on the card" if tables else f"fitted to {profile.fitted_to}"
    errors: tuple[float | None, float | None] = (profile.tpot_error, profile.ttft_error)
    if not calibrated:
        sheet = f"{deployment.hardware.name}'s data sheet alone, with assumed efficiencies"
        basis, errors = f"uncalibrated: {'measurements of another card or model' if foreign else sheet}", (None, None)
    elif tables:
        errors = _TABLE_ERRORS
    elif scenario.profile and profile.models and deployment.model.name not in profile.models:
        basis += f", none of them of {deployment.model.name}"
        errors = _at_least(errors, _OTHER_MODEL_ERRORS)
    engine = scenario.engine
    scheduler = engine.scheduler
    from_vllm = calibrated and (tables or not scenario.profile)  # what was measured is another engine
    if scheduler in ("sglang", "trtllm") or (scheduler == "fastdeploy" and from_vllm):
        basis += f"; {ENGINE_NAMES[scheduler]}'s timing is not validated"
        errors = (None, None) if from_vllm and not tables else errors
    elif scheduler == "vllm" and calibrated and not tables and engine.async_scheduling and not profile.host_time_hidden:
        basis += "; those runs were fitted as synchronous, so the gain from asynchronous scheduling is not validated"
        errors = errors if None in errors else _at_least(errors, _OTHER_MODEL_ERRORS)
    tpot, ttft = (fallback if error is None else error for error, fallback in zip(errors, _UNMEASURED_ERRORS))
    return {"calibrated": calibrated, "basis": basis, "tpot_error": tpot, "ttft_error": ttft}
