"""The shapes of load that are measured. Each takes a share of its full size, so that growth can be measured too."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

VLLM = {"scheduler": "vllm"}
AZURE_REQUESTS = 19_366
MOONCAKE_REQUESTS = 12_031


class Workload(NamedTuple):
    scenario: Callable[[float], dict]
    release1_runs: str | None = None  # another workload, if it cannot run this one
    aisimulate: bool = False
    is_long: bool = False  # so it is measured once


def timing(engine: dict, workload: dict, **more: object) -> dict:
    return {"mode": "timing", "engine": engine, "workload": workload, **more}


def cut_azure(traces: Path, scratch: Path) -> Path:
    """With prompts of at most 4,096 tokens, as other simulators are usually given it."""
    path = scratch / "azure_cut.csv"
    with (traces / "azure_conv.csv").open() as source, path.open("w") as target:
        header, *rows = csv.reader(source)
        csv.writer(target).writerows([header, *([at, min(int(prompt), 4096), output] for at, prompt, output in rows)])
    return path


def workloads(traces: Path, cut: Path) -> dict[str, Workload]:
    def first(path: Path, requests: float) -> dict:
        return {"trace": str(path), "limit": round(requests)}

    def chat(requests: float, **more: object) -> dict:
        return {"num_prompts": round(requests), "input_len": [100, 1000], "output_len": [20, 300], **more}

    def azure(share: float) -> dict:
        return timing({}, first(traces / "azure_conv.csv", share * AZURE_REQUESTS))

    def azure_a100(share: float, **more: object) -> dict:
        engine = VLLM | {"max_num_batched_tokens": 512, "max_num_seqs": 128} | more
        return timing(engine, first(cut, share * AZURE_REQUESTS), hardware="a100")

    def azure_drafts(share: float) -> dict:
        return azure_a100(share, speculative_config={"num_speculative_tokens": 3})

    def mooncake(share: float, **more: object) -> dict:
        workload = first(traces / "mooncake_conversation.jsonl", share * MOONCAKE_REQUESTS)
        return timing(VLLM | more, workload, cluster={"replicas": 8, "router": "prefix_aware"})

    def reasoning(share: float) -> dict:
        return timing(VLLM, {"num_prompts": round(2000 * share), "input_len": [100, 500], "output_len": [1000, 4000]})

    def sessions(share: float) -> dict:
        workload = chat(2000 * share, request_rate=4, turns=[2, 18], think_time_s=[1, 20])
        return timing(VLLM, workload, cluster={"replicas": 4, "router": "session_aware"})

    def large_moe(share: float) -> dict:
        engine = VLLM | {"data_parallel_size": 64, "enable_expert_parallel": True}
        return timing(engine, chat(10_000 * share, request_rate=100), model="DeepSeek-R1", hardware="h200")

    def replicas(share: float, router: str, **more: object) -> dict:
        workload = chat(30_000 * share, request_rate=2000 * share, **more)
        return timing(VLLM, workload, cluster={"replicas": round(500 * share), "router": router})

    def slow_network(share: float) -> dict:
        workload = {"num_prompts": round(2000 * share), "input_len": [500, 3000], "output_len": [50, 200]}
        return timing(VLLM, workload, cluster={"replicas": 8, "prefill_replicas": 8, "network_gb_s": 3})

    def million(share: float, **more: object) -> dict:
        return timing(VLLM | {"max_num_seqs": 128}, chat(1_000_000 * share, request_rate=1000, **more))

    def checked(share: float, **numerics: object) -> dict:
        workload = first(traces / "azure_conv.csv", 200 * share)
        return {"engine": {"speculative_config": {}}, "workload": workload, "numerics": numerics}

    return {
        "azure": Workload(azure),
        "azure-a100": Workload(azure_a100, aisimulate=True),
        "azure-drafts": Workload(azure_drafts),
        "mooncake": Workload(mooncake),
        "mooncake-tier": Workload(lambda share: mooncake(share, kv_offloading_size=1000), "mooncake"),
        "reasoning": Workload(reasoning, "azure", aisimulate=True),  # release 1 runs out of memory
        "sessions": Workload(sessions, "azure"),
        "large-moe": Workload(large_moe, "azure"),
        "replicas": Workload(lambda share: replicas(share, "least_loaded"), is_long=True),
        "replicas-prefix": Workload(lambda share: replicas(share, "prefix_aware", shared_prefix_len=64), is_long=True),
        "slow-network": Workload(slow_network),
        "million": Workload(million, is_long=True),
        "million-prefix": Workload(lambda share: million(share, shared_prefix_len=64), "azure", is_long=True),
        "checked": Workload(checked),
        "checked-numpy": Workload(lambda share: checked(share, compiled=False), "checked"),
    }
