mode: timing
workload: {num_prompts: 2}
sweep:
  grid:
    engine.max_num_seqs: [1, 2]
