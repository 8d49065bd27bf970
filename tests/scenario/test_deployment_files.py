"""Scripts, manifests, Compose files and Helm values in `engine.file`."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml
from conftest import write
from hypothesis import given, settings
from hypothesis import strategies as st

import sim
from sim.scenario import loading
from sim.scenario.engine_file import read_engine
from sim.scenario.launches.finding import find_launches

MODEL = "Qwen/Qwen3-14B"
ARGS = ["--model", MODEL, "--tensor-parallel-size=4", "--max-num-seqs", 48]
SERVER = {"name": "server", "image": "vllm/vllm-openai:v0.35.0", "args": ARGS}


def read(file):
    return read_engine(sim.load(None, {"engine.file": str(file)}).engine)


def workload(*containers, name="chat", kind="Deployment", replicas=3, **pod):
    spec = {"replicas": replicas, "template": {"spec": {"containers": list(containers), **pod}}}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def manifest(*objects):
    return "# a comment\n---\n" + yaml.safe_dump_all(objects)


FILES = {
    "a deployment, side-cars and a service": manifest(
        {"apiVersion": "v1", "kind": "Service", "spec": {"ports": [{"port": 80}]}},
        workload(
            {"name": "proxy", "image": "vllm/vllm-router:1", "args": ["--port", "80"]},
            SERVER | {"resources": {"limits": {"nvidia.com/gpu": "4"}}},
            initContainers=[SERVER | {"args": ["--model", "other"]}],
        ),
        workload(SERVER | {"args": ["old"]}, name="scaled-down", replicas=0),
    ),
    "a list of two workloads": manifest(
        {"kind": "List", "items": [workload(SERVER, replicas=1), workload(SERVER, kind="StatefulSet", replicas=2)]}
    ),
    "flags and values in one item": manifest(
        workload(SERVER | {"command": "vllm serve", "args": [MODEL, "-tp 4", "--max-num-seqs 48"]})
    ),
    "a script and variables": """
apiVersion: v1
kind: ConfigMap
metadata: {name: tuning}
data: {SEQS: "48", GPUS: "4"}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: chat}
spec:
  replicas: 3
  template:
    spec:
      containers:
        - name: server
          image: registry.example/llm:7
          command: [/bin/bash, -ec]
          args:
            - |
              # don't wait for ever
              pip install vllm --upgrade && echo "vllm serve is next"
              exec vllm serve $(VLLM_MODEL) \\
                --tensor-parallel-size "${TP:-1}" \\
                --api-key "$KEY" --max-num-seqs ${MAX:-$SEQS} 2>&1 | tee log
          envFrom: [{configMapRef: {name: tuning}}]
          env:
            - {name: SIZE, value: 14B}
            - {name: VLLM_MODEL, value: Qwen/Qwen3-$(SIZE)}
            - {name: TP, valueFrom: {configMapKeyRef: {name: tuning, key: GPUS}}}
            - {name: KEY, valueFrom: {secretKeyRef: {name: keys, key: api}}}
