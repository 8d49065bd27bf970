"""Correctness across batch size and draft length, with and without a fault: where does it show?"""

import sim

SEQS, DRAFTS = "engine.max_num_seqs", "engine.speculative_config.num_speculative_tokens"
scenario = {
    "workload": {"num_prompts": 8, "input_len": [24, 96], "output_len": [12, 32]},
    "sweep": {"grid": {"faults": [[], ["missing_qkv_offset"]], SEQS: [1, 8], DRAFTS: [0, 1, 3]}},
}

if __name__ == "__main__":
    rows = sim.sweep(scenario)
    for row in rows:
        print(f"faults {row['faults']}, batch {row[SEQS]}, k={row[DRAFTS]}: {row['diverged_requests']} diverge")
    print("Fails at:", [(*row["faults"], row[SEQS], row[DRAFTS]) for row in rows if not row["passed"]])
