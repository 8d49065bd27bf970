"""Pipelines, ranks that share experts, prefill replicas that differ, and the links between them."""

import json
import math
import random
from collections import Counter
from pathlib import Path

import pytest
import simpy
from conftest import listed, mtp, write
from random_scenarios import findings, random_setting, random_workload, with_random_layout
from vllm_differential import CLASSES, batches_of, first_difference

import sim
from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation
from sim.cluster.network import Network
from sim.cluster.placement import Footprint, place, topology
from sim.core.records import Batch, Chunk, StepCost
from sim.cost.steps import StepPricer
from sim.engine.clock import ARRIVAL, at, now_ns
from sim.engine.stages import StageGraph
from sim.results.result import Result
from sim.scenario.loading import from_mapping
from sim.scheduling.builtin import BuiltinScheduler

ENGINES = ["vllm", "fastdeploy", "sglang", "trtllm"]
MOE = {"mode": "timing", "model": "Qwen3-30B-A3B", "frontend": {"latency_ms": 0}}
SHARED = {"scheduler": "vllm", "data_parallel_size": 4, "enable_expert_parallel": True, "async_scheduling": False}
RUNS_AHEAD = """
import sim

class Ahead(sim.Scheduler):
    '''One request a step, in turn, whether or not its last token is known.'''

    asynchronous = True

    def __init__(self, config, pool):
        super().__init__(config, pool)
        self.queue, self.requests, self.scheduled, self.left = [], {}, {}, {}

    def add(self, request):
        self.queue.append(request)
        self.requests[request.index] = request
        self.left[request.index] = request.output_len

    def schedule(self):
        if not self.queue:
            return None
        request = self.queue.pop(0)
        start = self.scheduled.get(request.index, 0)
        self.scheduled[request.index] = end = start + 1 if start else request.input_len
        if end < request.input_len + request.output_len - 1:
            self.queue.append(request)
        self.pool.allocate(request, end)
        chunks = [sim.Chunk(request.index, request.index, start, end - start, self.pool.block_tables(request))]
        return sim.Batch(decodes=chunks) if start else sim.Batch(prefills=chunks)

    def update(self, batch, output):
        for index in output.tokens:
            self.left[index] -= 1
            if not self.left[index]:
                self.pool.free(self.requests[index])
                yield index
"""


def piped(stages, workload, mode="timing", **engine):
    engine["pipeline_parallel_size"] = stages
    return sim.run({"mode": mode, "engine": engine, "workload": workload, "frontend": {"latency_ms": 0}})


def assert_shares_are_sane(summary):
    assert min(summary["time_shares"].values()) >= 0
    assert sum(summary["time_shares"].values()) == pytest.approx(1)


# Pipelines.


def test_a_pipeline_stage_waits_only_for_its_own_gpu():
    graph = StageGraph.of(vision=True, speculation=True, pipeline_stages=3)
    assert graph.names == ["host", "vision", "stage 1", "stage 2", "base", "verify", "draft"]
    cost = StepCost(1, 2, 12, 3, 0, 0, 0, 0, 0, pipeline_ns=(10, 10))
    first = graph.ends(cost, 0, graph.idle)
    assert first == [1, 3, 13, 23, 35, 35, 38]
    assert graph.ends(cost, 0, first) == [2, 15, 25, 35, 50, 50, 53]
    assert graph.critical_path(cost, 0, first) == [("earlier step", 38), ("base", 12), ("draft", 3)]


@pytest.mark.parametrize("scheduler", ENGINES)
def test_stages_multiply_saturated_prefill_and_do_not_speed_up_one_request(scheduler):
    engine = {"scheduler": scheduler, "max_num_seqs": 64, "max_num_batched_tokens": 4096}
    one, two, four = (piped(n, listed(*[(2048, 1)] * 120), **engine).summary for n in (1, 2, 4))
    assert [summary["cards"] for summary in (one, two, four)] == [1, 2, 4]
    assert two["request_throughput"] / one["request_throughput"] == pytest.approx(2, rel=0.05)
    assert four["request_throughput"] / one["request_throughput"] == pytest.approx(4, rel=0.1)
    assert four["time_shares"]["compute"] == pytest.approx(one["time_shares"]["compute"], abs=0.05)
    assert_shares_are_sane(four)
    alone, staged = (piped(n, listed((100, 30)), **engine).summary["mean_tpot_ms"] for n in (1, 2))
    assert alone < staged < 1.3 * alone


