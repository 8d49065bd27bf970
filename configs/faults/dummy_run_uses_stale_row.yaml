# As requests end, padding takes the place of their rows.
faults: [dummy_run_uses_stale_row]
numerics: {model: embedded-hybrid}
engine: {scheduler: vllm, cudagraph_capture_sizes: [4, 8]}
workload: {num_prompts: 8, input_len: [20, 60], output_len: [8, 60]}
