# What `mixstep` runs with no arguments: MTP, chunked prefills beside decodes, and a shared prefix, all checked.
engine:
  max_num_seqs: 16
  max_num_batched_tokens: 512
  speculative_config: {method: mtp, num_speculative_tokens: 2}
workload:
  num_prompts: 24
  request_rate: 30
  input_len: [96, 480]
  output_len: [48, 128]
  shared_prefix_len: 80
slo: {ttft_ms: 200, tpot_ms: 10}
