"""Draft length against concurrency: where does speculation stop paying?"""

from itertools import pairwise

import sim

# Acceptance length by draft length, measured for DeepSeek-V4-Pro on coding prompts (SemiAnalysisAI/InferenceX).
# Each further draft adds the acceptance of its own position. Put your own model's figures here.
LENGTHS = [1.0, 1.79, 2.27, 2.49, 2.54]
DRAFTS, CLIENTS = "engine.speculative_config.num_speculative_tokens", "workload.max_concurrency"
scenario = {
    "mode": "timing",
    "model": "Qwen3-8B",
    "hardware": "h20",
    "engine": {
        "scheduler": "vllm",
        "speculative_config": {"acceptance": [round(b - a, 2) for a, b in pairwise(LENGTHS)]},
    },
    "workload": {"num_prompts": 512, "input_len": [200, 300], "output_len": [400, 600]},
    "sweep": {"grid": {CLIENTS: [1, 4, 16, 32, 64, 256], DRAFTS: [0, 1, 2, 3, 4]}},
}

if __name__ == "__main__":
    rows, paying = sim.sweep(scenario), []
    for clients in scenario["sweep"]["grid"][CLIENTS]:
        plain, *drafted = (row["output_throughput"] for row in rows if row[CLIENTS] == clients)
        print(f"{clients:>4} clients:", *(f"k={k} {rate / plain:.2f}x" for k, rate in enumerate(drafted, 1)), sep="  ")
        paying += [clients] * (max(drafted) > 1.05 * plain)
    print(f"Speculation gains over 5% up to {max(paying)} clients." if paying else "Speculation never gains 5%.")
