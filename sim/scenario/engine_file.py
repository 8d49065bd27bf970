"""FastDeploy's and vLLM's own settings, from their YAML or a launch line."""

import difflib
import re
from pathlib import Path
from typing import Any, NamedTuple

from sim.core.errors import InputError, log
from sim.io import files
from sim.io.documents import Document
from sim.scenario.launch_line import is_launch_line, parse_launch_line
from sim.scenario.loading import given_keys, validated
from sim.scenario.schema import Engine, Speculation

_ALIASES = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "q": "quantization",
    "max_prefill_num": "max_prefill_batch",
    "max_encoder_cache": "encoder_cache_size",
    "cuda_graph_sizes": "cudagraph_capture_sizes",
}
_SPECULATIVE_VALUES = {"eagle": "eagle3", "ngram_match": "ngram", "topp": "top_p"}
_HARMLESS = re.compile(
    r"(.*_)?(ports?|host|parser|parser_plugin|template|log|logs|tokenizer|revision|dir|path|token)(_.*)?"
    r"|speculative_config.model|served_model_name|api_key|trust_remote_code|load_choices|load_format|seed"
    r"|ssl_.*|allowed_.*"
    r"|tokenizer_mode|enable_auto_tool_choice|.*_visible_devices|generation_config|enable_mm|ips|pod_ips"
)
_FASTDEPLOY_V1_IGNORES = (
    "enable_chunked_prefill",
    "max_num_partial_prefills",
    "max_long_partial_prefills",
    "kv_cache_ratio",
)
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
    settings = _from_launch_line(engine.file, source, Path()) if pasted else _from_file(Path(engine.file))
    model = settings.pop("model", None)
    own: Document = given_keys(engine) | {"file": None}
    scheduler = own.get("scheduler") or settings.get("scheduler", "fastdeploy")
    if "speculative_config" in settings:
        settings["speculative_config"] = theirs = _speculation(settings, source)
        if theirs and own.get("speculative_config") is not None:
            own["speculative_config"] = theirs | own["speculative_config"]
    all_slots = settings.pop("fd_enable_max_prefill", 0)
    known = {name: value for name, value in settings.items() if name in FILE_KEYS}
    unused = {name: value for name, value in settings.items() if name not in known}
    result = validated(Engine, known | own, source)
    _report(unused, scheduler, source)
    if "scheduler" not in known | own and not settings.keys() & _FASTDEPLOY_ONLY:
        log.info(f"{source}: read as FastDeploy's, with its defaults. If it is vLLM's, set engine.scheduler: vllm.")
    if all_slots and "max_prefill_batch" not in own:
        result.max_prefill_batch = result.max_num_seqs or 8
    return EngineFile(result, model if isinstance(model, str) else None, list(unused))


def _report(unused: Document, scheduler: str, source: str) -> None:
    def harmless(name: str, value: Any) -> bool:
        if scheduler == "fastdeploy" and name in _FASTDEPLOY_V1_IGNORES:
            return True
        if name == "dtype":
            return value in ("auto", "bfloat16", "float16", "half")
        as_modelled = {"enable_chunked_prefill": True, "pipeline_parallel_size": 1, "swap_space": 0}
        return bool(_HARMLESS.fullmatch(name)) or (name in as_modelled and value == as_modelled[name])

    ignored = [name for name, value in unused.items() if harmless(name, value)]
    if ignored:
        log.info(f"{source}: ignored, as they cannot affect a simulation: {', '.join(ignored)}.")
    if unmodelled := [name for name in unused if name not in ignored]:
        near = [key for name in unmodelled for key in difflib.get_close_matches(name, FILE_KEYS, 1, 0.92)]
        hint = f" Did you mean {' and '.join(near)}?" if near else ""
        log.warning(f"{source}: not modelled, so the real engine may differ: {', '.join(unmodelled)}.{hint}")


def _speculation(settings: Document, source: str) -> Document | None:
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
            value = value.get("moe_quant_type") or value.get("quantization")
        result[_ALIASES.get(name, name)] = value
    return result


def _from_file(path: Path) -> Document:
    text = files.read_text(path)
    code = re.sub(r"(?m)(^|\s)#.*$", "", text).strip()
    if not code:
        raise InputError(f"{path}: holds no settings. Give the engine's YAML or launch line, or remove engine.file.")
    is_mapping = re.match(r"""---|[{\[]|["']?[\w.-]+["']?\s*[:=](\s|$)""", code)
    if not is_mapping and is_launch_line(code):
        return _from_launch_line(code, str(path), path.parent)
    return _normalised(files.read_mapping(path))


def _from_launch_line(line: str, source: str, folder: Path) -> Document:
    settings = _normalised(parse_launch_line(line, source))
    for name in [name for name in settings if name not in FILE_KEYS and len(name) >= _SHORTEST_FLAG]:
        if len(whole := [key for key in FILE_KEYS if key.startswith(name)]) == 1:  # as argparse allows
            settings.setdefault(whole[0], settings.pop(name))
    if config := settings.pop("config", None):
        settings = _normalised(files.read_mapping(folder / str(config))) | settings
    return settings
