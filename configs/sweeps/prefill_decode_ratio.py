"""Eight cards, split between prefill and decode: which ratio gives the most goodput?"""

import sim

CARDS = 8
scenario = {
    "mode": "timing",
    "engine": {"max_num_seqs": 128},
    "workload": {"num_prompts": 1500, "request_rate": 45, "input_len": [1000, 3000], "output_len": [100, 500]},
    "slo": {"ttft_ms": 500, "tpot_ms": 13},
    "sweep": {"grid": {"cluster": [{"prefill_replicas": n, "replicas": CARDS - n} for n in range(CARDS - 1)]}},
}

if __name__ == "__main__":
    rows = {"{prefill_replicas}:{replicas}".format(**row["cluster"]): row for row in sim.sweep(scenario)}
    for ratio, row in rows.items():
        print(f"{ratio}  goodput {row['request_goodput']:5.1f}/s, p99 TTFT {row['p99_ttft_ms']:6.0f} ms")
    print("The best ratio of prefill to decode is", max(rows, key=lambda ratio: rows[ratio]["request_goodput"]))
