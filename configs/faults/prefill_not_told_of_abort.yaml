# The second request gets the aborted one's blocks, and is decoding when that one's KV lands in them.
faults: [prefill_not_told_of_abort]
engine: {block_size: 16, max_num_batched_tokens: 64}
cluster: {prefill_replicas: 2}
frontend: {latency_ms: 0}
workload:
  requests:
    - {input_len: 400, output_len: 8, abort_after_s: 0.002}
    - {input_len: 40, output_len: 60, arrival_s: 0.003}
