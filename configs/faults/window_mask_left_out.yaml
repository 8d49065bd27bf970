# The prompts are longer than the window of 20 tokens.
faults: [window_mask_left_out]
numerics: {model: embedded-hybrid}
workload: {num_prompts: 8, input_len: [10, 200], output_len: 24}
