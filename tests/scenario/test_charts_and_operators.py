"""Helm values of charts that we do not know, images of the user's own, and the objects of serving operators."""

import pytest
from conftest import write

import sim
from sim.scenario.engine_file import read_engine

FLAGS = "[--model, Qwen/Qwen3-14B, --tensor-parallel-size=4, --max-num-seqs, 48]"
FILES = {
    "arguments in a section": f"""
image: {{repository: vllm/vllm-openai}}
replicaCount: 3
vllm: {{args: {FLAGS}}}
""",
    "keys two levels down": """
image: vllm/vllm-openai:latest
modelName: Qwen/Qwen3-14B
server: {replicas: 3, config: {tensorParallelSize: 4, maxNumSeqs: 48}}
proxy: {image: envoy, replicas: 9, args: [--max-num-seqs=1]}
""",
    "no image": """
model: Qwen/Qwen3-14B
replicaCount: 3
vllm: {tensorParallelSize: 4, extraArgs: {max-num-seqs: 48}}
""",
    "a generic chart": f"""
controllers:
  old: {{enabled: false, containers: {{app: {{image: vllm/vllm-openai, args: [--model, Qwen/Qwen3-8B]}}}}}}
  main: {{replicas: 3, containers: {{app: {{image: vllm/vllm-openai, args: {FLAGS}}}}}}}
""",
    "a service that Compose builds": f"services: {{vllm: {{build: ., scale: 3, command: {FLAGS}}}}}",
    "KubeAI": """
apiVersion: kubeai.org/v1
kind: Model
spec: {url: "hf://Qwen/Qwen3-14B", engine: VLLM, minReplicas: 3, args: [-tp=4, --max-num-seqs=48]}
""",
    "Dynamo": """
kind: DynamoGraphDeployment
spec:
  envs: [{name: MODEL, value: Qwen/Qwen3-14B}]
  services:
    Frontend: {extraPodSpec: {mainContainer: {image: ai-dynamo/tensorrtllm-runtime}}}
    Worker:
      replicas: 3
      extraPodSpec:
        mainContainer:
          command: [sh, -c]
          args: [python3 -m dynamo.trtllm --model-path $MODEL --tensor-parallel-size 4 --max-batch-size 48]
""",
}


def read(text, **keys):
    return read_engine(sim.load(None, {"engine": {"file": str(write("file.yaml", text)), **keys}}).engine)


@pytest.mark.parametrize("name", FILES)
def test_the_engine_is_found(name, caplog):
    file = read(FILES[name])
    assert file.engine.scheduler == ("trtllm" if name == "Dynamo" else "vllm")
    assert (file.engine.tensor_parallel_size, file.engine.max_num_seqs, file.replicas) == (4, 48, 3)
    assert file.model == "Qwen/Qwen3-14B" and "WARNING" not in caplog.text


def test_an_image_of_ones_own_is_read_as_the_engine_that_the_scenario_names():
    text = f"kind: Pod\nspec: {{containers: [{{image: us/llm, args: {FLAGS}}}, {{image: envoy, args: [--port=1]}}]}}"
    with pytest.raises(sim.InputError, match=r"set engine\.scheduler"):
        read(text)
    assert read(text, scheduler="vllm").engine.tensor_parallel_size == 4


def test_values_that_set_a_flag_twice_are_refused():
    with pytest.raises(sim.InputError, match="tensor_parallel_size to both 2 and 8"):
        read("image: vllm/vllm-openai\nprefill: {tensorParallelSize: 2}\ndecode: {args: [--tensor-parallel-size, 8]}")


def test_an_empty_value_leaves_the_engines_default():
    text = "servingEngineSpec: {modelSpec: [{modelURL: m, vllmConfig: {maxNumSeqs: 48, gpuMemoryUtilization: }}]}"
    assert "gpu_memory_utilization" not in read(text).engine.model_fields_set


def test_a_pasted_no_break_space_is_named():
    with pytest.raises(sim.InputError, match="line 1 has a no-break space"):
        read("kind:\u00a0Pod\nspec: {}")
