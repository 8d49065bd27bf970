"""FastDeploy's arguments and variables, which mostly have our names."""

from sim.io.documents import Document
from sim.scenario.dialects.common import spreads_over_every_gpu, tier_keys
from sim.scenario.dialects.vllm import ALWAYS_WRITTEN
from sim.scenario.schema import Engine

_WRITTEN_IF_SET = (
    *("num_gpu_blocks_override", "enable_prefix_caching", "data_parallel_size", "quantization"),
    *("enable_output_caching", "prealloc_dec_block_slot_num_threshold"),
)
_OUR_KV_TYPES = {"block_wise_fp8": "fp8", "float8_e4m3fn": "fp8", "int8": "int8", "int4_zp": "int4"}
_THEIR_KV_TYPES = {"fp8": "block_wise_fp8", "fp8_e4m3": "block_wise_fp8", "int4": "int4_zp"}
_THEIR_WEIGHT_TYPES = {"fp8": "block_wise_fp8", "int8": "w8a8", "int4": "wint4"}


def read(settings: Document, source: str) -> None:
    if isinstance(settings.get("quantization"), dict):
        _read_quantization(settings)
    if settings.get("encoder_cache_size") == -1:
        del settings["encoder_cache_size"]
    elif settings.get("encoder_cache_size") == 0:  # no cache at all
        settings["max_encoder_cache"] = settings.pop("encoder_cache_size")
    settings.pop("speculative_config.mtp_strategy", None)
    if settings.get("speculative_config.method") == "mtp":
        settings.setdefault("speculative_config.num_model_steps", 1)


def _read_quantization(settings: Document) -> None:
    """We have one precision for the weights. A mixed one is taken from the experts, which are most of them."""
    given = dict(settings["quantization"])
    if kv_type := given.pop("kv_cache_quant_type", None):
        dtype = _OUR_KV_TYPES.get(str(kv_type))
        settings["kv_cache_dtype" if dtype else "kv_cache_quant_type"] = dtype or kv_type
    method = given.pop("quantization", None)
    weights = given.get("moe_quant_type") or given.get("dense_quant_type") or method
    settings["quantization"] = weights
    settings |= {f"quantization.{name}": value for name, value in given.items() if value != weights}


def write(engine: Engine) -> Document:
    config = {name: getattr(engine, name) for name in (*ALWAYS_WRITTEN, *engine.changed(*_WRITTEN_IF_SET))}
    if spreads_over_every_gpu(engine):
        config["enable_expert_parallel"] = True
    if engine.kv_offloading_size:
        config["swap_space"] = engine.kv_offloading_size
    if engine.async_scheduling:
        config["enable_overlap_schedule"] = True
    if engine.quantization:
        config["quantization"] = _quantization(engine.quantization, engine.kv_cache_dtype)
    if draft := engine.speculation:
        drafts = draft.num_speculative_tokens
        speculation: Document = {"method": draft.method, "num_speculative_tokens": drafts}
        if draft.method == "mtp":  # it runs one draft forward unless told
            speculation["num_model_steps"] = min(draft.num_model_steps or drafts, drafts)
            if speculation["num_model_steps"] < drafts:
                speculation["mtp_strategy"] = "with_ngram"
        config["speculative_config"] = speculation
    return config


def variables(engine: Engine) -> list[str]:
    """The settings that it takes only from its environment."""
    blocks = [f"FD_ENC_DEC_BLOCK_NUM={engine.enc_dec_block_num}"] if engine.changed("enc_dec_block_num") else []
    return [f"MAX_PREFILL_NUM={engine.max_prefill_batch}", *blocks]


def carried(engine: Engine) -> list[str]:
    keys = [*_WRITTEN_IF_SET, "max_prefill_batch", "enc_dec_block_num", "truncate_outputs", *tier_keys(engine)]
    keys.append("speculative_config.num_model_steps")
    if engine.quantization:
        keys.append("kv_cache_dtype")
    if spreads_over_every_gpu(engine) or engine.expert_parallel_size == engine.data_parallel_size == 1:
        keys.append("expert_parallel_size")
    return keys


def _quantization(weights: str, kv: str) -> str | dict[str, str]:
    """It has no flag for the KV cache's precision but this one."""
    weights = _THEIR_WEIGHT_TYPES.get(weights, weights)
    if kv == "auto":
        return weights
    return {
        "quantization": "mix_quant",
        "dense_quant_type": weights,
        "moe_quant_type": weights,
        "kv_cache_quant_type": _THEIR_KV_TYPES.get(kv, kv),
    }
