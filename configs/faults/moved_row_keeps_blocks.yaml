# Short requests move into the rows of long ones, whose blocks then go to others.
faults: [moved_row_keeps_blocks]
engine: {scheduler: vllm, block_size: 8, max_num_seqs: 6, cudagraph_capture_sizes: [8, 32]}
workload: {num_prompts: 24, request_rate: 40, input_len: [8, 120], output_len: [4, 40]}