def test_running_ahead_hides_a_pipelines_host_time():
    waiting, ahead = (piped(2, listed((100, 30)), scheduler="vllm", async_scheduling=on) for on in (False, True))
    host_ms = ahead.simulation.engines[0].log.sample[-1].cost.host_ns / 1e6
    assert waiting.summary["mean_tpot_ms"] - ahead.summary["mean_tpot_ms"] == pytest.approx(host_ms)


@pytest.mark.parametrize("scheduler", ENGINES)
def test_decoders_spread_over_the_stages(scheduler):
    workload = {"num_prompts": 120, "max_concurrency": 32, "input_len": [500, 1500], "output_len": [30, 90]}
    result = piped(2, workload, scheduler=scheduler, max_num_seqs=64, async_scheduling=True)
    sizes = [step.cost.decoders for step in result.simulation.engines[0].log.sample]
    assert sum(size * size for size in sizes) / sum(sizes) < 20  # the batch that a decoder is in, on average


def test_an_arrival_takes_an_empty_stage_at_once():
    workload = {
        "requests": [{"input_len": 4000, "output_len": 1}, {"input_len": 9, "output_len": 1, "arrival_s": 0.01}]
    }
    assert [piped(n, workload).requests[1]["queue_ms"] > 0 for n in (1, 2)] == [True, False]


@pytest.mark.parametrize("scheduler", ENGINES)
def test_a_pipeline_keeps_the_text(scheduler):
    requests = [{"input_len": 40 + n, "output_len": 12, "shared_prefix_len": 20, "image_tokens": [9]} for n in range(4)]
    engine = {"scheduler": scheduler, "block_size": 8, "max_num_batched_tokens": 24, "num_gpu_blocks_override": 16}
    engine |= {"enable_chunked_prefill": True, "async_scheduling": True, "speculative_config": mtp(2)}
    scenario = {"model": "Qwen2.5-VL-7B-Instruct", "engine": engine, "workload": {"requests": requests}}
    whole, staged = (sim.run(scenario, {"engine.pipeline_parallel_size": n}) for n in (1, 3))
    assert staged.passed and staged.outputs == whole.outputs


def test_a_users_scheduler_fills_a_pipeline_and_cannot_outrun_its_tokens():
    cls = f"{write('ahead.py', RUNS_AHEAD)}:Ahead"
    one, two = (piped(2, listed(*[(20, 20)] * n), "numeric", scheduler_cls=cls) for n in (1, 2))
    assert one.passed and two.passed
    assert one.summary["mean_tpot_ms"] >= piped(1, listed((20, 20)), scheduler_cls=cls).summary["mean_tpot_ms"]
    assert two.summary["mean_tpot_ms"] < 1.3 * one.summary["mean_tpot_ms"]


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        ({"engine": {"pipeline_parallel_size": 2, "scheduler_cls": "waits.py:Ahead"}}, "asynchronous = True"),
        ({"engine": {"pipeline_parallel_size": 64}}, "32 layers"),
        (MOE | {"engine": SHARED | {"pipeline_parallel_size": 2}}, "share their experts"),
        ({"cluster": {"prefill_replicas": 1, "prefill": {"block_size": 8}}}, "same block_size"),
        ({"cluster": {"prefill_replicas": 1, "prefill": {"speculative_config": mtp(1)}}}, "same speculative_config"),
    ],
)
def test_a_layout_that_cannot_be_simulated_says_what_is_missing(cli, scenario, words):
    write("waits.py", RUNS_AHEAD.replace("asynchronous = True", ""))
    refused = cli(write("s.yaml", scenario))
    assert refused.status == 2 and words in refused.err


