# The second request hits all but its last token, and vLLM pads that token to a decode's size.
faults: [placeholders_in_state]
numerics: {model: embedded-hybrid}
engine:
  scheduler: vllm
  speculative_config: {method: mtp, num_speculative_tokens: 3}
workload:
  requests:
    - {input_len: 40, output_len: 60, shared_prefix_len: 40}
    - {input_len: 33, output_len: 40, shared_prefix_len: 33, arrival_s: 0.03}
