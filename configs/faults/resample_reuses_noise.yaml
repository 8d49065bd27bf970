# Rejection sampling, with enough tokens for the test of the distribution.
faults: [resample_reuses_noise]
numerics: {temperature: 1.0}
engine:
  max_num_seqs: 24
  speculative_config: {method: mtp, num_speculative_tokens: 2, verify_strategy: rejection}
workload:
  num_prompts: 24
  input_len: 24
  output_len: 96
