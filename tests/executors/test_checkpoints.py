"""Real checkpoints through the paged engine, against transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import missing, write

import sim
from sim.checks.checker import Checker

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "one two three, one two three, one two", "def add(a, b):\n    return", "Über"]


@pytest.fixture(scope="module")
def smol():
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(SMOL, name) for name in ("config.json", "model.safetensors", "tokenizer.json")]
    except OSError as error:
        missing(f"{SMOL} could not be fetched: {error}")
    return Path(paths[0]).parent


def check_against(transformers, monkeypatch, name, folder):
    import torch

    finished, finish = [], Checker.on_transcript
    monkeypatch.setattr(
        Checker, "on_transcript", lambda self, transcript: (finished.append(transcript), finish(self, transcript))
    )
    write("p.jsonl", "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    engine = {
        "max_num_batched_tokens": 8,
        "block_size": 4,
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
    }
    workload = {"prompts": "p.jsonl", "output_len": 10}
    result = sim.run({"numerics": {"model": name, "temperature": 0}, "engine": engine, "workload": workload})
    assert result.passed and result.summary["mixed_steps"] and len(finished) == len(PROMPTS)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for transcript in finished:
        prompt = result.simulation.workload.specs[transcript.request].token_ids
        output = result.outputs[transcript.request]["token_ids"]
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *output[:-1]]])).logits[0, len(prompt) - 1 :]
        ours = np.concatenate([s.logits for s in transcript.traces if s.logits is not None])[:10]
        assert np.abs(ours - logits.numpy()).max() < 1e-3
        assert output == logits.argmax(1).tolist()
    return result


def test_a_prompt_is_neither_truncated_nor_padded(smol, tmp_path):
    (tmp_path / "m").mkdir()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "m" / name).symlink_to(Path(smol, name))
    truncation = {"max_length": 2, "direction": "Right", "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 16}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>"}
    tokenizer = json.loads(Path(smol, "tokenizer.json").read_text())
    write("m/tokenizer.json", json.dumps(tokenizer | {"truncation": truncation, "padding": padding}))
    request = {"prompt": PROMPTS[0], "input_len": 1, "output_len": 2}
    result = sim.run({"numerics": {"model": "m", "temperature": 0}, "workload": {"requests": [request]}})
    assert result.passed and result.requests[0]["input_len"] == 5 and "Paris" in result.outputs[0]["text"]


@pytest.mark.peers
def test_smollm2(transformers, smol, monkeypatch):
    result = check_against(transformers, monkeypatch, SMOL, smol)
    assert "Paris" in result.outputs[0]["text"] and result.summary["spec_decode_acceptance_rate"] > 0


LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.peers
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("qwen2", {}),
        ("qwen3", {"head_dim": 24}),
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    ],
)
def test_other_architectures(transformers, smol, monkeypatch, tmp_path, kind, more):
    import torch

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, vocab_size=49152, num_key_value_heads=2, **sizes, **more)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "m")
    shutil.copy(f"{smol}/tokenizer.json", "m")
    check_against(transformers, monkeypatch, "m", tmp_path / "m")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"sliding_window": 64}, "sliding window"),
    ],
)
def test_what_cannot_run_rightly_is_refused(smol, tmp_path, change, named):
    (tmp_path / "m").mkdir()
    with open(f"{smol}/config.json") as stream:
        write("m/config.json", json.dumps(json.load(stream) | change))
    with pytest.raises(sim.InputError, match=named):
        sim.run({"numerics": {"model": "m"}})
