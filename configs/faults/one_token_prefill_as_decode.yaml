# The budget leaves the last token of a prompt to a step of its own, beside a decoder.
faults: [one_token_prefill_as_decode]
engine:
  max_num_batched_tokens: 32
  max_prefill_batch: 1
workload:
  num_prompts: 3
  input_len: 32
  output_len: 16
