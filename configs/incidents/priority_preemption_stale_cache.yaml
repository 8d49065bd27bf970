# The bug in vLLM 0.35.0's scheduler, as a fault of the built-in one. The second request needs a new block just after
# the first was given its third chunk, and preempts it. The first then resumes behind blocks that no step computed.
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