@pytest.mark.peers
@pytest.mark.parametrize("asynchronous", CLASSES)
def test_a_pipeline_has_the_batches_of_vllms_own_class(vllm, asynchronous):
    different = [found for seed in range(90) if (found := first_difference(seed, asynchronous, 2 + seed % 3))]
    assert different == []
    engine = {"scheduler": "vllm", "async_scheduling": asynchronous, "pipeline_parallel_size": 3}
    engine |= {"max_num_batched_tokens": 16384, "max_num_seqs": 64, "max_model_len": 32000}
    workload = {"num_prompts": 12, "request_rate": 8, "input_len": [100, 20000], "output_len": [2, 30]}
    long_prompts = {"mode": "timing", "engine": engine, "workload": workload}
    assert batches_of(long_prompts) == batches_of(long_prompts, scheduler_cls=CLASSES[asynchronous])


# Ranks that share experts.


def test_a_group_step_is_the_slowest_own_part_and_the_experts_of_all():
    result = sim.run(MOE | {"engine": SHARED, "workload": listed((100, 1), (3000, 1))})
    cost = result.simulation.setup.cost
    price = StepPricer(cost).price(Batch(prefills=(Chunk(1, 0, 0, 3000, ((),)),)))
    own_ns = price.host_ns + price.gpu_ns - cost.shared_experts_ns(3000 * 4)
    step_ms = (own_ns + cost.shared_experts_ns(100 + 3000 + 2)) / 1e6  # two ranks run a dummy token
    assert [row["ttft_ms"] for row in result.requests] == [step_ms, step_ms]
    assert_shares_are_sane(result.summary)


def test_a_decoder_waits_for_a_peers_prefill_and_an_arrival_for_the_next_step():
    decoder, prompt = {"input_len": 100, "output_len": 50}, {"input_len": 30000, "output_len": 1, "arrival_s": 0.05}
    alone, beside = (
        sim.run(MOE | {"engine": SHARED, "workload": {"requests": r}}) for r in ([decoder], [decoder, prompt])
    )
    first, second = beside.requests
    assert first["replica"] != second["replica"] and 0 < second["queue_ms"] < alone.requests[0]["tpot_ms"]
    chunks = beside.summary["replicas"][1]["steps"]
    longer_ms = second["ttft_ms"] - second["queue_ms"] - chunks * alone.requests[0]["tpot_ms"]
    assert first["e2el_ms"] - alone.requests[0]["e2el_ms"] == pytest.approx(longer_ms, rel=1e-3)
    assert beside.summary["time_shares"]["communication"] > 0.3 > alone.summary["time_shares"]["communication"]


def test_a_rank_sleeps_while_only_its_peers_have_events(monkeypatch):
    passes, schedule = Counter(), BuiltinScheduler.schedule

    def counted(self):
        passes["all"] += 1
        return schedule(self)

    monkeypatch.setattr(BuiltinScheduler, "schedule", counted)
    workload = {"num_prompts": 64, "max_concurrency": 32, "input_len": 100, "output_len": [100, 300]}
    summary = sim.run(MOE | {"engine": SHARED | {"data_parallel_size": 16}, "workload": workload}).summary
    assert 0 < passes["all"] < summary["steps"] / 10


@pytest.mark.parametrize("seed", range(20))
def test_skipping_steps_equals_taking_them_in_any_layout(seed):
    rng = random.Random(seed)
    scenario = with_random_layout(rng, random_setting(rng, random_workload(rng, size=3))) | {"mode": "timing"}
    stepped, skipped = (Result(Simulation(resolve(from_mapping(scenario)), stepwise=s).run()) for s in (True, False))
    assert stepped.passed and skipped.requests == stepped.requests and skipped.summary == stepped.summary
    assert_shares_are_sane(skipped.summary)


