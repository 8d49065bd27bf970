"""An engine's own settings, from its YAML file or launch line."""

import difflib
import re
from pathlib import Path
from typing import Any, NamedTuple

from sim.core.errors import InputError, log
from sim.io import files
from sim.io.documents import Document
from sim.scenario import sglang_settings, trtllm_settings
from sim.scenario.dialect import count
from sim.scenario.launch_line import is_launch_line, parse_launch_line
from sim.scenario.loading import given_keys, validated
from sim.scenario.schema import BLOCK_SIZES, Engine, Speculation

_ALIASES = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "q": "quantization",
    "max_prefill_num": "max_prefill_batch",
    "max_encoder_cache": "encoder_cache_size",
    "cuda_graph_sizes": "cudagraph_capture_sizes",
    "enable_overlap_schedule": "async_scheduling",
    "fd_enc_dec_block_num": "enc_dec_block_num",
}
_NAMES = {"sglang": sglang_settings.NAMES, "trtllm": trtllm_settings.NAMES}
_FASTDEPLOY_KV_TYPES = {"block_wise_fp8": "fp8", "float8_e4m3fn": "fp8", "int8": "int8", "int4_zp": "int4"}
_SPECULATIVE_VALUES = {"eagle": "eagle3", "ngram_match": "ngram", "topp": "top_p"}
_HARMLESS = re.compile(
    r"(.*_)?(ports?|parser|parser_plugin|template|log|logs|tokenizer|revision|dir|path)(_.*)?"
    r"|(.*_)?(host|token|seed|addr)|enable_metrics|enable_cache_report|speculative_config.speculative_model"
    r"|speculative_config.model|served_model_name|api_key|trust_remote_code|load_choices|load_format"
    r"|ssl_.*|allowed_.*"
    r"|tokenizer_mode|enable_auto_tool_choice|.*_visible_devices|generation_config|enable_mm|ips|pod_ips"
)
_FASTDEPLOY_V1_IGNORES = (
    "enable_chunked_prefill",
    "max_num_partial_prefills",
    "max_long_partial_prefills",
    "kv_cache_ratio",
)
_AS_MODELLED = {
    "enable_chunked_prefill": True,
    "pipeline_parallel_size": 1,
    "swap_space": 0,
    "schedule_policy": "fcfs",
    "backend": "pytorch",
    "scheduler_config.capacity_scheduler_policy": "GUARANTEED_NO_EVICT",
}
_FASTDEPLOY_OR_VLLM = {"max_model_len", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"}
_FASTDEPLOY_ONLY = {"kv_cache_ratio", "load_choices", "max_prefill_batch", "enc_dec_block_num", "metrics_port"}
# An engine's own file never makes us load code.
FILE_KEYS = [name for name in Engine.model_fields if name not in ("scheduler_cls", "policy")]
_SHORTEST_FLAG = 10  # that is taken for the start of a longer one


class EngineFile(NamedTuple):
    engine: Engine  # the scenario's own keys, over the file's
    model: str | None  # as the file names it
    unused: list[str]


def read_engine(engine: Engine) -> EngineFile:
    """Logs once what `engine.file` says that changes nothing here."""
    if engine.file is None:
        return EngineFile(engine, None, [])
    pasted = is_launch_line(engine.file)
    source = "engine.file" if pasted else engine.file
    own: Document = given_keys(engine) | {"file": None}
    settings = _in_our_terms(engine.file, pasted, source, own.get("scheduler"))
    model = settings.pop("model", None)
    scheduler = own.get("scheduler") or settings.get("scheduler", "fastdeploy")
    guessed = "scheduler" not in settings | own and not settings.keys() & _FASTDEPLOY_ONLY
    if "speculative_config" in settings:
        theirs = _speculation(settings, source, is_fastdeploys=scheduler == "fastdeploy" and not guessed)
        settings["speculative_config"] = theirs
        if theirs and own.get("speculative_config") is not None:
            own["speculative_config"] = theirs | own["speculative_config"]
    all_slots = settings.pop("fd_enable_max_prefill", 0)
    pool_tokens = count(settings, "max_total_tokens", 0, source)
    settings.pop("max_total_tokens", None)
    keys = [name for name in FILE_KEYS if name != "enable_chunked_prefill" or scheduler == "trtllm"]
    known = {name: value for name, value in settings.items() if name in keys}
    unused = {name: value for name, value in settings.items() if name not in known}
    result = validated(Engine, known | own, source, _their_names(scheduler, source))
    _report(unused, scheduler, source)
    if guessed and not engine.scheduler_cls:
        log.info(f"{source}: read as FastDeploy's, with its defaults. If it is vLLM's, set engine.scheduler: vllm.")
    if all_slots and "max_prefill_batch" not in own:
        result.max_prefill_batch = result.max_num_seqs or 8
    if pool_tokens and "num_gpu_blocks_override" not in own:
        blocks = pool_tokens // (result.block_size or BLOCK_SIZES[result.scheduler])
        result.num_gpu_blocks_override = min(max(1, blocks), 2**31 - 1)
    return EngineFile(result, model if isinstance(model, str) else None, list(unused))


def _their_names(scheduler: object, source: str) -> dict[str, str]:
    """For each of our keys, where a message should say that its value came from."""
    names = _NAMES.get(str(scheduler), {})
    return {ours: f"{source}: {theirs}" for theirs, ours in reversed(names.items())}


def _report(unused: Document, scheduler: str, source: str) -> None:
    def harmless(name: str, value: Any) -> bool:
        if scheduler == "fastdeploy" and name in _FASTDEPLOY_V1_IGNORES:
            return True
        if name == "dtype":
            return value in ("auto", "bfloat16", "float16", "half")
        return bool(_HARMLESS.fullmatch(name)) or (name in _AS_MODELLED and value == _AS_MODELLED[name])

    ignored = [name for name, value in unused.items() if harmless(name, value)]
    if ignored:
        log.info(f"{source}: ignored, as they cannot affect a simulation: {', '.join(ignored)}.")
    if unmodelled := [name for name in unused if name not in ignored]:
        unknown = [name for name in unmodelled if name not in FILE_KEYS]
        near = [key for name in unknown for key in difflib.get_close_matches(name, FILE_KEYS, 1, 0.92)]
        hint = f" Did you mean {' and '.join(near)}?" if near else ""
        log.warning(f"{source}: not modelled, so the real engine may differ: {', '.join(unmodelled)}.{hint}")


def _speculation(settings: Document, source: str, is_fastdeploys: bool) -> Document | None:
    """The speculative keys that we model. The others join `settings`, to be reported."""
    config = settings["speculative_config"]
    if isinstance(config, str):
        config = files.parse(config, f"{source}: speculative_config")
    if not config:
        return None
    if not isinstance(config, dict):
        raise InputError(f"{source}: speculative_config should be a mapping or a JSON string.")
    known = {}
    for name, value in _normalised(config).items():
        if name in ("method", "verify_strategy") and isinstance(value, str):
            value = "mtp" if value.endswith("_mtp") else _SPECULATIVE_VALUES.get(value.lower(), value)
        name = "max_ngram_size" if name == "prompt_lookup_max" else name
        if name in Speculation.model_fields:
            known[name] = value
        else:
            settings[f"speculative_config.{name}"] = value
    if settings.get("speculative_config.num_model_steps") == known.get("num_speculative_tokens", 1):
        del settings["speculative_config.num_model_steps"]  # a forward for each draft, as modelled
    if "method" not in known and is_fastdeploys:
        log.warning(f"{source}: speculative_config names no method, so FastDeploy drafts nothing. Add one.")
        return None
    if "method" not in known and "model" in config:
        log.warning(f"{source}: speculative_config names no method, so its draft model is priced as one MTP layer.")
    return known if known.get("method", "mtp") is not None else None


def _normalised(settings: dict[Any, Any]) -> Document:
    result = {}
    for spelling, value in settings.items():
        name = str(spelling).lstrip("-").replace("-", "_").lower()
        if name.startswith("no_") and isinstance(value, bool):
            name, value = name[3:], not value
        if name == "max_model_len" and value in (-1, "auto"):
            value = None
        if name == "quantization" and isinstance(value, dict):
            if kv_type := value.get("kv_cache_quant_type"):
                dtype = _FASTDEPLOY_KV_TYPES.get(str(kv_type))
                result["kv_cache_dtype" if dtype else "kv_cache_quant_type"] = dtype or kv_type
            value = value.get("moe_quant_type") or value.get("quantization")
        result[_ALIASES.get(name, name)] = value
    return result


def _in_our_terms(file: str, pasted: bool, source: str, scheduler: str | None) -> Document:
    """Has `scheduler` only if the file shows whose it is. The scenario's `scheduler` says so for one that does not."""
    line = file if pasted else _line_in(Path(file))
    settings = _normalised(parse_launch_line(line, source) if line else files.read_mapping(Path(file)))
    if "scheduler" not in settings and not settings.keys() & _FASTDEPLOY_OR_VLLM:
        if settings.keys() & trtllm_settings.MARKS:
            settings["scheduler"] = "trtllm"
        elif settings.keys() & sglang_settings.MARKS:
            settings["scheduler"] = "sglang"
    dialect = str(settings.get("scheduler", scheduler))
    settings = _renamed(_unabbreviated(settings, dialect) if line else settings, dialect)
    if line and (config := settings.pop("config", None)):
        folder = Path() if pasted else Path(file).parent
        settings = _renamed(_normalised(files.read_mapping(folder / str(config))), dialect) | settings
    if dialect == "sglang":
        sglang_settings.read(settings, source)
    elif dialect == "trtllm":
        trtllm_settings.read(settings, source)
    return settings


def _line_in(path: Path) -> str | None:
    """The launch line that a file holds, or None if it holds a mapping."""
    text = files.read_text(path)
    code = re.sub(r"(?m)(^|\s)#.*$", "", text).strip()
    if not code:
        raise InputError(f"{path}: holds no settings. Give the engine's YAML or launch line, or remove engine.file.")
    is_mapping = re.match(r"""---|[{\[]|["']?[\w.-]+["']?\s*[:=](\s|$)""", code)
    return code if not is_mapping and is_launch_line(code) else None


def _unabbreviated(flags: Document, dialect: str) -> Document:
    """Argparse takes the start of a flag for the whole, if no other starts so."""
    names = [*FILE_KEYS, *_NAMES.get(dialect, {})]
    for name in [name for name in flags if name not in names and len(name) >= _SHORTEST_FLAG]:
        if len(whole := [key for key in names if key.startswith(name)]) == 1:
            flags.setdefault(whole[0], flags.pop(name))
    return flags


def _renamed(settings: Document, dialect: str) -> Document:
    if dialect == "trtllm":
        settings = trtllm_settings.flattened(settings)
    return {_NAMES.get(dialect, {}).get(name, name): value for name, value in settings.items()}
