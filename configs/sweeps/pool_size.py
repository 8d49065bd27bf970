"""Pool size against preemption: how many KV blocks does this load need?"""

import sim

BLOCKS = "engine.num_gpu_blocks_override"
scenario = {
    "mode": "timing",
    "engine": {"max_num_seqs": 64},
    "workload": {"num_prompts": 400, "max_concurrency": 64, "input_len": [200, 1500], "output_len": [100, 900]},
    "sweep": {"grid": {BLOCKS: [200, 400, 800, 1200, 1600, 3200]}, "seeds": 3},
}

if __name__ == "__main__":
    rows, enough = sim.sweep(scenario), []
    for blocks in scenario["sweep"]["grid"][BLOCKS]:
        runs = [row for row in rows if row[BLOCKS] == blocks]
        preemptions, rate = (sum(row[key] for row in runs) / len(runs) for key in ("preemptions", "output_throughput"))
        print(f"{blocks:>5} blocks: {preemptions:5.0f} preemptions, {rate:5.0f} tokens/s")
        enough += [blocks] * (preemptions == 0)
    print(f"The smallest pool with no preemption has {min(enough)} blocks." if enough else "Every pool preempts.")
