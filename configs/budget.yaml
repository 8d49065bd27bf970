# Which token budget? Run with: mixstep sweep configs/budget.yaml --out runs/budget
mode: timing
engine: {scheduler: vllm, max_num_seqs: 256}
workload: {num_prompts: 500, max_concurrency: 32, input_len: [500, 3000], output_len: [100, 400]}
sweep:
  grid:
    engine.max_num_batched_tokens: [256, 512, 2048, 8192]
    workload.max_concurrency: [8, 32, 128]
  seeds: 3
