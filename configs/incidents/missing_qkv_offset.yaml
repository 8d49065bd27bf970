# FastDeploy pull request 5384, before its fix. Arrivals keep coming, so requests decode beside prefills.
model: ERNIE-4.5-21B-A3B
hardware: p800
faults: [missing_qkv_offset]
engine:
  max_num_seqs: 64
  max_num_batched_tokens: 2048
  speculative_config: {method: mtp, num_speculative_tokens: 1}
workload:
  num_prompts: 64
  request_rate: 40
  input_len: [64, 160]
  output_len: 72
