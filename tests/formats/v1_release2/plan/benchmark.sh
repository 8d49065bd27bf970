# One replica's share of the busiest minute, as text of its mean lengths. That is smoother than real traffic, so compare it with the prediction: mean TTFT 63 ms, mean TPOT 8.0 ms.
vllm bench serve --model meta-llama/Llama-3.1-8B --dataset-name random --random-input-len 24 --random-output-len 6 --num-prompts 16 --request-rate 8.72 --ignore-eos --goodput ttft:1000 --save-result --save-detailed
