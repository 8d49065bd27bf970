"""A scenario made concrete: every default filled in, the pool sized and the clock chosen."""

import copy
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from sim.assembly.defaults import default_async, fill_defaults, share_experts_as_vllm_does, uses_engine_defaults
from sim.assembly.notes import scenario_notes
from sim.assembly.pool_size import PoolSize, asked_length, fit_length, size_pool
from sim.assembly.refusals import refusals
from sim.assembly.sources import apply_engine_file, prefill_keys, prefill_scenario
from sim.assembly.standing import Standing, standing_of
from sim.assembly.uncertainty import Uncertainty
from sim.assembly.user_classes import UserClasses, load_user_classes
from sim.core.errors import InputError, log
from sim.core.settings import EngineSettings, Role
from sim.cost.analytic import AnalyticCost
from sim.cost.coefficients import Profile, load_profile
from sim.cost.deployment import Deployment
from sim.cost.frontend import frontend_times
from sim.cost.graphs import Graphs
from sim.cost.hardware import Hardware, load_hardware
from sim.cost.model_config import load_shape
from sim.cost.shipped import shipped_profile
from sim.cost.tables import TableCost, Tables
from sim.executors.timing import acceptance_by_position
from sim.scenario.schema import Cluster, Engine, Scenario


@dataclass(frozen=True)
class Setup:
    scenario: Scenario  # with no engine file, and no default left open
    deployment: Deployment
    profile: Profile
    cost: AnalyticCost
    pool: PoolSize
    profile_blocks: int
    acceptance: list[float]  # timing mode's, by position
    standing: Standing
    uncertainty: Uncertainty
    notes: list[str]
    classes: UserClasses
    prefill: "Setup | None" = None  # of the prefill replicas, if `cluster.prefill` makes them differ

    @property
    def blocks(self) -> int:
        return self.pool.blocks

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
            recv_interval=engine.scheduler_recv_interval if engine.scheduler == "sglang" else 1,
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
            side_blocks=self.pool.side,
            host_blocks=self.tier_blocks() if built_in and engine.enable_prefix_caching else 0,
        )

    def tier_blocks(self) -> int:
        """The blocks that the CPU tier holds."""
        engine = self.scenario.engine
        assert engine.block_size
        if engine.kv_offloading_size:
            block_bytes = engine.block_size * self.deployment.stored_bytes_per_token
            return int(engine.kv_offloading_size * 2**30 // block_bytes)
        return int((engine.kv_offloading_ratio or 0) * self.blocks)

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
    """`profile` replaces the scenario's profile. Calibration uses that."""
    setup = _resolve_role(scenario, profile)
    if not (scenario.cluster.prefill and setup.scenario.cluster.prefill_replicas):
        return setup
    try:
        prefill = _resolve_role(prefill_scenario(scenario, setup.scenario), profile)
    except InputError as error:
        raise InputError(f"cluster.prefill: {error}") from None
    setup.scenario.cluster.prefill = prefill_keys(prefill.scenario, setup.scenario)
    notes = [f"Prefill replicas: {note}" for note in prefill.notes if note not in setup.notes]
    return replace(setup, prefill=prefill, notes=setup.notes + notes)


def _resolve_role(scenario: Scenario, profile: Profile | None) -> Setup:
    listed = scenario.workload.requests  # there may be many and none is changed, so only the list is copied
    scenario = copy.deepcopy(scenario, {id(listed): list(listed)})
    given = scenario.engine
    file_notes = apply_engine_file(scenario)
    engine = scenario.engine
    class_notes: list[str] = []
    classes = load_user_classes(scenario, class_notes)
    engine_defaults = uses_engine_defaults(given, classes.vllm is not None)
    model = load_shape(scenario.model)
    hardware = _in_cluster(load_hardware(scenario.hardware), scenario.cluster)
    if engine_defaults and model.experts:
        share_experts_as_vllm_does(engine)
    deployment = Deployment.of(model, hardware, engine)
    if deployment.draft_method == "eagle3" and scenario.mode == "numeric":
        raise InputError("engine.speculative_config.method: eagle3 has no numeric head. Set mode: timing, or use mtp.")
    notes = file_notes + scenario_notes(scenario, deployment, classes)
    pool = _size_engine(engine, deployment, classes, engine_defaults, notes)
    notes += class_notes

    path = Path(scenario.profile) if scenario.profile else None
    tables = path is not None and path.is_dir()
    if profile is None:
        profile = load_profile(path) if path and not tables else shipped_profile(hardware, engine.scheduler)
    foreign = profile.hardware not in ("", hardware.name)  # measured on something else
    if foreign:
        notes.append(f"The profile was fitted on {profile.hardware}, not {hardware.name}.")
    if engine.async_scheduling is None:
        engine.async_scheduling = default_async(
            engine, engine_defaults, profile, is_users_profile=path is not None and not tables
        )
    coefficients = profile.coefficients
    if engine.enforce_eager and not coefficients.eager_layer_us:
        notes.append("Not modelled with a profile that has no eager_layer_us: enforce_eager.")
    cost: AnalyticCost
    if path and tables:
        cost = TableCost(Tables(path), deployment, coefficients, Graphs.of(engine))
        foreign = cost.foreign
    else:
        tile = hardware.mixed_query_tile if engine.scheduler == "vllm" else 1
        cost = AnalyticCost(deployment, coefficients, Graphs.of(engine), tile, profile.context_skew)
    if scenario.frontend.latency_ms is None:
        frontend_ns = frontend_times(cost, is_split=scenario.cluster.prefill_replicas > 0).sum()
        scenario.frontend.latency_ms = round(float(frontend_ns) / 1e6, 6)
    acceptance = acceptance_by_position(engine.speculation) if engine.speculation else []
    standing, uncertainty = standing_of(scenario, deployment, profile, tables, foreign)
    return Setup(
        scenario=scenario,
        deployment=deployment,
        profile=profile,
        cost=cost,
        pool=pool,
        profile_blocks=_profile_blocks(engine),
        acceptance=acceptance,
        standing=standing,
        uncertainty=uncertainty,
        notes=notes,
        classes=classes,
    )


def _profile_blocks(engine: Engine) -> int:
    """The blocks of the profile run at start-up, which divides the token budget among `max_num_seqs` requests."""
    assert engine.max_num_seqs and engine.max_num_batched_tokens and engine.block_size
    tokens_each = engine.max_num_batched_tokens // engine.max_num_seqs
    return engine.max_num_seqs * (-(-tokens_each // engine.block_size) + 2)


def _in_cluster(card: Hardware, cluster: Cluster) -> Hardware:
    """The card, with the node size and the link speeds that the scenario sets."""
    names = cluster.changed("cards_per_node", "network_gb_s", "host_link_gb_s")
    return card.model_copy(update={name: getattr(cluster, name) for name in names})


def _size_engine(
    engine: Engine, deployment: Deployment, classes: UserClasses, engine_defaults: bool, notes: list[str]
) -> PoolSize:
    """Fills in the engine's sizes, warns of those that the real engine would refuse, and sizes the pool."""
    context = deployment.model.context
    seqs_given = engine.max_num_seqs is not None
    fill_defaults(engine, deployment.hardware, context, engine_defaults)
    pool = size_pool(engine, deployment, classes.any_scheduler is None, notes)
    blocks = pool.table_blocks
    as_started = engine.model_copy(update={"max_model_len": asked_length(engine, context, engine_defaults)})
    engine.max_model_len = fit_length(engine, deployment, blocks, engine_defaults, classes.vllm is not None)
    if engine.scheduler == "vllm" and not seqs_given:  # vLLM lowers its default to the budget
        as_started.max_num_seqs = 1
    if classes.any_scheduler is None:  # vLLM checks its own classes, and a user's class has no such limits
        for refusal in refusals(as_started, blocks, deployment.hardware):
            log.warning(f"engine: {refusal}")
    return pool
