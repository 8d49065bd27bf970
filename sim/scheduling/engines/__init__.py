"""Each engine's rules, as read from its source."""

from sim.core.settings import EngineSettings
from sim.scheduling.engines.fastdeploy import FastDeploy
from sim.scheduling.engines.sglang import Sglang
from sim.scheduling.engines.trtllm import TensorRtLlm
from sim.scheduling.engines.vllm import Vllm
from sim.scheduling.rules import Rules

_RULES: dict[str, type[Rules]] = {"fastdeploy": FastDeploy, "vllm": Vllm, "sglang": Sglang, "trtllm": TensorRtLlm}


def rules_for(settings: EngineSettings) -> Rules:
    return _RULES[settings.rules](settings)
