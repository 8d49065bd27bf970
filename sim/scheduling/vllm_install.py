"""`python -m sim.scheduling.vllm_install`: installs the tested vLLM without its GPU packages, in about 3 GB."""

import re
import subprocess
import sys
from importlib import metadata

from sim.scheduling.vllm_setup import TESTED_VERSION

_FOR_GPUS = re.compile(
    r"torch|flashinfer|nvidia|tilelang|pynv|apache-tvm|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming",
    re.IGNORECASE,
)


def _pip_install(*arguments: str) -> None:
    if status := subprocess.run([sys.executable, "-m", "pip", "install", "-q", *arguments]).returncode:
        raise SystemExit(status)


if __name__ == "__main__":
    _pip_install("--no-deps", f"vllm=={TESTED_VERSION}")
    needed = [line for line in metadata.requires("vllm") or [] if not _FOR_GPUS.match(line) and "extra ==" not in line]
    _pip_install("--no-warn-conflicts", "torch==2.13.0", "triton", *needed)
