"""Each engine's flags for a CPU tier of KV, read and written."""

import json

import pytest
from conftest import write
from test_plan_launch import ENGINES, planned, read_back, value_of

from sim.core.errors import InputError
from sim.scenario.engine_file import read_engine
from sim.scenario.schema import Engine

GIB = 2**30
VLLM = "vllm serve Qwen/Qwen3-8B"
SGLANG = "python -m sglang.launch_server --model-path Qwen/Qwen3-8B"
HICACHE = f"{SGLANG} --enable-hierarchical-cache"
TRTLLM = "trtllm-serve Qwen/Qwen3-8B"
FASTDEPLOY = "python -m fastdeploy.entrypoints.openai.api_server --model Qwen/Qwen3-8B"
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


def connector(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def transfer(config):
    return f"{VLLM} -tp 2 --kv-transfer-config '{json.dumps(config)}'"


OFFLOADING = connector("OffloadingConnector", cpu_bytes_to_use=10 * GIB)


@pytest.mark.parametrize(
    ("line", "size", "ratio", "not_modelled"),
    [
        (f"{VLLM} -tp 4 --kv-offloading-size 64", 64, None, []),
        (f"{VLLM} --kv-offloading-size 64 --kv-offloading-backend lmcache", 64, None, ["kv_offloading_backend"]),
        (f"{VLLM} --swap-space 16", None, None, []),
        (transfer(OFFLOADING), 10, None, []),
        (transfer(OFFLOADING) + " --kv-offloading-size 3", 3, None, []),
        (transfer(OFFLOADING).replace(str(10 * GIB), "80G"), 80, None, []),
        (transfer(connector("SimpleCPUOffloadConnector")), 8, None, []),
        (transfer(connector("SimpleCPUOffloadConnector", cpu_bytes_to_use_per_rank=3 * GIB)), 6, None, []),
        (
            transfer(connector("SimpleCPUOffloadConnector", kv_offload_backend="disk")),
            None,
            None,
            ["kv_transfer_config"],
        ),
        (transfer(connector("OffloadingConnector", num_cpu_blocks=100)), None, None, ["kv_transfer_config"]),
        (transfer(connector("MultiConnector", connectors=[NIXL, OFFLOADING])), 10, None, ["kv_transfer_config"]),
        (transfer(connector("LMCacheConnectorV1")), None, None, ["kv_transfer_config"]),
        (
            transfer(connector("OffloadingConnector", cpu_bytes_to_use=GIB, eviction_policy="arc")),
            *(1, None, ["kv_transfer_config.eviction_policy"]),
        ),
        (
            f"{VLLM} --kv-transfer-config.kv_connector OffloadingConnector "
            "--kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use 2G",
            *(2, None, []),
        ),
        (HICACHE, None, 2, []),
        (f"{HICACHE} --hicache-ratio 3.5 --hicache-size 0", None, 3.5, []),
        (f"{HICACHE} --tp 4 --pp-size 2 --hicache-ratio 3 --hicache-size 100", 800e9 / GIB, None, []),
        (f"{HICACHE} --tp 8 --dp 4 --enable-dp-attention --hicache-size 100", 200e9 / GIB, None, []),
        (f"{HICACHE} --hicache-write-policy write_back", None, 2, ["hicache_write_policy"]),
        (f"{HICACHE} --hicache-host-memory-mode buffer_only", None, None, ["hicache_host_memory_mode"]),
        (f"{SGLANG} --hicache-size 100", None, None, ["hicache_size"]),
        (f"{TRTLLM} --tp_size 4 --set kv_cache_config.host_cache_size={5 * GIB}", 20, None, []),
        (f"{TRTLLM} --tp_size 4 --enable_attention_dp --set kv_cache_config.host_cache_size={5 * GIB}", 5, None, []),
        (f"{FASTDEPLOY} --tensor-parallel-size 4 --swap-space 200", 200, None, []),
    ],
)
def test_flags_give_the_tier_of_one_engine(line, size, ratio, not_modelled):
    file = read_engine(Engine(file=line))
    assert (file.engine.kv_offloading_size, file.engine.kv_offloading_ratio) == (pytest.approx(size), ratio)
    assert file.not_modelled == not_modelled


def test_either_key_of_the_scenario_replaces_the_files_tier():
    engine = read_engine(Engine(file=f"{HICACHE} --hicache-size 100", kv_offloading_ratio=3)).engine
    assert (engine.kv_offloading_size, engine.kv_offloading_ratio) == (None, 3)


def test_a_bare_file_with_vllms_flag_is_vllms():
    engine = read_engine(Engine(file=str(write("e.yaml", "kv-offloading-size: 8")))).engine
    assert (engine.scheduler, engine.kv_offloading_size) == ("vllm", 8)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"{HICACHE} --hicache-size lots", "hicache_size"),
        (f"{HICACHE} --hicache-ratio -1", "hicache_ratio"),
        (f"{TRTLLM} --set kv_cache_config.host_cache_size=80GB", "host_cache_size"),
        (f"{FASTDEPLOY} --swap-space -1", "swap_space"),
        (transfer(connector("OffloadingConnector", cpu_bytes_to_use=[1])), "cpu_bytes_to_use"),
    ],
)
def test_a_bad_size_is_refused_by_its_own_name(line, named):
    with pytest.raises(InputError, match=named):
        read_engine(Engine(file=line))


@pytest.mark.parametrize("scheduler", ENGINES)
@pytest.mark.parametrize("tier", [{"kv_offloading_size": 100}, {"kv_offloading_ratio": 1.5}])
def test_a_planned_tier_reads_back_from_its_launch_line(scheduler, tier):
    setup, started = planned(scheduler, {"model": "Qwen3-8B"}, tensor_parallel_size=2, **tier)
    ours, theirs = setup.scenario.engine, read_back(started.launch["launch"]).scenario.engine
    assert (theirs.kv_offloading_size, theirs.kv_offloading_ratio) == (
        ours.kv_offloading_size,
        ours.kv_offloading_ratio,
    )
    assert not any("kv_offloading" in note for note in started.notes)
    if "kv_offloading_size" in tier:
        assert ours.kv_offloading_size == pytest.approx(108e9 / GIB if scheduler == "sglang" else 100)
    elif scheduler == "sglang":
        assert ours.kv_offloading_ratio == 1.5
    else:
        bytes_per_token = 36 * 8 * 128 * 2 * 2
        pool_gib = setup.blocks * ours.block_size * bytes_per_token / GIB
        assert ours.kv_offloading_size == pytest.approx(1.5 * pool_gib, abs=0.01)


def test_a_vllm_split_keeps_its_transfer_connector_beside_the_tier():
    _, started = planned("vllm", {"model": "Qwen3-8B", "cluster.prefill_replicas": 1}, kv_offloading_size=50)
    for command in started.launch["commands"][:2]:
        assert "--kv-offloading-size" not in command["line"]
        config = json.loads(value_of("--kv-transfer-config", command["line"]))
        names = [each["kv_connector"] for each in config["kv_connector_extra_config"]["connectors"]]
        assert names == ["NixlConnector", "OffloadingConnector"]
        file = read_engine(Engine(file=command["line"]))
        assert (file.engine.kv_offloading_size, file.role) == (50, command["role"])


def test_a_plan_without_prefix_caching_has_no_tier():
    _, started = planned("sglang", {"model": "Qwen3-8B"}, kv_offloading_ratio=2, enable_prefix_caching=False)
    assert "hicache" not in started.launch["launch"]
