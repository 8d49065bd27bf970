# For fastdeploy.
{max_model_len: 131072, max_num_seqs: 8, max_num_batched_tokens: 8192, block_size: 64, tensor_parallel_size: 1,
  gpu_memory_utilization: 0.9}
