# Start each replica with:
vllm serve Llama-3.1-8B --max-model-len 131072 --max-num-seqs 8 --max-num-batched-tokens 8192 --block-size 16 --tensor-parallel-size 1
