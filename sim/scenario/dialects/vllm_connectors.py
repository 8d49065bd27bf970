"""vLLM's KV connectors, of which we model those that offload to host memory."""

import re
from typing import Any

from sim.io import markup
from sim.io.documents import Document
from sim.scenario.dialects.common import GIB, amount, engine_gpus, in_gib

_CONFIG = "kv_transfer_config"
_EXTRA = "kv_connector_extra_config"
_SIMPLE = "SimpleCPUOffloadConnector"
_SIMPLE_DEFAULT_BYTES = 8 * GIB
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def parse_size(size: Any) -> Any:
    """A size such as 32K or 10g as a number. Anything else is left as it is."""
    if match := re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)([kmgtKMGT])\s*", str(size)):
        return int(float(match[1]) * _MULTIPLIERS[match[2]])
    return size


def with_tier_as_flag(settings: Document, source: str) -> Document:
    """An offloading connector becomes `kv_offloading_size`. What else the connectors say stays, to be reported."""
    config = settings.get(_CONFIG)
    if isinstance(config, str) and "cpu_bytes_to_use" in config:  # 80G is no JSON, and vLLM takes it
        config = markup.parse(config, f"{source}: {_CONFIG}")
    connectors = _connectors(config)
    offloading = next(filter(_offloads, connectors), None)
    if offloading is None:
        return settings
    result = dict(settings)
    if len(connectors) == 1:
        del result[_CONFIG]
    extra = {name: parse_size(value) for name, value in _extra(offloading).items()}
    total = extra.pop("cpu_bytes_to_use", _SIMPLE_DEFAULT_BYTES if offloading["kv_connector"] == _SIMPLE else None)
    if offloading["kv_connector"] == _SIMPLE and "cpu_bytes_to_use_per_rank" in extra:
        total = amount(extra.pop("cpu_bytes_to_use_per_rank"), "cpu_bytes_to_use_per_rank", source)
        total *= engine_gpus(settings, source)
    if total is None:  # earlier releases count blocks
        return settings
    if result.get("kv_offloading_size") is None:
        result["kv_offloading_size"] = in_gib(amount(total, "cpu_bytes_to_use", source))
    return result | {f"{_CONFIG}.{name}": value for name, value in extra.items()}


def beside_tier(connector: Document, size_gib: float) -> Document:
    """`--kv-offloading-size` would replace the connector, so both are listed."""
    offloading = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        _EXTRA: {"cpu_bytes_to_use": round(size_gib * GIB)},
    }
    return {
        "kv_connector": "MultiConnector",
        "kv_role": connector["kv_role"],
        _EXTRA: {"connectors": [connector, offloading]},
    }


def _connectors(config: object) -> list[Document]:
    if not isinstance(config, dict):
        return []
    listed = _extra(config).get("connectors")
    if config.get("kv_connector") == "MultiConnector" and isinstance(listed, list):
        return [connector for connector in listed if isinstance(connector, dict)]
    return [config]


def _offloads(connector: Document) -> bool:
    is_on_disk = _extra(connector).get("kv_offload_backend") == "disk"
    return connector.get("kv_connector") in ("OffloadingConnector", _SIMPLE) and not is_on_disk


def _extra(connector: Document) -> Document:
    extra = connector.get(_EXTRA)
    return extra if isinstance(extra, dict) else {}
