# Keys and values have different scales.
faults: [kv_scales_inconsistent]
numerics: {kv_cache_dtype: fp8}
workload: {num_prompts: 4, input_len: 60, output_len: 24}
