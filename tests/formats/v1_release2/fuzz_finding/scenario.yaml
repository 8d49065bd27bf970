# Found by mixstep fuzz, in run 1 of seed 0.
engine: {block_size: 4, num_gpu_blocks_override: 18}
workload:
  requests:
  - {input_len: 1, output_len: 1}
  - {input_len: 1, output_len: 2}
faults: [slot_block_size_mismatch]
