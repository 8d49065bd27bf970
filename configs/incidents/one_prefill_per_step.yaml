# FastDeploy pull request 6072, before its fix: a burst of short image requests, prefilled one a step.
# The limits hide the fault. Raise both, and the run diverges until `faults` is empty.
model: ERNIE-4.5-VL-28B-A3B
hardware: p800
faults: [image_features_overwritten]
engine:
  max_num_seqs: 32
  max_num_batched_tokens: 4096
  max_prefill_batch: 1
  max_prefills_per_step: 1
workload:
  num_prompts: 32
  input_len: [16, 48]
  output_len: 32
  images_per_request: 1
  image_tokens: [36, 100]
