"""The containers of Kubernetes objects: any that holds a pod, LeaderWorkerSet, KServe, Dynamo and KubeAI."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sim.io.documents import Document, dig
from sim.scenario.launches import shell, values
from sim.scenario.launches.cards import selected_cards
from sim.scenario.launches.records import Launch, Place
from sim.scenario.launches.scripts import in_container
from sim.scenario.launches.values import mapping, mappings, text, whole_number

_GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "kunlunxin.com/xpu", "baidu.com/xpu")
_RUNTIMES = ("ServingRuntime", "ClusterServingRuntime")
_KSERVE_MODELS = "/mnt/models"
_KSERVE_SIZES = {
    "tensor": "--tensor-parallel-size",
    "pipeline": "--pipeline-parallel-size",
    "data": "--data-parallel-size",
    "dataLocal": "--data-parallel-size-local",
    "tensorParallelSize": "--tensor-parallel-size",
    "pipelineParallelSize": "--pipeline-parallel-size",
}


def is_object(document: Document) -> bool:
    return "kind" in document and bool(document.keys() & {"apiVersion", "spec", "items"})


def _objects(documents: list[Document]) -> Iterator[Document]:
    for document in documents:
        if text(document.get("kind")).endswith("List"):
            yield from _objects(mappings(document.get("items")))
        else:
            yield document


def model_in(uri: str) -> str:
    """A model's name or folder, from hf://NAME, pvc://CLAIM/FOLDER and the like."""
    scheme, _, path = uri.rpartition("://")
    return path.partition(":")[0] if scheme == "hf" else path.rstrip("/")


def _gpu_limit(resources: Any) -> int | None:
    given = mapping(dig(resources, "requests")) | mapping(dig(resources, "limits"))
    return next((whole_number(given[name]) for name in _GPU_RESOURCES if name in given), None)


