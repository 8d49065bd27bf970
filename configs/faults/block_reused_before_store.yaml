# The pool is too small for all sessions, so their history comes back from host memory.
faults: [block_reused_before_store]
engine: {scheduler: vllm, num_gpu_blocks_override: 24, kv_offloading_ratio: 4}
workload: {num_prompts: 6, turns: 3, think_time_s: 0.5, input_len: 48, output_len: 24}
