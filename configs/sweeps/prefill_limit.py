"""Prefill limit against token budget, on image traffic: how many prefills should a step admit?"""

import sim

LIMIT, BUDGET = "engine.max_prefills_per_step", "engine.max_num_batched_tokens"
scenario = {
    "mode": "timing",
    "model": "ERNIE-4.5-VL-28B-A3B",
    "hardware": "p800",
    "engine": {"max_num_seqs": 128, "max_prefill_batch": 128},
    "workload": {
        "num_prompts": 600,
        "request_rate": 20,
        "burstiness": 0.3,
        "input_len": [20, 120],
        "output_len": [20, 80],
        "images_per_request": 1,
        "image_tokens": [64, 400],
    },
    "sweep": {"grid": {LIMIT: [1, 2, 4, 16], BUDGET: [512, 2048, 8192]}},
}

if __name__ == "__main__":
    rows = sim.sweep(scenario)
    for row in rows:
        figures = f"TTFT {row['mean_ttft_ms']:6.0f} ms, p99 ITL {row['p99_itl_ms']:4.0f} ms"
        print(f"limit {row[LIMIT]:>2}, budget {row[BUDGET]:>4}: {figures}")
    best = min(rows, key=lambda row: row["mean_ttft_ms"])
    print(f"Mean TTFT is lowest with a limit of {best[LIMIT]} and a budget of {best[BUDGET]}.")
