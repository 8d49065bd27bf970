# Requests end at different times, so the last rows move into their places.
faults: [accepted_counts_stale]
numerics: {model: embedded-hybrid}
engine:
  scheduler: vllm
  async_scheduling: true
  speculative_config: {method: mtp, num_speculative_tokens: 3}
workload: {num_prompts: 12, input_len: [20, 60], output_len: [8, 60]}
