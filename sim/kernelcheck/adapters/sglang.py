"""SGLang's Triton kernels, called as its attention backend calls them."""

from pathlib import Path
from typing import Any

from sim.kernelcheck.adapters import triton_engine as engine
from sim.kernelcheck.adapters.calling import Callee, Inputs, Tensor

_FOLDERS = ("sglang.kernels.ops.attention", "sglang.srt.layers.attention.triton_ops")
_MOST_SPLITS = 4


def _prepare(folder: Path, device: str) -> None:
    """Its packages import the whole server and its GPU libraries, which the interpreter does without."""
    if device != "cpu":
        return
    for name in _FOLDERS:
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            engine.stand_in(".".join(parts[:depth]), __path__=[str(folder.joinpath(*parts[1:depth]))])

    def answer_no(name: str) -> Any:
        if not name.startswith(("is_", "get_device_")):
            raise AttributeError(name)
        return lambda *arguments, **keywords: False

    engine.stand_in("sglang.srt.utils", __getattr__=answer_no)


def _buffers(inputs: Inputs) -> dict[str, Tensor]:
    """As [slots, kv_heads, head_dim]. They are not in FP8, to which these kernels would round q."""
    k, v = (engine.tokens_first(cache, inputs.block_table).flatten(0, 1) for cache in (inputs.k_cache, inputs.v_cache))
    return {"k_buffer": k, "v_buffer": k[..., : v.shape[2]] if inputs.is_latent else v}


def _keys_up_to(inputs: Inputs, ends: Tensor, most: int | None) -> dict[str, Tensor]:
    """With a window, the backend lists only the last keys."""
    starts = (ends - most).clamp(min=0) if most is not None else ends * 0
    indptr = inputs.cu_seqlens_q * 0
    indptr[1:] = (ends - starts).cumsum(0)
    return {"kv_indptr": indptr, "kv_indices": engine.slots_of(inputs, starts, ends)}


def _by_release(inputs: Inputs) -> dict[str, Any]:
    """The arguments that only some releases take."""
    sinks = None if inputs.sinks is None else inputs.sinks.float()
    return {"k_scale": inputs.k_scale, "v_scale": inputs.v_scale, "sinks": sinks}


def _extend(callee: Callee, inputs: Inputs) -> Tensor:
    out = engine.output_for(inputs)
    rows = inputs.cu_seqlens_q.diff()
    key, value = engine.new_rows(inputs)
    keys_before = inputs.window - 1 if inputs.window else None
    by_release = _by_release(inputs) | {"sliding_window_size": keys_before or -1}
    arguments = {
        "q_extend": inputs.q,
        "k_extend": key,
        "v_extend": value,
        "o_extend": out,
        **_buffers(inputs),
        "qo_indptr": inputs.cu_seqlens_q,
        **_keys_up_to(inputs, inputs.seq_lens - rows, keys_before),
        "custom_mask": None,
        "is_causal": True,
        "mask_indptr": None,
        "max_len_extend": int(rows.max()),
        "sm_scale": inputs.scale,
        "logit_cap": inputs.softcap or 0.0,
    }
    callee(arguments | by_release, if_taken=by_release)
    return out


def _decode(callee: Callee, inputs: Inputs) -> Tensor:
    q = inputs.q
    out = engine.output_for(inputs)
    most = callee.options.get("max_kv_splits", _MOST_SPLITS)
    by_release = _by_release(inputs) | {"has_mla": inputs.is_latent}
    arguments = {
        "q": q,
        **_buffers(inputs),
        "o": out,
        **_keys_up_to(inputs, inputs.seq_lens, inputs.window),
        "attn_logits": engine.unwritten(q, *q.shape[:2], most, out.shape[2], float32=True),
        "attn_lse": engine.unwritten(q, *q.shape[:2], most, float32=True),
        "num_kv_splits": most - inputs.seq_lens % min(most, 3),  # the backend gives each request its own number
        "max_kv_splits": most,
        "sm_scale": inputs.scale,
        "logit_cap": inputs.softcap or 0.0,
    }
    callee(arguments | by_release, if_taken=by_release)
    return out


_KEYWORDS = {"softcap": "logit_cap", "sinks": "sinks", "k_scale": "k_scale", "v_scale": "v_scale"}
PRESETS = {
    "sglang:extend": engine.Preset(
        modules=tuple(f"{folder}.extend_attention" for folder in _FOLDERS),
        function="extend_attention_fwd",
        attend=_extend,
        keywords=_KEYWORDS | {"window": "sliding_window_size"},
        features=("mla", "big-pool", "padding", "wide-groups"),
        prepare=_prepare,
        least_window=2,  # it counts the keys before a row, and takes 0 for no window
    ),
    "sglang:decode": engine.Preset(
        modules=tuple(f"{folder}.decode_attention" for folder in _FOLDERS),
        function="decode_attention_fwd",
        attend=_decode,
        keywords=_KEYWORDS | {"window": "kv_indices"},
        features=("mla", "big-pool", "wide-groups"),
        prepare=_prepare,
        decodes_only=True,
    ),
}
