"""An engine's settings, sorted by its table into our keys and those that are only reported."""

import re
from dataclasses import dataclass, field
from typing import Any, Protocol

from sim.core.errors import InputError, brief
from sim.io.documents import Document
from sim.scenario.dialects import fastdeploy, sglang, trtllm, vllm, vllm_connectors
from sim.scenario.dialects.table import FILE_KEYS, SPECULATION_KEYS, Flag, Table, table_of
from sim.scenario.schema import Engine


class Dialect(Protocol):
    def read(self, settings: Document, source: str) -> None:
        """Works out our keys, in place."""

    def write(self, engine: Engine) -> Document:
        """The engine's own settings. No default of `engine` may be left open."""

    def carried(self, engine: Engine) -> list[str]:
        """Our keys that `write` passes on, beyond those that every engine has."""


# In the order in which they are assumed, for settings that several of them have.
DIALECTS: dict[str, Dialect] = {"fastdeploy": fastdeploy, "vllm": vllm, "sglang": sglang, "trtllm": trtllm}
_DRAFT_MODEL = "speculative_config.model"
_OUR_WORDS = {"eagle": "eagle3", "ngram_match": "ngram", "ngram_gpu": "ngram", "[ngram]": "ngram", "topp": "top_p"}
NODE_KEYS = ("nnodes", "data_parallel_size_local")
# These become our keys only once the scenario's own are known.
_PENDING = ("model", "max_total_tokens", "FD_ENABLE_MAX_PREFILL", "independent_copies", *NODE_KEYS)
_UNRESOLVED = re.compile(r"\$[({]?\w[^\s\"',]*|\$\(\(.*|`[^`]*`|\{\{.*?\}\}")


@dataclass
class Reading:
    keys: Document = field(default_factory=dict)  # ours, and those of `_PENDING`
    their_names: dict[str, str] = field(default_factory=dict)  # by our key
    irrelevant: list[str] = field(default_factory=list)
    not_modelled: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read(settings: Document, dialect: str, is_sure: bool, own: Document, source: str) -> Reading:
    """`settings` are flat, under the table's names. `own` are the scenario's keys, which replace the file's."""
    if dialect == "vllm":
        settings = vllm_connectors.with_tier_as_flag(settings, source)
    reading, flags = _by_treatment(settings, table_of(dialect), own, source)
    if reading.keys.get("max_model_len") in (-1, "auto"):
        reading.keys["max_model_len"] = None
    DIALECTS[dialect].read(reading.keys, source)
    _gather_speculation(reading, source, needs_method=dialect == "fastdeploy" and is_sure)
    for key in [key for key in reading.keys if key not in FILE_KEYS and key not in _PENDING]:
        value = reading.keys.pop(key)
        if key not in flags or not flags[key].needs_no_report(value):
            reading.not_modelled.append(reading.their_names.get(key, key))
    return reading


def _by_treatment(settings: Document, table: Table, own: Document, source: str) -> tuple[Reading, dict[str, Flag]]:
    """The settings as their table sorts them, and the flag that set each of our keys."""
    reading = Reading()
    flags: dict[str, Flag] = {}
    for name, value in settings.items():
        spelling = table.find(name.lower())
        if spelling is None:
            reading.unknown.append(name)
            continue
        flag = spelling.flag
        if flag.treatment == "modelled":
            reading.keys[flag.key] = _resolved(flag, value, own, source)
            flags[flag.key] = flag
        elif flag.treatment == "irrelevant":
            reading.irrelevant.append(name)
        elif flag.needs_no_report(value):
            continue
        elif flag.treatment == "refused":
            raise InputError(
                f"{source}: {name} is {brief(value)}, and mixstep cannot simulate {flag.missing}. "
                "Remove it to simulate the deployment without that."
            )
        else:
            reading.not_modelled.append(name)
    reading.their_names = {key: flag.name for key, flag in flags.items() if flag.name != key}

    return reading, flags


def _resolved(flag: Flag, value: Any, own: Document, source: str) -> Any:
    """A model's path may hold a variable: the scenario's `model` then says which model it is."""
    reference = _UNRESOLVED.search(str(value))
    if reference is None or flag.key in ("model", _DRAFT_MODEL, *NODE_KEYS):
        return value
    section, _, name = flag.key.rpartition(".")
    given = (own.get(section) or {}) if section else own
    if name in given:
        return given[name]
    hint = f", or set engine.{flag.key}" if flag.key in (*FILE_KEYS, *SPECULATION_KEYS) else ""
    raise InputError(
        f"{source}: {flag.name} depends on {reference[0]}, whose value is not in the file. Write the value there{hint}."
    )


def _gather_speculation(reading: Reading, source: str, needs_method: bool) -> None:
    """Joins the dotted keys into one `speculative_config`."""
    keys = reading.keys
    if keys.get("speculative_config"):
        raise InputError(f"{source}: speculative_config should be a mapping or a JSON string.")
    config = {key.partition(".")[2]: keys.pop(key) for key in SPECULATION_KEYS if key in keys}
    for name in ("method", "verify_strategy"):
        if isinstance(word := config.get(name), str):
            config[name] = "mtp" if word.endswith("_mtp") else _OUR_WORDS.get(word.lower(), word)
    if "method" not in config and "eagle" in str(keys.get(_DRAFT_MODEL)).lower():  # as vLLM tells it
        config["method"] = "eagle3"
    if "num_model_steps" in config and config["num_model_steps"] == config.get("num_speculative_tokens", 1):
        del config["num_model_steps"]  # a forward for each draft, at whatever length a sweep tries
    draft_name = reading.their_names.get(_DRAFT_MODEL, _DRAFT_MODEL)
    if _DRAFT_MODEL in keys and config.get("method") == "mtp":  # only where the model's own layer is kept
        del keys[_DRAFT_MODEL]
        reading.irrelevant.append(draft_name)
    if config and "method" not in config and needs_method:
        reading.warnings.append("speculative_config names no method, so FastDeploy drafts nothing. Add one.")
        config = {}
    elif config and "method" not in config and _DRAFT_MODEL in keys:
        reading.warnings.append("speculative_config names no method, so its draft model is priced as one MTP layer.")
    if config and config.get("method", "mtp") is not None:
        keys["speculative_config"] = config
    elif config or "speculative_config" in keys:
        keys["speculative_config"] = None
