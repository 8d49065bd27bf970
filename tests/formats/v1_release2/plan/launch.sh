# On the replica:
MAX_PREFILL_NUM=3 python -m fastdeploy.entrypoints.openai.api_server --model meta-llama/Llama-3.1-8B --max-model-len 131072 --max-num-seqs 8 --max-num-batched-tokens 8192 --block-size 64 --tensor-parallel-size 1 --gpu-memory-utilization 0.9
