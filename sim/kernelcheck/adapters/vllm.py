"""vLLM's Triton kernels, called as its attention backends call them."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

from sim.kernelcheck.adapters import triton_engine as engine
from sim.kernelcheck.adapters.calling import Callee, Inputs, Tensor

_SEGMENTS = 4  # that a long context is split into. Servers use more, which only slows the interpreter.
_MOST_SPLIT_SEQUENCES = 16
_SPARE_COLUMNS = 32  # vLLM's table is as wide as its longest context, and kernels look past a sequence's end


def _prepare(folder: Path, device: str) -> None:
    import torch

    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    logging.disable(logging.WARNING)  # it warns of every GPU library that it lacks
    if not torch.version.hip or device == "cpu":  # this module asks an AMD GPU for its name as it is imported

        def answer_no(name: str) -> Any:
            if not name.startswith(("on_", "use_")):
                raise AttributeError(name)
            return lambda *arguments, **keywords: False

        engine.stand_in("vllm.platforms.rocm", __getattr__=answer_no)


def _table(inputs: Inputs) -> Tensor:
    """Unused entries name block 0. It is a slice, so its stride is not its width."""
    rows, width = inputs.block_table.shape
    table = inputs.block_table.new_zeros((rows, width + 2 * _SPARE_COLUMNS))
    table[:, :width] = inputs.block_table.clamp(min=0)
    return table[:, :-_SPARE_COLUMNS]


def _cache_dtype(inputs: Inputs) -> Any:
    import torch

    return torch.float8_e4m3fn if inputs.is_quantised else None


def _caches(inputs: Inputs) -> list[Tensor]:
    caches = (inputs.k_cache, inputs.v_cache)
    return [engine.tokens_first(cache, inputs.block_table, _cache_dtype(inputs)) for cache in caches]


def _scalar(inputs: Inputs, value: float) -> Tensor:
    return inputs.q.new_ones(()).float() * value


def _sinks(inputs: Inputs) -> Tensor:
    return None if inputs.sinks is None else inputs.sinks.float()


def _unified(callee: Callee, inputs: Inputs) -> Tensor:
    q = inputs.q
    out = engine.output_for(inputs)
    k, v = _caches(inputs)
    segments = callee.options.get("num_par_softmax_segments") or _SEGMENTS
    by_segment = (len(q), q.shape[1], segments)
    padded_dim = 1 << (q.shape[2] - 1).bit_length()
    by_release = {
        "sinks": _sinks(inputs),
        "seq_threshold_3D": _MOST_SPLIT_SEQUENCES,
        "num_par_softmax_segments": segments,
        "softmax_segm_output": engine.unwritten(q, *by_segment, padded_dim, float32=True),
        "softmax_segm_max": engine.unwritten(q, *by_segment, float32=True),
        "softmax_segm_expsum": engine.unwritten(q, *by_segment, float32=True),
    }
    if inputs.is_quantised and callee.takes("kv_quant_mode"):
        by_release["kv_quant_mode"] = sys.modules[callee.function.__module__].KVQuantMode.FP8_PER_TENSOR
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "out": out,
        "cu_seqlens_q": inputs.cu_seqlens_q,
        "max_seqlen_q": int(inputs.cu_seqlens_q.diff().max()),
        "seqused_k": inputs.seq_lens,
        "max_seqlen_k": int(inputs.seq_lens.max()),
        "softmax_scale": inputs.scale,
        "causal": True,
        "window_size": (inputs.window - 1, 0) if inputs.window else (-1, -1),
        "block_table": _table(inputs),
        "softcap": inputs.softcap or 0,
        "q_descale": None,
        "k_descale": _scalar(inputs, inputs.k_scale).expand(len(inputs.seq_lens), k.shape[2]),
        "v_descale": _scalar(inputs, inputs.v_scale).expand(len(inputs.seq_lens), k.shape[2]),
    }
    callee(arguments | by_release, if_taken=by_release)
    return out


def _chunked_prefill(callee: Callee, inputs: Inputs) -> Tensor:
    out = engine.output_for(inputs)
    dtype = _cache_dtype(inputs)
    table = inputs.block_table
    per_16_bytes = 16 if inputs.is_quantised else 16 // inputs.q.element_size()
    key, value = engine.new_rows(inputs)

    def key_layout(blocks: Tensor) -> Tensor:
        return blocks.unflatten(3, (-1, per_16_bytes)).transpose(2, 3)

    arguments = {
        "query": inputs.q,
        "key": key,
        "value": value,
        "output": out,
        "kv_cache_dtype": "fp8" if inputs.is_quantised else "auto",
        "key_cache": engine.repacked(inputs.k_cache, table, key_layout, dtype),
        "value_cache": engine.repacked(inputs.v_cache, table, lambda blocks: blocks.transpose(2, 3), dtype),
        "block_table": _table(inputs),
        "query_start_loc": inputs.cu_seqlens_q,
        "seq_lens": inputs.seq_lens,
        "max_seq_len": int(inputs.seq_lens.max()),
        "max_query_len": int(inputs.cu_seqlens_q.diff().max()),
        "k_scale": _scalar(inputs, inputs.k_scale),
        "v_scale": _scalar(inputs, inputs.v_scale),
        "sliding_window": inputs.window,
        "sm_scale": inputs.scale,
        "sinks": _sinks(inputs),
    }
    callee(arguments, if_taken=["sinks"])
    return out


def _decode(callee: Callee, inputs: Inputs) -> Tensor:
    q = inputs.q
    out = engine.output_for(inputs)
    k, v = _caches(inputs)
    splits = callee.options.get("num_kv_splits", _SEGMENTS)
    by_release = {
        "lse": engine.unwritten(q, *q.shape[:2]),
        "k_scale": _scalar(inputs, inputs.k_scale),
        "v_scale": _scalar(inputs, inputs.v_scale),
        "is_mla": inputs.is_latent,
        "sliding_window": inputs.window,
    }
    arguments = {
        "q": q,
        "k_buffer": k,
        "v_buffer": k[..., : v.shape[3]] if inputs.is_latent else v,
        "o": out,
        "req_to_token": _table(inputs),
        "b_seq_len": inputs.seq_lens,
        "attn_logits": engine.unwritten(q, *q.shape[:2], splits, v.shape[3] + 1, float32=True),
        "num_kv_splits": splits,
        "sm_scale": inputs.scale,
        "page_size": k.shape[1],
        "logit_cap": inputs.softcap or 0.0,
    }
    callee(arguments | by_release, if_taken=by_release)
    return out


def _modules(name: str) -> tuple[str, ...]:
    return f"vllm.v1.attention.ops.{name}", f"vllm.attention.ops.{name}"


PRESETS = {
    "vllm:unified": engine.Preset(
        modules=_modules("triton_unified_attention"),
        function="unified_attention",
        attend=_unified,
        keywords={"window": "window_size", "softcap": "softcap", "sinks": "sinks"}
        | {"k_scale": "k_descale", "v_scale": "v_descale"},
        features=("strided", "big-pool", "padding", "wide-groups"),
        prepare=_prepare,
        odd_blocks_need="seq_threshold_3D",
    ),
    "vllm:chunked-prefill": engine.Preset(
        modules=_modules("chunked_prefill_paged_decode"),
        function="chunked_prefill_paged_decode",
        attend=_chunked_prefill,
        keywords={"window": "sliding_window", "sinks": "sinks", "k_scale": "k_scale", "v_scale": "v_scale"},
        features=("strided", "padding", "wide-groups"),
        features_on_gpus=("big-pool",),  # its strides are annotated as int64, which the interpreter ignores
        prepare=_prepare,
        odd_blocks_need="is_block_table_ptr",
    ),
    "vllm:decode": engine.Preset(
        modules=_modules("triton_decode_attention"),
        function="decode_attention_fwd",
        attend=_decode,
        keywords={"window": "sliding_window", "softcap": "logit_cap", "k_scale": "k_scale", "v_scale": "v_scale"},
        features=("mla", "strided", "big-pool", "wide-groups"),
        prepare=_prepare,
        decodes_only=True,
        head_tile=16,  # vLLM calls it with one KV head only, and it is wrong if a tile spans two
    ),
}
