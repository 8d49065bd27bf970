"""The commands that start a replica on its nodes, and the router in front of several."""

import json
import math
from typing import NamedTuple, TypedDict

from sim.core.settings import Role
from sim.cost.deployment import Deployment
from sim.io.documents import Document
from sim.scenario.schema import Cluster, Engine
from sim.scenario.to_engine import launch_line, quoted_path

ROUTER_PORT = 8000
_OWN_PORTS = {"vllm": 8000, "sglang": 30_000, "trtllm": 8000, "fastdeploy": 8000}
_PORTS_BEHIND_ROUTER = {"prefill": 8100, "decode": 8200, "both": 8200}
_LARGEST_HOST = 16  # a node with more GPUs is an NVLink rack, whose hosts are its trays
_GPUS_PER_TRAY = 4
_POLICIES = {"round_robin": "round_robin", "least_loaded": "power_of_two", "prefix_aware": "cache_aware"}
_POLICIES |= {"session_aware": "cache_aware"}  # it keeps a session on the replica that has its earlier turns
_ROLE_WORDS = {"both": "replica", "prefill": "prefill replica", "decode": "decode replica"}


class Command(TypedDict):
    role: str  # a replica's, or "router"
    where: str  # in words
    line: str


class Replicas(NamedTuple):
    """The replicas of one role."""

    role: Role
    number: int
    model: str
    engine: Engine  # in the engine's own names
    deployment: Deployment
    draft_model: str | None
    scheduler_cls: str | None  # a subclass of vLLM's scheduler, as vLLM imports it

    @property
    def gpus(self) -> int:
        return self.deployment.cards_per_engine * self.deployment.dp

    @property
    def hosts(self) -> int:
        """That one replica spans. Each has an equal share of its GPUs."""
        node = self.deployment.hardware.cards_per_node
        fewest = math.ceil(self.gpus / (_GPUS_PER_TRAY if node > _LARGEST_HOST else node))
        return next(hosts for hosts in range(fewest, self.gpus + 1) if self.gpus % hosts == 0)

    @property
    def has_router(self) -> bool:
        """FastDeploy's data-parallel engines each have a server of their own."""
        return self.role != "both" or (self.engine.scheduler == "fastdeploy" and self.deployment.dp > 1)

    @property
    def entry_port(self) -> int:
        """Where clients send."""
        return ROUTER_PORT if self.has_router else _OWN_PORTS[self.engine.scheduler]


