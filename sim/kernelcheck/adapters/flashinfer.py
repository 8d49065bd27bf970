"""A class with the interface of FlashInfer's `BatchPrefillWithPagedKVCacheWrapper`: `plan`, and then `run`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sim.kernelcheck.adapters.calling import Tensor, parameters_of

_WORKSPACE_BYTES = 128 * 2**20
_PAGE_TABLE = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")


def is_wrapper(target: Any) -> bool:
    return isinstance(target, type) and hasattr(target, "plan") and hasattr(target, "run")


def keywords_of(wrapper: Any) -> list[str]:
    """The keywords of mixstep's convention for which it has an argument."""
    theirs = parameters_of(wrapper.plan) + parameters_of(wrapper.run)
    names = {"window": "window_left", "softcap": "logits_soft_cap", "k_scale": "k_scale", "v_scale": "v_scale"}
    return [ours for ours, name in names.items() if name in theirs]


def _workspace(like: Tensor) -> Tensor:
    if isinstance(like, np.ndarray):
        return np.zeros(_WORKSPACE_BYTES, np.uint8)
    import torch

    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=like.device)


def plan_then_run(wrapper_class: type, heads_first: bool, options: Mapping[str, Any]) -> Callable[..., Tensor]:
    """One object plans every batch, as in a server. Each of `options` goes to the method that names it."""
    made: list[Any] = []

    def named_by(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name in parameters_of(function)}

    def attend(q: Tensor, cache: Tensor, **given: Any) -> Tensor:
        if not made:
            workspace = [_workspace(q)] if set(parameters_of(wrapper_class)) - {"kv_layout", *options} else []
            layout = {"kv_layout": "HND" if heads_first else "NHD"}
            made.append(wrapper_class(*workspace, **named_by(wrapper_class, {**layout, **options})))
        (wrapper,) = made
        kv_heads, page_size = cache.shape[2:4] if heads_first else (cache.shape[3], cache.shape[2])
        optional = {"q_data_type": q.dtype, "kv_data_type": cache.dtype, "logits_soft_cap": given.get("softcap")}
        optional["window_left"] = given["window"] - 1 if given.get("window") else -1
        optional |= {name: given[name] for name in ("k_scale", "v_scale") if given.get(name, 1) != 1}
        planned = {"causal": True, "sm_scale": given["sm_scale"]}  # without it, `causal` is off
        planned |= named_by(wrapper.plan, {**optional, **options})
        wrapper.plan(*(given[name] for name in _PAGE_TABLE), q.shape[1], kv_heads, q.shape[2], page_size, **planned)
        return wrapper.run(q, cache, **named_by(wrapper.run, {**optional, **options}))

    return attend