""",
    "a config and a script in a ConfigMap": manifest(
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "files"},
            "data": {"a": f"model: {MODEL}\nmax-num-seqs: 48\n", "go.sh": 'vllm serve --config /etc/c.yaml "$@"'},
        },
        workload(
            {
                "command": ["bash", "/bin/start/go.sh", "-tp", "4"],
                "volumeMounts": [
                    {"name": "v", "mountPath": "/etc/c.yaml", "subPath": "a"},
                    {"name": "v", "mountPath": "/bin/start/"},
                ],
            },
            volumes=[{"name": "v", "configMap": {"name": "files"}}],
        ),
    ),
    "a LeaderWorkerSet": """
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: chat}
spec:
  replicas: 3
  leaderWorkerTemplate:
    size: 2
    leaderTemplate:
      spec:
        containers:
          - command: [sh, -c, "bash /multi-node.sh leader --size=$(LWS_GROUP_SIZE);
              python3 -m vllm.entrypoints.openai.api_server --model Qwen/Qwen3-14B
              -tp $((LWS_GROUP_SIZE * 2)) --max-num-seqs 48"]
            resources: {limits: {nvidia.com/gpu: 2}}
    workerTemplate:
      spec:
        containers:
          - {image: vllm/vllm-openai, command: [sh, -c, bash /multi-node.sh worker]}
""",
    "KServe": """
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata: {name: chat}
spec:
  predictor:
    minReplicas: 3
    model:
      modelFormat: {name: huggingface}
      storageUri: hf://Qwen/Qwen3-14B
      args: [--model_name=chat, --tensor_parallel_size=4, --max_num_seqs=48]
""",
    "KServe with a runtime": """
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata: {name: mine}
spec:
  containers:
    - command: [python, -m, vllm.entrypoints.openai.api_server]
      args: [--model=/mnt/models, "--served-model-name={{.Name}}", --max-num-seqs=48]
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
spec:
  predictor: {minReplicas: 3, model: {runtime: mine, storageUri: "hf://Qwen/Qwen3-14B:main", args: [-tp, "4"]}}
""",
    "KServe's service for LLMs": """
apiVersion: serving.kserve.io/v1alpha1
kind: LLMInferenceService
spec:
  model: {uri: "hf://Qwen/Qwen3-14B"}
  replicas: 3
  parallelism: {tensor: 4}
  template: {containers: [{name: main, env: [{name: VLLM_ADDITIONAL_ARGS, value: --max-num-seqs 48}]}]}
""",
    "Compose": """
x-gpu: &gpu
  deploy:
    replicas: 3
    resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0", "1", "2", "3"]}]}}
services:
  ui: {image: open-webui, command: --port 80}
  llm:
    <<: *gpu
    image: vllm/vllm-openai:${TAG:-latest}
    command: >
      --model ${MODEL:-Qwen/Qwen3-14B}
      --tensor-parallel-size 4
        --max-num-seqs 48 --default-chat-template-kwargs '{"a": "b c"}'
""",
    "Compose with a shell": """
services:
  a: &llm
    build: .
    entrypoint: [/bin/sh, -c]
    command: ["vllm serve /model -tp $$TP --max-num-seqs $${SEQS}"]
    environment: [TP=4, "SEQS=${SEQS:-48}", HF_TOKEN]
    volumes: ["/data/Qwen/Qwen3-14B:/model:ro"]
  b: *llm
  c: {extends: {service: a}, ports: ["81:80"]}
""",
    "vLLM's chart": """
image:
  repository: vllm/vllm-openai
  command: [vllm, serve, /data/, -tp, "4", --max-num-seqs, "48"]
replicaCount: 3
resources: {limits: {nvidia.com/gpu: 4}}
extraInit: {s3modelpath: models/Qwen/Qwen3-14B}
""",
    "production-stack": """
servingEngineSpec:
  modelSpec:
    - name: chat
      repository: vllm/vllm-openai
      modelURL: Qwen/Qwen3-14B
      replicaCount: 3
      requestGPU: 4
      vllmConfig: {tensorParallelSize: 4, enableChunkedPrefill: true, extraArgs: [--max-num-seqs, "48"]}
routerSpec: {repository: lmcache/lmstack-router}
""",
    "llm-d": """
modelArtifacts: {name: Qwen/Qwen3-14B, uri: "hf://{{ .Values.modelArtifacts.name }}"}
decode:
  replicas: 3
  parallelism: {tensor: 4}
  containers: [{name: vllm, image: ghcr.io/llm-d/llm-d-cuda:1, modelCommand: vllmServe, args: [--max-num-seqs, "48"]}]
prefill: {create: false, replicas: 1}
""",
    "another chart": """
replicaCount: 3
image: {repository: vllm/vllm-openai, tag: latest}
model: {name: Qwen/Qwen3-14B}
vllm: {tensorParallelSize: 4, extraArgs: --max-num-seqs 48}
service: {port: 80}
""",
    "a script with three servers": """#!/usr/bin/env bash
set -euo pipefail
MODEL=${1:-Qwen/Qwen3-14B}
: "${TP:=4}"
ARGS=(
  --tensor-parallel-size "$TP"  # all of one node's
)
ARGS+=(--max-num-seqs 48)
while [[ $# -gt 0 ]]; do case $1 in --tp) TP=$2; shift 2;; *) shift;; esac; done
CUDA_VISIBLE_DEVICES=0,1,2,3 nohup vllm serve "$MODEL" "${ARGS[@]}" --port 81 > a.log 2>&1 &
docker run -d --rm --gpus '"device=4,5,6,7"' -e HF_TOKEN --shm-size 8g vllm/vllm-openai "$MODEL" "${ARGS[@]}"
cat > c.yaml <<EOF
max-num-seqs: 48
tensor-parallel-size: $TP
EOF
eval "vllm serve $MODEL --config c.yaml"
""",
}


@pytest.mark.parametrize("name", FILES)
def test_the_engine_is_found(name, caplog, monkeypatch):
    for variable in ("MODEL", "TP", "SEQS", "MAX"):
        monkeypatch.setenv(variable, "2")
    file = read(write("file.yaml", FILES[name]))
    engine = file.engine
    assert (engine.scheduler, engine.tensor_parallel_size, engine.max_num_seqs, file.replicas) == ("vllm", 4, 48, 3)
    assert file.model.endswith(MODEL) and "WARNING" not in caplog.text


def test_a_manifest_runs(cli):
    write("m.yaml", manifest(workload(SERVER, replicas=1)))
    done = cli("--set", "engine.file=m.yaml", "--set", "mode=timing", "--json", "--no-dashboard")
    assert (done.json["scheduler"], done.json["served_model"], done.json["cards"]) == ("vllm", "Qwen3-14B", 4)


@pytest.mark.parametrize(
    "script",
    [
        """A='x y'; vllm serve $A "$A" '$A' a${A}b "" \\$A "\\$A \\"q\\"" $((2 * (3 + 4)))""",
        """E=; vllm serve ${E:-1} ${E-2} ${U-3} ${E:+4} "${U:-"a b"}" ${U:-${V:-5}} $E "$E" a#b # c""",
        """L=(a "b c"); L+=(d); S=1; S+=2; vllm serve "${L[@]}" ${L[@]} "$S" "$@" >&2""",
        """f=1; if true; then f=2; vllm serve $f; fi""",
        """export J='{"k": 1}'; bash -c 'vllm serve "$J" "$2" "$@"' zero one two""",
    ],
)
def test_words_are_those_that_bash_gives(script):
    write("vllm", "#!/bin/sh\nshift; printf '%s\\n' \"$@\"").chmod(0o755)
    environment = {"PATH": f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True, check=True)
    (launch,) = find_launches(script, None)
    assert launch.words == (done.stdout + done.stderr).splitlines()


def test_a_compose_file_takes_its_variables_from_the_env_file_beside_it():
    Path("site").mkdir()
    write("site/.env", "# sizes\nTP='8'\n")
    write("site/c.yaml", "max-running-requests: 5")
    command = "python -m sglang.launch_server --tp ${TP:-1} --config /c.yaml"
    write("site/compose.yaml", {"services": {"llm": {"command": command, "volumes": ["./c.yaml:/c.yaml"]}}})
    scenario = sim.load(None, {"engine.file": "site/compose.yaml"})
    engine = read_engine(scenario.engine).engine
    assert (engine.scheduler, engine.tensor_parallel_size, engine.max_num_seqs) == ("sglang", 8, 5)
    assert [path.name for path in loading.files_named(scenario)] == [".env", "c.yaml", "compose.yaml"]


def test_the_nodes_of_one_engine_are_one_replica(caplog):
    line = "python -m sglang.launch_server --tp 16 --nnodes 2 --node-rank"
    container = {"command": f"{line} $(INDEX)", "resources": {"limits": {"nvidia.com/gpu": 8}}}
    file = read(write("m.yaml", manifest(workload(container, kind="StatefulSet", replicas=4))))
    assert (file.replicas, file.gpus_per_node) == (2, 8) and "is given" not in caplog.text
    assert read(write("s.sh", f"{line} 0 &\nssh other '{line} 1'")).replicas is None


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (manifest(workload(SERVER | {"resources": {"limits": {"nvidia.com/gpu": 8}}})), "8 GPUs, and its flags use 4"),
        (manifest(workload(SERVER | {"envFrom": [{"configMapRef": {"name": "c"}}]})), "ConfigMap c is not in the file"),
        ("for port in 81 82; do vllm serve m --port $port & done", "counted once"),
    ],
)
def test_what_a_file_leaves_in_doubt_is_said(text, said, caplog):
    read(write("file", text))
    assert [record.levelname for record in caplog.records if said in record.message] == ["WARNING"]


