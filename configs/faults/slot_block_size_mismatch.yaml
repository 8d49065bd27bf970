# Any request that decodes past its first block.
faults: [slot_block_size_mismatch]
engine:
  block_size: 16
workload:
  num_prompts: 2
  input_len: 24
  output_len: 24