@pytest.mark.parametrize("seed", range(8))
def test_healthy_layouts_raise_no_finding(seed):
    assert findings(seed, layouts=True) == []


# Prefill replicas that differ.


def split(prefill, workload, mode="timing", **engine):
    cluster = {"prefill_replicas": 1, "prefill": prefill}
    return sim.run({"mode": mode, "engine": {"scheduler": "vllm", **engine}, "cluster": cluster, "workload": workload})


def test_each_role_has_its_own_card_and_layout():
    own = {"hardware": "a100", "tensor_parallel_size": 2, "async_scheduling": False}
    apart = split(own | {"data_parallel_size": 3}, listed((2000, 200)), async_scheduling=False)
    engine = {"scheduler": "vllm", "tensor_parallel_size": 2, "async_scheduling": False}
    frontend = {"latency_ms": apart.requests[0]["frontend_ms"]}
    scenario = {"mode": "timing", "hardware": "a100", "engine": engine, "frontend": frontend}
    as_prefill = sim.run(scenario | {"workload": listed((2000, 200))}).summary
    as_decode = piped(1, listed((2000, 200)), scheduler="vllm", async_scheduling=False).summary
    summary = apart.summary
    assert summary["cards"] == 1 + 2 * 3 and summary["mean_ttft_ms"] == as_prefill["mean_ttft_ms"]
    assert summary["median_itl_ms"] == pytest.approx(as_decode["median_itl_ms"], rel=2e-3)
    pools = [row["num_gpu_blocks"] for row in summary["replicas"]]
    assert pools == [as_decode["num_gpu_blocks"], *[as_prefill["num_gpu_blocks"]] * 3]


def test_a_request_that_either_role_cannot_hold_is_rejected():
    summary = split({"max_model_len": 100}, listed((99, 50), (100, 2), (50, 151)), max_model_len=200).summary
    assert summary["completed"] == 1
    assert list(summary["rejections"]) == [
        "its prompt and first token exceed max_model_len (100) on the prefill replicas",
        "its prompt and output exceed max_model_len (200)",
    ]


@pytest.mark.parametrize(("on_prefill", "on_decode"), [(mtp(0), mtp(2)), (mtp(2), mtp(0)), (mtp(1), mtp(3))])
def test_only_the_decode_replicas_speculation_sets_the_tokens_of_a_round(on_prefill, on_decode):
    prefill = {"speculative_config": on_prefill, "block_size": 64}
    result = split(prefill, listed((100, 50), (70, 30)), speculative_config=on_decode, async_scheduling=False)
    rates = result.summary["spec_decode_per_position_acceptance_rates"] or []
    assert result.passed and result.summary["completed"] == 2 and len(rates) == on_decode["num_speculative_tokens"]
    assert_shares_are_sane(result.summary)


def test_the_pages_show_each_roles_stages_and_waits(cli):
    cluster = {"prefill_replicas": 1, "prefill": {"pipeline_parallel_size": 2, "data_parallel_size": 1}}
    scenario = MOE | {"engine": SHARED, "cluster": cluster, "workload": listed((100, 9), (3000, 9))}
    assert cli(write("s.yaml", scenario), "--out", "run").status == 0
    steps = json.loads(Path("run/record.json").read_text())["steps"]
    waits = {(step["replica"], stage) for step in steps for stage, _ in step["critical_path"]}
    assert {(0, "other ranks"), (4, "stage 1")} <= waits
    for step in steps:
        if step["replica"] < 4 and step["count"] == 1:
            assert sum(ns for _, ns in step["critical_path"]) == step["end_ns"] - step["start_ns"]


# Links.


def footprint(role, cards, card="a", cards_per_node=8, link_gb_s=100, network_gb_s=10):
    return Footprint(role, cards, card, cards_per_node, link_gb_s, network_gb_s)