def test_flags_that_a_branch_may_add_are_reported(caplog):
    file = read(write("s.sh", 'A="-tp 2"\n[ -n "$FAST" ] && A="$A -q fp8"\nvllm serve m $A'))
    assert (file.engine.tensor_parallel_size, file.engine.quantization, file.not_modelled) == (2, None, ["$A"])
    assert "$A may hold more flags" in caplog.text


def test_a_prefill_and_decode_pair_runs_as_its_message_says(cli):
    prefill = workload(SERVER | {"args": [MODEL, "-tp", 2]}, name="p-prefill", replicas=2)
    write("m.yaml", manifest(prefill, workload(SERVER, name="d", replicas=1)))
    timing = ("--set", "mode=timing", "--set", "workload.num_prompts=2", "--json", "--no-dashboard")
    refused = cli("--set", "engine.file=m.yaml", *timing)
    keys = ["engine.file: m.yaml#d", "cluster.prefill.file: m.yaml#p-prefill", "cluster.prefill_replicas: 2"]
    assert refused.status == 2 and all(key in refused.err for key in keys)
    assert cli(*(f"--set={key.replace(': ', '=')}" for key in keys), *timing).json["cards"] == 4 + 2 * 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (manifest(workload({"image": "nginx", "args": ["--port", 80]})), "no container in it starts"),
        (manifest(workload(SERVER | {"command": ["sleep", "infinity"], "args": []})), "no container in it starts"),
        ("services: {db: {image: postgres}}", "no container in it starts"),
        ("replicaCount: 2\nimage: {repository: nginx}", "no container in it starts"),
        ("kind: Pod\nspec:\n  {{- toYaml .Values.pod | nindent 2 }}", "not rendered"),
        (manifest(workload(SERVER | {"image": "{{ .Values.image }}"})), "not rendered"),
        (manifest(workload(SERVER | {"args": ["-tp", "$(TP)"]})), r"depends on \$\(TP\)"),
        (manifest(workload(SERVER | {"args": ["--config", "/etc/gone.yaml"]})), "no such file.*ConfigMap"),
        (manifest(workload(SERVER, replicas=5000)), "replicas: should be less"),
        ("kind: Pod\nspec: {}\n---\nkind: Pod\nspec: [", "line 5"),
        ("TP=1\nif [ -d /big ]; then TP=8; fi\nvllm serve m -tp $TP", r"depends on \$TP"),
        ("for n in 1 2; do vllm serve m -tp $n; done", r"depends on \$n"),
        ("A=aa\n" + "A=$A$A\n" * 40 + "vllm serve m", "grows past"),
        ("#!/bin/sh\nsh file.sh", "nested"),
        (
            manifest(workload(SERVER), workload(SERVER | {"args": ["org/small"]}, name="b")),
            r"2 different engines: chat \(vLLM, Qwen/Qwen3-14B\); b \(vLLM, org/small\).*file.sh#chat",
        ),
    ],
)
def test_what_does_not_settle_one_deployment_is_refused(text, words):
    with pytest.raises(sim.InputError, match=words):
        read(write("file.sh", text))


def slots(value):
    """Each place in a document that holds a value."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from slots(inner)


@settings(max_examples=200)
@given(st.data())
def test_a_file_of_any_shape_gives_settings_or_a_message(data):
    text = FILES[data.draw(st.sampled_from(list(FILES)))]
    odd = [None, -1, True, "", "'", "$(", "${A:-", "\0", "--", "-tp", [], [None], [[1]], {}, {1: {2: 3}}]
    if text.startswith("#!"):
        cut = data.draw(st.integers(2, len(text)))
        text = text[:cut] + str(data.draw(st.sampled_from(odd))) + text[cut + data.draw(st.integers(0, 9)) :]
    else:
        documents = list(yaml.safe_load_all(text))
        holder, key = data.draw(st.sampled_from(list(slots(documents))))
        holder[key] = data.draw(st.sampled_from(odd))
        text = yaml.safe_dump_all(documents, sort_keys=False)
    try:
        assert read(write("file", text)).engine.file is None
    except sim.InputError as error:
        assert "file" in str(error)
