# One replica's share of the busiest minute, as text of its mean lengths. That is smoother than real traffic, so compare it with the prediction: mean TTFT 36 ms, mean TPOT 7.6 ms.
vllm bench serve --model Llama-3.1-8B --dataset-name random --random-input-len 256 --random-output-len 64 --num-prompts 16 --request-rate 11.0 --ignore-eos --goodput ttft:300 --save-result --save-detailed
