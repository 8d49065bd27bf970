"""Shell scripts, `docker run` and Compose files give an engine the flags that the real programs would."""

import pytest
import yaml
from conftest import write

import sim
from sim.scenario.engine_file import read_engine


def read(file):
    return read_engine(sim.load(None, {"engine.file": str(file)}).engine)


@pytest.mark.parametrize("options", ["-v/data/Qwen3-8B:/m -p8000:8000", "-p8000:8000 -it -v=/data/Qwen3-8B:/m"])
def test_a_short_docker_option_may_be_joined_to_its_value(options):
    found = read(f"docker run -eSEQS=7 {options} vllm/vllm-openai --model /m --max-num-seqs '$SEQS'")
    assert found.model == "/data/Qwen3-8B"
    assert found.engine.max_num_seqs == 7


def test_a_compose_service_adds_to_the_variables_and_volumes_that_it_extends(tmp_path):
    base = {"environment": {"SEQS": 7, "TP": 1}, "volumes": ["/data/Qwen3-8B:/m"], "deploy": {"replicas": 3}}
    app = {
        "extends": "base",
        "entrypoint": ["sh", "-c", "vllm serve /m --max-num-seqs $${SEQS:-99} -tp $$TP"],
        "environment": ["TP=2"],
        "volumes": ["/logs:/logs"],
        "deploy": {"restart_policy": {"condition": "any"}},
    }
    found = read(write(tmp_path / "compose.yaml", yaml.safe_dump({"services": {"base": base, "app": app}})))
    assert (found.model, found.replicas) == ("/data/Qwen3-8B", 3)
    assert (found.engine.max_num_seqs, found.engine.tensor_parallel_size) == (7, 2)


def test_tee_can_append_to_a_config(tmp_path):
    script = """#!/bin/sh
echo "max-num-seqs: 7" > c.yaml
tee -a c.yaml <<END
block-size: 32
END
vllm serve m --config c.yaml
"""
    engine = read(write(tmp_path / "start.sh", script)).engine
    assert (engine.max_num_seqs, engine.block_size) == (7, 32)


def test_unset_empties_an_array(tmp_path):
    script = '#!/bin/bash\nARGS=(--max-num-seqs 7)\nunset ARGS\nvllm serve m "${ARGS[@]}"\n'
    found = read(write(tmp_path / "start.sh", script))
    assert found.engine.max_num_seqs is None
    assert not found.not_modelled
