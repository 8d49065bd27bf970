# For vllm.
{max_model_len: 131072, max_num_seqs: 8, max_num_batched_tokens: 8192, block_size: 16, tensor_parallel_size: 1}
