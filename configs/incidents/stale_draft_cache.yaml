# FastDeploy pull request 5521, before its fix. The profile run has 32 x (1 + 2) = 96 blocks, and 32 requests hold
# about four times that. Blocks and lengths are a quarter of the usual size, which keeps their ratio and runs faster.
model: ERNIE-4.5-21B-A3B
hardware: p800
faults: [stale_draft_cache]
engine:
  max_num_seqs: 32
  max_num_batched_tokens: 512
  block_size: 16
  enable_prefix_caching: false
  speculative_config: {method: mtp, num_speculative_tokens: 1}
workload:
  num_prompts: 32
  max_concurrency: 32
  input_len: 128
  output_len: 80
