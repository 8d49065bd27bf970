"""Builds one of vLLM's own schedulers without a GPU or a model. vLLM is imported only when such a class is named."""

import functools
import json
import logging
import operator
import os
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from sim.core.errors import InputError, log
from sim.core.settings import EngineSettings

TESTED_VERSION = "0.35.0"
INSTALL = (
    f"Install it with: pip install vllm=={TESTED_VERSION}. Without a GPU, python -m sim.scheduling.vllm_install "
    "installs only the parts that the scheduler needs."
)
# vLLM reads only this file. Its scheduler asks nothing of the model but whether it has an MTP layer.
_MODEL = {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "num_nextn_predict_layers": 1,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2**24,
    "vocab_size": 1024,
}


class Built(NamedTuple):
    scheduler: Any
    block_hasher: Callable[[Any], list[bytes]] | None


def before_import() -> None:
    """Keep vLLM from reporting usage, and from logging the GPU parts that it cannot load."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    if not (logger := logging.getLogger("vllm")).handlers:  # it logs some before it reads that
        logger.addHandler(logging.NullHandler())


def _has_base(cls: type, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith("vllm.") for base in cls.__mro__)


def is_vllm_class(cls: type) -> bool:
    return _has_base(cls, "SchedulerInterface")


def is_asynchronous(cls: type) -> bool:
    return _has_base(cls, "AsyncScheduler")


def warn_of_another_version() -> None:
    if (found := metadata.version("vllm")).partition("+")[0] != TESTED_VERSION:
        log.warning(
            f"engine.scheduler_cls: mixstep is tested with vLLM {TESTED_VERSION}, and this is {found}. "
            "Its scheduler's interface changes between releases, so a finding may be ours."
        )


@functools.cache
def _model_folder() -> "tempfile.TemporaryDirectory[str]":
    folder = tempfile.TemporaryDirectory(prefix="mixstep-vllm-")
    Path(folder.name, "config.json").write_text(json.dumps(_MODEL))
    return folder


def engine_config(settings: EngineSettings, policy: str) -> Any:
    """vLLM's own configuration. It refuses here whatever it would refuse at start-up."""
    from unittest import mock  # it is slow to import, and every run loads this module

    try:
        from vllm.engine.arg_utils import EngineArgs
        from vllm.model_executor.models import registry
        from vllm.platforms import current_platform

        type(current_platform).device_type = current_platform.device_type or "cpu"
        k = settings.num_speculative_tokens
        threshold = settings.long_prefill_token_threshold
        arguments = EngineArgs(
            model=_model_folder().name,
            skip_tokenizer_init=True,
            max_model_len=settings.max_model_len,
            max_num_batched_tokens=settings.max_num_batched_tokens,
            max_num_seqs=settings.max_num_seqs,
            long_prefill_token_threshold=threshold if threshold <= settings.max_model_len else 0,
            enable_chunked_prefill=settings.enable_chunked_prefill,
            disable_chunked_mm_input=settings.disable_chunked_mm_input,
            enable_prefix_caching=settings.enable_prefix_caching,
            async_scheduling=settings.runs_ahead,
            scheduling_policy=policy,
            speculative_config=_speculation(settings.draft_model, k) if k else None,
        )
        # On a new machine, vLLM would import itself again in a subprocess for each model class: 20 s each.
        with mock.patch.object(registry, "_run_in_subprocess", operator.call, create=True):
            config = arguments.create_engine_config()
    except ValueError as error:
        reason = "; ".join(item["msg"] for item in error.errors()) if hasattr(error, "errors") else error
        raise InputError(f"engine: vLLM refuses these settings. {reason}") from None
    except (ImportError, AttributeError, TypeError) as error:
        raise _cannot_drive(error) from None
    config.parallel_config.pipeline_parallel_size = settings.pipeline_stages  # as an argument, it would ask for GPUs
    config.cache_config.num_gpu_blocks = settings.num_blocks
    config.cache_config.block_size = settings.block_size
    return config


def _speculation(draft_model: bool, k: int) -> dict[str, str | int]:
    return {"method": "mtp" if draft_model else "ngram", "num_speculative_tokens": k}


def build(cls: type, config: Any, settings: EngineSettings) -> Callable[[], Built]:
    """Makes all that the class needs now. The result calls the class, so that its mistakes can be findings."""
    try:
        import torch
        from vllm.utils.hashing import get_hash_fn_by_name
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
        from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
        from vllm.v1.structured_output import StructuredOutputManager

        size = settings.block_size
        spec = AttentionSpec(block_size=size, num_kv_heads=1, head_size=16, dtype=torch.float16)
        group = KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(spec)})
        kv_cache = KVCacheConfig(num_blocks=settings.num_blocks, kv_cache_tensors=[], kv_cache_groups=[group])
        hasher = None
        if settings.enable_prefix_caching:
            hash_function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
            init_none_hash(hash_function)
            hasher = get_request_block_hasher(size, hash_function, config.num_hash_lookahead_tokens)
        structured = StructuredOutputManager(config)
    except (ImportError, AttributeError, TypeError) as error:
        raise _cannot_drive(error) from None

    def construct() -> Built:
        return Built(
            cls(vllm_config=config, kv_cache_config=kv_cache, structured_output_manager=structured, block_size=size),
            hasher,
        )

    return construct


def _cannot_drive(error: Exception) -> InputError:
    return InputError(
        f"engine.scheduler_cls: cannot drive vLLM {metadata.version('vllm')} ({type(error).__name__}: {error}). "
        f"mixstep is tested with {TESTED_VERSION}. {INSTALL}"
    )
