"""FastDeploy's and vLLM's own settings, from their YAML or a launch line."""

import re
import shlex
from pathlib import Path
from typing import Any

from sim import files
from sim.errors import InputError, log
from sim.scenario.loading import given_keys, is_launch_line, validated
from sim.scenario.schema import Engine, Speculation

_ALIASES = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "q": "quantization",
    "max_prefill_num": "max_prefill_batch",
    "max_encoder_cache": "encoder_cache_size",
    "cuda_graph_sizes": "cudagraph_capture_sizes",
}
_SPECULATIVE_VALUES = {"eagle": "eagle3", "ngram_match": "ngram", "topp": "top_p"}
_HARMLESS = re.compile(
    r"(.*_)?(ports?|host|parser|parser_plugin|template|log|logs|tokenizer|revision|dir|path|token)(_.*)?"
    r"|model|served_model_name|api_key|trust_remote_code|load_choices|load_format|seed|ssl_.*|allowed_.*"
    r"|tokenizer_mode|enable_auto_tool_choice|.*_visible_devices|generation_config|enable_mm|ips|pod_ips"
)
_FASTDEPLOY_V1_IGNORES = (
    "enable_chunked_prefill",
    "max_num_partial_prefills",
    "max_long_partial_prefills",
    "kv_cache_ratio",
)


def merged(engine: Engine) -> Engine:
    """`engine` over the settings in its `file`. Logs once what the file says that changes nothing here."""
    if engine.file is None:
        return engine
    pasted = is_launch_line(engine.file)
    source = "engine.file" if pasted else engine.file
    settings = _from_launch_line(engine.file, source, Path()) if pasted else _from_file(Path(engine.file))
    own: dict[str, Any] = given_keys(engine) | {"file": None}
    scheduler = own.get("scheduler") or settings.get("scheduler", "fastdeploy")
    if "speculative_config" in settings:
        settings["speculative_config"] = theirs = _speculation(settings, source)
        if theirs and own.get("speculative_config") is not None:
            own["speculative_config"] = theirs | own["speculative_config"]
    all_slots = settings.pop("fd_enable_max_prefill", 0)
    known = {name: value for name, value in settings.items() if name in Engine.model_fields}
    _report({name: value for name, value in settings.items() if name not in known}, scheduler, source)
    result = validated(Engine, known | own, source)
    if all_slots and "max_prefill_batch" not in own:
        result.max_prefill_batch = result.max_num_seqs or 8
    return result


def _report(unused: dict[str, Any], scheduler: str, source: str) -> None:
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
        log.warning(f"{source}: not modelled, so the real engine may differ: {', '.join(unmodelled)}.")


def _speculation(settings: dict[str, Any], source: str) -> dict[str, Any] | None:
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
            settings["model" if name == "model" else f"speculative_config.{name}"] = value
    return known if known.get("method", "mtp") is not None else None


def _normalised(settings: dict[Any, Any]) -> dict[str, Any]:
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


def _from_file(path: Path) -> dict[str, Any]:
    text = files.read_text(path)
    code = re.sub(r"(?m)(^|\s)#.*$", "", text).strip()
    if not code:
        raise InputError(f"{path}: holds no settings. Give the engine's YAML or launch line, or remove engine.file.")
    is_mapping = re.match(r"""---|[{\[]|["']?[\w.-]+["']?\s*[:=](\s|$)""", code)
    if not is_mapping and (is_launch_line(code) or re.search(r"\bvllm serve\b", code)):
        return _from_launch_line(code, str(path), path.parent)
    return _normalised(files.read_mapping(path))


def _from_launch_line(line: str, source: str, folder: Path) -> dict[str, Any]:
    try:
        words = shlex.split(re.sub(r"\\\s", " ", line), comments=True)
    except ValueError as error:
        raise InputError(f"{source}: the launch line cannot be split ({error}). Close its quotes.") from None
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    engine = {}
    for word in words:
        if re.match(r"--?[a-zA-Z]", word) or re.match(r"[A-Z][A-Z0-9_]*=", word):
            name, equals, value = word.partition("=")
            flags[name] = [value] if equals else []
            values = [] if equals else flags[name]
        elif re.fullmatch(r"[|&;]+|\d?>.*", word):
            values = []
        else:
            values.append(word)
            if match := re.match(r"(?:.*/bin/)?(vllm|fastdeploy)(\.entrypoints|$)", word):
                engine["scheduler"] = match[1]
    settings: dict[str, Any] = {}
    for name, given in flags.items():
        parsed = [_flag_value(word, f"{source}: {name}") for word in given]
        setting = parsed[0] if len(parsed) == 1 else parsed or True
        parent, dot, child = name.partition(".")
        settings[parent] = {**settings.get(parent, {}), child: setting} if dot else setting
    settings = _normalised(settings)
    if config := settings.pop("config", None):
        settings = _normalised(files.read_mapping(folder / str(config))) | settings
    return engine | settings


def _flag_value(word: str, source: str) -> Any:
    return files.parse(word, source) if re.fullmatch(r"[\w.+-]+|[{\[].*", word, re.S) else word
