"""Random healthy scenarios, with lengths on exact boundaries among them.

`python tests/random_scenarios.py 500` runs that many in numeric mode, and prints any that raise a finding.
With `--layouts` after the number, they have pipelines, shared experts and prefill replicas that differ.
"""

import functools
import random
import sys
from concurrent.futures import ProcessPoolExecutor

import sim


def random_workload(rng, size=1):
    def length():
        return rng.choice([1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, rng.randint(1, 70)])

    requests = []
    for _ in range(rng.randint(1, 8 * size)):
        request = {"input_len": length(), "output_len": min(length(), 33 * size)}
        request |= {
            "arrival_s": rng.choice([0, rng.random() * 0.3 * size]),
            "shared_prefix_len": rng.choice([0, 16, 33, 99]),
        }
        if rng.random() < 0.3:
            sizes = [rng.choice([1, 6, 8, 16, 21]) for _ in range(rng.randint(1, 2))]
            offsets = sorted(min(request["input_len"], rng.choice([0, 8, 16, 99])) for _ in sizes)
            request |= {
                "image_tokens": sizes,
                "image_offsets": offsets,
                "image_ids": [rng.randint(0, 1) for _ in sizes],
            }
            request["input_len"] += sum(sizes)
        if rng.random() < 0.3:
            request["hash_ids"] = [rng.randint(0, 1) for _ in range(rng.randint(1, 4))]
        requests.append(request | {"priority": rng.randint(0, 2)})
    return {"requests": requests, "hash_block_size": 12, "max_concurrency": rng.choice([None, None, 1, 3, 9])}


def with_sessions(rng, workload):
    """Later turns for some requests, and a temperature of their own for some."""
    requests = list(workload["requests"])
    for name, first in enumerate(workload["requests"][:5]):
        requests[name] = turn = first | {"session": name, "temperature": rng.choice([None, 0, 1.5])}
        for _ in range(rng.choice([0, 1, 3])):
            image = rng.choice([[], [], [6]])
            length = turn["input_len"] + turn["output_len"] + rng.choice([0, 1, 5, 16]) + sum(image)
            turn = {
                "session": name,
                "input_len": length,
                "output_len": rng.choice([1, 3, 9, 20]),
                "image_tokens": image,
            }
            turn |= {
                "think_time_s": rng.choice([0, 0.02, 0.3]),
                "history": rng.choice(["all"] * 4 + ["prompt", "none"]),
            }
            requests.append(turn)
    return workload | {"requests": requests}


def with_cpu_tier(rng, scenario):
    engine = scenario["engine"] | {"kv_offloading_ratio": rng.choice([None, 0.3, 1, 5, 5])}
    cluster = scenario["cluster"] | {"host_link_gb_s": rng.choice([0.02, 0.3, 50]), "cards_per_node": 1}
    cluster |= {"router": rng.choice([cluster["router"], "session_aware"]), "network_gb_s": rng.choice([0.1, 100])}
    return scenario | {"engine": engine, "cluster": cluster}


def with_aborts(rng, scenario):
    """About 30% of the requests, half of them at fixed times."""
    workload = scenario["workload"]
    requests = [
        r | {"abort_after_s": rng.random() ** 2 * 0.2} if rng.random() < 0.15 else r for r in workload["requests"]
    ]
    return scenario | {"workload": workload | {"requests": requests, "abort_share": 0.18}}


def with_every_feature(rng, size=1, layouts=False):
    scenario = random_setting(rng, with_sessions(rng, random_workload(rng, size)))
    if layouts:
        scenario = with_random_layout(rng, scenario)
    scenario = with_cpu_tier(rng, scenario)
    return with_aborts(rng, scenario) if rng.random() < 0.6 else scenario


