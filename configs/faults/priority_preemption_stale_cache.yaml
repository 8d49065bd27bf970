# The second request preempts the first, just after the same pass gave that one a chunk.
faults: [priority_preemption_stale_cache]
engine:
  scheduler: vllm
  scheduling_policy: priority
  block_size: 16
  num_gpu_blocks_override: 12
  max_model_len: 176
  max_num_seqs: 4
  max_num_batched_tokens: 64
  long_prefill_token_threshold: 48
workload:
  requests:
    - {input_len: 170, output_len: 4, priority: 1}
    - {input_len: 16, output_len: 4, priority: 0, arrival_s: 0.001}