class Manifest:
    def __init__(self, documents: list[Document], place: Place) -> None:
        self._objects = list(_objects(documents))
        self._place = place

    def launches(self) -> list[Launch]:
        has_services = any(item.get("kind") == "InferenceService" for item in self._objects)
        found: list[Launch] = []
        for item in self._objects:
            kind = item.get("kind")
            spec = mapping(item.get("spec"))
            name = text(dig(item, "metadata", "name") or kind)
            if kind == "LeaderWorkerSet":
                found += self._in_groups(spec, name)
            elif kind == "InferenceService":
                found += self._in_predictor(mapping(spec.get("predictor")), name)
            elif kind == "LLMInferenceService":
                found += self._in_llm_service(spec, spec, name)
                if spec.get("prefill"):
                    found += self._in_llm_service(mapping(spec["prefill"]), spec, f"{name}-prefill")
            elif kind == "DynamoGraphDeployment":
                found += self._in_graph(spec)
            elif kind == "Model" and spec.get("engine") == "VLLM":
                found += self._in_kubeai_model(spec, name)
            elif kind not in _RUNTIMES or not has_services:
                found += self._in_pods(spec, name, copies=None)
        return found

    def _named(self, kinds: tuple[str, ...], name: Any) -> Document:
        matches = (
            item for item in self._objects if item.get("kind") in kinds and dig(item, "metadata", "name") == name
        )
        return next(matches, {})

    def _config_map(self, name: Any) -> dict[str, str]:
        return {key: text(value) for key, value in mapping(self._named(("ConfigMap",), name).get("data")).items()}

    def _in_pods(self, value: Any, name: str, copies: int | None) -> list[Launch]:
        """Every pod under `value`, with the replica count that is nearest above it."""
        if isinstance(value, list):
            return [launch for item in value for launch in self._in_pods(item, name, copies)]
        spec = mapping(value)
        if "replicas" in spec:
            copies = whole_number(spec["replicas"])
        if containers := mappings(spec.get("containers")):
            return self._in_pod(containers, spec, name, copies)
        return self._in_pods(list(spec.values()), name, copies)

    def _in_pod(self, containers: list[Document], pod: Document, name: str, copies: int | None) -> list[Launch]:
        by_container = [(container, self.in_container(container, pod)) for container in containers]
        with_engines = [(container, launches) for container, launches in by_container if launches]
        return [
            replace(launch, name=name if len(with_engines) == 1 else f"{name}/{container.get('name')}", copies=copies)
            for container, launches in with_engines
            for launch in launches
        ]

    def _in_groups(self, spec: Document, name: str) -> list[Launch]:
        """A group is one replica. Its workers repeat the leader's flags, or only join it."""
        template = mapping(spec.get("leaderWorkerTemplate"))
        size = whole_number(template.get("size")) or 1
        group = self._place.copy()
        group.variables |= {"LWS_GROUP_SIZE": str(size), "LWS_WORKER_INDEX": "0"}
        pods = Manifest(self._objects, group)
        copies = whole_number(spec.get("replicas"))
        leader = pods._in_pods(template.get("leaderTemplate"), name, copies)
        found = leader or pods._in_pods(template.get("workerTemplate"), name, copies)
        return [replace(launch, group_size=size) for launch in found]

    def _in_graph(self, spec: Document) -> list[Launch]:
        """Each of Dynamo's services is a workload, with the graph's variables and its own."""
        found: list[Launch] = []
        for name, service in mapping(spec.get("services")).items():
            pod = mapping(dig(service, "extraPodSpec"))
            container = mapping(pod.get("mainContainer"))
            env = mappings(spec.get("envs")) + mappings(dig(service, "envs"))
            container["env"] = env + mappings(container.get("env"))
            nodes = whole_number(dig(service, "multinode", "nodeCount")) or 1
            launches = self._in_pod([container], pod, name, whole_number(dig(service, "replicas")))
            found += [replace(launch, group_size=nodes) for launch in launches]
        return found

    def _in_kubeai_model(self, spec: Document, name: str) -> list[Launch]:
        command = ["vllm", "serve", model_in(text(spec.get("url")))]
        container = {"command": command, "args": spec.get("args"), "env": spec.get("env")}
        copies = whole_number(spec.get("replicas")) or whole_number(spec.get("minReplicas")) or None
        return self._in_pod([container], {}, name, copies)

    def _in_predictor(self, predictor: Document, name: str) -> list[Launch]:
        copies = whole_number(predictor.get("minReplicas")) or None
        model = mapping(predictor.get("model"))
        if not model:
            return self._in_pod(mappings(predictor.get("containers")), predictor, name, copies)
        runtime = mapping(self._named(_RUNTIMES, model.get("runtime")).get("spec"))
        base = next(iter(mappings(runtime.get("containers"))), {})
        served_by = f"{model.get('runtime')} {dig(model, 'modelFormat', 'name')}".lower()
        if not base and ("vllm" in served_by or "huggingface" in served_by):
            base = {"image": "vllm-openai", "args": ["--model", _KSERVE_MODELS] if model.get("storageUri") else []}
        args = [
            *self._words(base, "args"),
            *self._words(model, "args"),
            *_parallelism_flags(predictor.get("workerSpec")),
        ]
        container = base | model | {"args": args, "env": mappings(base.get("env")) + mappings(model.get("env"))}
        found = self.in_container(container, predictor, storage=text(model.get("storageUri")))
        if predictor.get("workerSpec"):  # the limit is then only the first node's
            found = [replace(launch, gpus=None) for launch in found]
        return [replace(launch, name=name, copies=copies) for launch in found]

    def _in_llm_service(self, workload: Document, spec: Document, name: str) -> list[Launch]:
        pod = mapping(workload.get("template"))
        containers = mappings(pod.get("containers")) or [{}]
        container = next((item for item in containers if item.get("name") == "main"), containers[0])
        if not container.get("command"):
            extra = self._variables(container).get("VLLM_ADDITIONAL_ARGS", "")
            args = [*_parallelism_flags(workload.get("parallelism")), *shell.split(extra, self._place.source)]
            env = [item for item in mappings(container.get("env")) if item.get("name") != "VLLM_ADDITIONAL_ARGS"]
            container = container | {"command": ["vllm", "serve", _KSERVE_MODELS, *args], "env": env}
        found = self.in_container(container, pod, storage=text(dig(spec, "model", "uri")))
        return [replace(launch, name=name, copies=whole_number(workload.get("replicas"))) for launch in found]

    def _words(self, container: Document, key: str) -> list[str]:
        given = container.get(key)
        is_script = key == "args" and bool(re.search(r"-\w*c\W*$", text(container.get("command"))))
        return [given] if isinstance(given, str) and is_script else values.words(given, self._place.source)

    def in_container(self, container: Document, pod: Document, storage: str = "") -> list[Launch]:
        """`storage` is the model that KServe mounts."""
        variables = self._variables(container)
        storage = storage or variables.get("STORAGE_URI", "")
        place = self._place.container(variables, {_KSERVE_MODELS: model_in(storage)} if storage else {})
        place.texts |= self._mounted(container, pod)
        command = [_filled_in(word, variables) for word in self._words(container, "command")]
        args = [_filled_in(word, variables) for word in self._words(container, "args")]
        found = in_container(text(container.get("image")), command, args, place)
        gpus = _gpu_limit(container.get("resources"))
        cards = selected_cards(pod)
        absent = self._missing_config_maps(container)
        return [replace(launch, gpus=gpus, cards=cards, doubts=(*launch.doubts, *absent)) for launch in found]

    def _missing_config_maps(self, container: Document) -> list[str]:
        names = [dig(source, "configMapRef", "name") for source in mappings(container.get("envFrom"))]
        return [
            f"the ConfigMap {name} is not in the file, so its variables are taken as unset."
            for name in names
            if name and not self._named(("ConfigMap",), name)
        ]

    def _variables(self, container: Document) -> dict[str, str]:
        variables = dict(self._place.variables)
        for source in mappings(container.get("envFrom")):
            data = self._config_map(dig(source, "configMapRef", "name"))
            variables |= {text(source.get("prefix")) + key: value for key, value in data.items()}
        env = container.get("env")
        for item in mappings(env) or [{"name": name, "value": value} for name, value in mapping(env).items()]:
            name = text(item.get("name"))
            if "valueFrom" in item:
                reference = mapping(dig(item, "valueFrom", "configMapKeyRef"))
                variables[name] = self._config_map(reference.get("name")).get(text(reference.get("key")), f"${name}")
            else:
                variables[name] = _filled_in(text(item.get("value")), variables)
        return variables

    def _mounted(self, container: Document, pod: Document) -> dict[str, str]:
        """The files that ConfigMaps of this manifest give the container, by path."""
        volumes = {text(volume.get("name")): volume for volume in mappings(pod.get("volumes"))}
        texts = {}
        for mount in mappings(container.get("volumeMounts")):
            volume = mapping(dig(volumes, text(mount.get("name")), "configMap"))
            data = self._config_map(volume.get("name"))
            if items := mappings(volume.get("items")):
                data = {text(item.get("path")): data[key] for item in items if (key := text(item.get("key"))) in data}
            path, part = text(mount.get("mountPath")), text(mount.get("subPath"))
            for file, content in data.items():
                if part in ("", file):
                    texts[posixpath.normpath(path if part else f"{path}/{file}")] = content
        return texts


def _filled_in(word: str, variables: dict[str, str]) -> str:
    """Kubernetes replaces $(NAME), and leaves it if the container has no such variable."""
    return re.sub(r"\$\(([\w.-]+)\)", lambda match: variables.get(match[1], match[0]), word)[: 2**20]


def _parallelism_flags(parallelism: Any) -> list[str]:
    given = mapping(parallelism)
    flags = [f"{flag}={text(given[key])}" for key, flag in _KSERVE_SIZES.items() if key in given]
    return [*flags, "--enable-expert-parallel"] if given.get("expert") else flags
