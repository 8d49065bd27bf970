"""One of our runs as input for NVIDIA's AISimulate: the same requests, model, GPU and limits."""

import json
import sys
from itertools import count, islice
from pathlib import Path

import sim

_SYSTEMS = {"a100": "a100_sxm", "h100": "h100_sxm"}
_HASH_TOKENS = 512


def write_config(scenario: str, folder: Path) -> None:
    """For one engine of Llama-3.1-8B under vLLM's rules, whose requests share nothing."""
    result = sim.run(scenario)
    new_ids = count()
    with (folder / "peer.jsonl").open("w") as trace:
        for row in result.requests:
            request = {
                "timestamp": 1e3 * row["arrival_s"],
                "input_length": row["input_len"],
                "output_length": row["output_len"],
                "hash_ids": list(islice(new_ids, -(-row["input_len"] // _HASH_TOKENS))),
            }
            print(json.dumps(request), file=trace)
    ours = result.scenario.engine
    limits = {"max_batched_tokens": ours.max_num_batched_tokens, "max_sequences": ours.max_num_seqs}
    config = {
        "traffic": {"source": {"type": "trace", "paths": ["peer.jsonl"]}, "load": {"type": "trace_timestamps"}},
        "engine": {
            "mode": "aggregated",
            "model": "meta-llama/Meta-Llama-3.1-8B",
            "hardware": _SYSTEMS[result.scenario.hardware],
            "backend": "vllm",
            "workers": {"aggregated": {"scheduler": limits}},
        },
    }
    (folder / "peer.yaml").write_text(json.dumps(config))


if __name__ == "__main__":  # in a process of its own, since a child's peak memory counts its parent's
    write_config(sys.argv[1], Path())
