"""The cards that a pod asks for, by the labels of its nodes."""

from collections.abc import Iterator
from typing import Any

from sim.scenario.launches.values import text

_LABELS = (
    *("nvidia.com/gpu.product", "gpu.nvidia.com/class", "gpu.nvidia.com/model", "amd.com/gpu.product-name"),
    *("cloud.google.com/gke-accelerator", "karpenter.k8s.aws/instance-gpu-name"),
)


def selected_cards(pod: Any) -> tuple[str, ...]:
    """From its node selector and its required affinity. It may run on any of them."""
    return tuple(dict.fromkeys(_label_values(pod)))


def _label_values(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _label_values(item)
    elif isinstance(value, dict):
        if value.get("key") in _LABELS and value.get("operator") == "In" and isinstance(value.get("values"), list):
            yield from map(text, value["values"])
        for key, inner in value.items():
            if key in _LABELS:
                yield text(inner)
            elif key != "preferredDuringSchedulingIgnoredDuringExecution":
                yield from _label_values(inner)
