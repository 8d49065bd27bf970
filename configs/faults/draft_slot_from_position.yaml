# After an image, positions lag cache indices.
faults: [draft_slot_from_position]
model: Qwen2.5-VL-7B-Instruct
engine:
  speculative_config: {method: mtp, num_speculative_tokens: 3}
workload:
  num_prompts: 2
  input_len: 24
  output_len: 32
  images_per_request: 1