def random_setting(rng, workload, strategies=("target_match",)):
    k, block_size = rng.choice([0, 0, 1, 2, 3, 5]), rng.choice([1, 4, 8, 16, 16, 64])
    longest = max(request["input_len"] + request["output_len"] for request in workload["requests"])
    tightest = -(-(longest + 2 * k) // block_size)
    engine = {
        "scheduler": rng.choice(["fastdeploy", "fastdeploy", "vllm", "vllm", "sglang", "trtllm"]),
        "enable_chunked_prefill": True,
        "enable_output_caching": rng.random() < 0.7,
        "block_size": block_size,
        "max_num_seqs": rng.choice([1, 2, 4, 16]),
        "max_num_batched_tokens": rng.choice([5, 16, 17, 32, 64, 512]),
        "max_prefill_batch": rng.choice([1, 3, 16]),
        "max_prefills_per_step": rng.choice([None, None, 1, 2]),
        "max_mm_prefills_per_step": rng.choice([None, 1]),
        "long_prefill_token_threshold": rng.choice([0, 0, 8]),
        "disable_chunked_mm_input": rng.random() < 0.3,
        "enable_prefix_caching": rng.random() < 0.7,
        "num_gpu_blocks_override": rng.choice([tightest, tightest + 1, 2 * tightest, 4 * tightest, None]),
        "cudagraph_capture_sizes": rng.choice([[], [4, 16]]),
        "async_scheduling": rng.random() < 0.5,
        "scheduling_policy": rng.choice(["fcfs", "fcfs", "priority"]),
        "speculative_config": {
            "method": rng.choice(["mtp", "mtp", "ngram"]),
            "num_speculative_tokens": k,
            "verify_strategy": rng.choice(strategies),
        },
    }
    if engine["scheduler"] == "sglang":
        engine["scheduler_recv_interval"] = rng.choice([1, 2, 7])
    cluster = {"replicas": rng.choice([1, 1, 2]), "prefill_replicas": rng.choice([0, 0, 0, 1, 2])}
    cluster["router"] = rng.choice(["round_robin", "least_loaded", "prefix_aware"])
    frontend = {"latency_ms": rng.choice([0, 3]), "image_ms": rng.choice([0, 5]), "workers": 1}
    return {
        "model": "Qwen2.5-VL-7B-Instruct",
        "engine": engine,
        "cluster": cluster,
        "frontend": frontend,
        "workload": workload,
    }


def with_random_layout(rng, scenario):
    """Pipelines, or ranks that share experts. Prefill replicas have a layout, a card and a scheduler of their own."""

    def layout():
        if rng.random() < 0.5:
            return {"pipeline_parallel_size": rng.choice([2, 2, 3, 4]), "data_parallel_size": 1}
        return {"pipeline_parallel_size": 1, "data_parallel_size": rng.choice([2, 2, 4])}

    engine = scenario["engine"] | layout() | {"enable_expert_parallel": True}
    cluster = dict(scenario["cluster"])
    if cluster["prefill_replicas"]:
        other = random_setting(rng, scenario["workload"])["engine"]
        names = ("scheduler", "max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching", "async_scheduling")
        cluster["prefill"] = layout() | {name: other[name] for name in names} | {"hardware": "h200"}
    return scenario | {"model": "ERNIE-4.5-VL-28B-A3B", "engine": engine, "cluster": cluster}


def findings(seed, layouts=False):
    rng = random.Random(seed)
    scenario = random_setting(rng, random_workload(rng), ("target_match", "greedy", "top_p", "rejection"))
    if layouts:
        scenario = with_random_layout(rng, scenario)
    summary = sim.run(scenario, {"seed": seed}).summary
    return summary["correctness"]["findings"] + list(summary["rejections"])


if __name__ == "__main__":
    run = functools.partial(findings, layouts="--layouts" in sys.argv)
    with ProcessPoolExecutor() as pool:
        failed = {seed: found[0] for seed, found in enumerate(pool.map(run, range(int(sys.argv[1])))) if found}
    print(failed or f"{sys.argv[1]} scenarios, no finding")
    sys.exit(bool(failed))