def more_settings(replicas: Replicas) -> Document:
    """What the engine must be told beyond a scenario's keys, in its own names."""
    scheduler = replicas.engine.scheduler
    more: Document = {}
    if replicas.draft_model and scheduler == "sglang":
        more["speculative_draft_model_path"] = replicas.draft_model
    elif replicas.draft_model:
        more["speculative_config"] = {"speculative_model" if scheduler == "trtllm" else "model": replicas.draft_model}
    if replicas.scheduler_cls:
        more["scheduler_cls"] = replicas.scheduler_cls
    if scheduler == "fastdeploy" and replicas.deployment.tp > replicas.gpus // replicas.hosts:
        more |= {"graph_optimization_config": {"use_cudagraph": False}, "disable_custom_all_reduce": True}
    if replicas.role == "both":
        return more
    kv_role = "kv_producer" if replicas.role == "prefill" else "kv_consumer"
    by_engine: dict[str, Document] = {
        "vllm": {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": kv_role}},
        "sglang": {"disaggregation_mode": replicas.role},
        "trtllm": {"cache_transceiver_config": {"backend": "NIXL"}},
        "fastdeploy": {"splitwise_role": replicas.role, "cache_transfer_protocol": "rdma,ipc"},
    }
    return more | by_engine[scheduler]


def replica_commands(replicas: Replicas) -> list[Command]:
    """The first is for a replica's first host."""
    line = launch_line(replicas.engine, replicas.model, more_settings(replicas))
    writers = {"vllm": _vllm, "sglang": _sglang, "trtllm": _trtllm, "fastdeploy": _fastdeploy}
    lines = writers[replicas.engine.scheduler](replicas, line)
    kind = _ROLE_WORDS[replicas.role]
    which = f"the {kind}" if replicas.number == 1 else f"each of {replicas.number} {kind}s"
    places = [f"host {rank} of {which}" for rank in range(replicas.hosts)] if len(lines) > 1 else [which]
    return [Command(role=replicas.role, where=place, line=text) for place, text in zip(places, lines, strict=True)]


def _listening(replicas: Replicas) -> str:
    return f" --host 0.0.0.0 --port {_PORTS_BEHIND_ROUTER[replicas.role]}" if replicas.has_router else ""


def _vllm(replicas: Replicas, line: str) -> list[str]:
    if replicas.role != "both":
        line = f'VLLM_NIXL_SIDE_CHANNEL_HOST="$HOST_IP" {line}'
    if replicas.hosts == 1:
        return [line + _listening(replicas)]
    line += f' --nnodes {replicas.hosts} --master-addr "$HEAD_IP" --node-rank'
    return [f"{line} 0{_listening(replicas)}", *(f"{line} {rank} --headless" for rank in range(1, replicas.hosts))]


def _sglang(replicas: Replicas, line: str) -> list[str]:
    line += _listening(replicas)
    if replicas.hosts == 1:
        return [line]
    line += f' --nnodes {replicas.hosts} --dist-init-addr "$HEAD_IP":5000 --node-rank'
    return [f"{line} {rank}" for rank in range(replicas.hosts)]


def _trtllm(replicas: Replicas, line: str) -> list[str]:
    """MPI starts a process for each GPU, on every host at once."""
    line += _listening(replicas)
    if replicas.hosts == 1:
        return [line]
    return [f'mpirun -n {replicas.gpus} --hostfile "$HOSTFILE" trtllm-llmapi-launch {line}']


def _fastdeploy(replicas: Replicas, line: str) -> list[str]:
    """Every host gets the same line, and finds its rank in `--ips`."""
    if replicas.hosts > 1:
        line += ' --ips "$REPLICA_IPS"'
    if replicas.has_router:
        line += f' --router "$ROUTER_IP":{ROUTER_PORT}'
    first_port = _PORTS_BEHIND_ROUTER[replicas.role]
    if replicas.deployment.dp > 1:
        servers = max(1, replicas.deployment.dp // replicas.hosts)
        ports = ",".join(str(first_port + server) for server in range(servers))
        devices = ",".join(map(str, range(replicas.gpus // replicas.hosts)))
        variable = "XPU_VISIBLE_DEVICES" if replicas.deployment.hardware.xpu else "CUDA_VISIBLE_DEVICES"
        program = f"openai.multi_api_server --num-servers {servers} --ports {ports} --args"
        line = f"{variable}={devices} {line.replace('openai.api_server', program, 1)}"
    elif replicas.has_router:
        line += f" --port {first_port}"
    return [line] * replicas.hosts


def router_command(scheduler: str, cluster: Cluster) -> Command:
    """For replicas that `has_router`. `$PREFILL_1` and its like are a replica's HOST:PORT."""
    prefill = [f"$PREFILL_{number}" for number in range(1, cluster.prefill_replicas + 1)]
    decode = [f"$DECODE_{number}" for number in range(1, cluster.replicas + 1)]
    if scheduler == "fastdeploy":  # its servers make themselves known to it
        line = f"python -m fastdeploy.router.launch --port {ROUTER_PORT}{' --splitwise' if prefill else ''}"
    elif scheduler == "trtllm":
        config = {
            "hostname": "0.0.0.0",
            "port": ROUTER_PORT,
            "backend": "pytorch",
            "context_servers": {"num_instances": len(prefill), "urls": prefill},
            "generation_servers": {"num_instances": len(decode), "urls": decode},
        }
        line = f"echo {quoted_path(json.dumps(config))} > router.yaml && trtllm-serve disaggregated -c router.yaml"
    else:
        program = {
            "vllm": "vllm-router --vllm-pd-disaggregation",
            "sglang": "python -m sglang_router.launch_router --pd-disaggregation",
        }[scheduler]
        workers = [f'--prefill "http://{address}"' for address in prefill]
        workers += [f'--decode "http://{address}"' for address in decode]
        line = f"{program} {' '.join(workers)} --policy {_POLICIES[cluster.router]} --host 0.0.0.0 --port {ROUTER_PORT}"
    return Command(role="router", where="the router", line=line)
