# Three image prefills share the first step.
faults: [image_features_overwritten]
model: Qwen2.5-VL-7B-Instruct
engine:
  max_prefill_batch: 3
workload:
  num_prompts: 6
  input_len: 24
  output_len: 24
  images_per_request: 1
  image_tokens: [16, 48]