def ends_ns(engines, transfers):
    """`transfers` are (time, source, target, bytes), in order of time."""
    env, ended = simpy.Environment(), {}
    network = Network(env, topology(engines))

    def send():
        for order, (time_ns, source, target, size) in enumerate(transfers):
            yield at(env, time_ns, ARRIVAL)
            network.send(source, target, size, order, lambda order=order: ended.update({order: now_ns(env)}))

    env.process(send())
    env.run()
    return [ended[order] for order in range(len(transfers))]


def test_engines_fill_nodes_in_order():
    sizes = [footprint("decode", cards) for cards in (4, 2, 4, 16, 1)]
    assert place([*sizes, footprint("prefill", 1), footprint("prefill", 1, card="b")]) == [
        [0, 1],
        [2],
        [3],
        [4, 5],
        [6],
    ]


@pytest.mark.parametrize(
    ("decode", "prefill", "gb_s"),
    [
        (footprint("decode", 4), footprint("prefill", 2), 200),  # one node: the smaller engine's links
        (footprint("decode", 8), footprint("prefill", 2), 10),
        (footprint("decode", 32), footprint("prefill", 16), 20),  # the two nodes that send
        (footprint("decode", 32, cards_per_node=72), footprint("prefill", 16, cards_per_node=72), 1600),
        (footprint("decode", 1), footprint("prefill", 1, card="b", link_gb_s=4), 4),
    ],
)
def test_a_transfer_runs_at_its_slowest_link(decode, prefill, gb_s):
    assert ends_ns([decode, prefill], [(0, 1, 0, 16_000)]) == [16_000 // gb_s]


def plain_ends_ns(graph, transfers):
    """Max-min fairness, one transfer at a time."""
    import networkx as nx

    paths = [nx.shortest_path(graph, f"engine {source}", f"engine {target}") for _, source, target, _ in transfers]
    links = [set(nx.utils.pairwise(path)) for path in paths]
    left, ended, now = {n: size for n, (*_, size) in enumerate(transfers)}, {}, 0
    while left:
        unserved, rates = {n for n in left if transfers[n][0] <= now}, {}
        room = {link: graph.edges[link]["gb_s"] for n in unserved for link in links[n]}
        while unserved:
            users = Counter(link for n in unserved for link in links[n])
            rate, tightest = min((room[link] / count, link) for link, count in users.items())
            for n in [n for n in unserved if tightest in links[n]]:
                unserved.remove(n)
                rates[n] = rate
                room |= {link: room[link] - rate for link in links[n]}
        wait = min(math.ceil(left[n] / rates[n]) if n in rates else transfers[n][0] - now for n in left)
        now += wait
        left = {n: size - rates.get(n, 0) * wait for n, size in left.items()}
        ended |= {n: now for n, size in left.items() if size < 1}
        left = {n: size for n, size in left.items() if n not in ended}
    return [ended[n] for n in range(len(transfers))]


@pytest.mark.parametrize("seed", range(4))
def test_transfers_share_links_max_min_fairly(seed):
    rng = random.Random(seed)
    engines = [footprint(role, rng.choice([1, 2, 4]), link_gb_s=4) for role in ["decode"] * 5 + ["prefill"] * 5]
    times = sorted(rng.randrange(10**6) for _ in range(40))
    transfers = [(time, rng.randrange(5, 10), rng.randrange(5), rng.randrange(10**5, 10**6)) for time in times]
    assert ends_ns(engines, transfers) == pytest.approx(plain_ends_ns(topology(engines), transfers), abs=5)


@pytest.mark.parametrize(("engine", "limit"), [({"max_num_seqs": 4}, "slots"), ({"num_gpu_blocks_override": 30}, "kv")])
def test_a_wait_for_room_on_a_decode_replica_is_the_limit(engine, limit):
    workload = {"num_prompts": 24, "input_len": 300, "output_len": 20}
    scenario = {"mode": "timing", "engine": engine, "cluster": {"prefill_replicas": 1}, "workload": workload}
    assert sim.run(scenario).summary["limited_by"] == limit
