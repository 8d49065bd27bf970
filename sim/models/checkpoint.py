"""Llama- and Qwen-style safetensors checkpoints, from a folder or the Hugging Face hub. Needs no torch."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sim.core import limits
from sim.core.errors import InputError, brief
from sim.cost.model_config import load_shape
from sim.io import markup
from sim.io.documents import Document
from sim.models.weights import Layer, Model
from sim_kernels.arrays import Floats

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


@functools.lru_cache(maxsize=1)
def load_checkpoint(name: str) -> Model:
    try:
        import ml_dtypes  # noqa: F401 - teaches numpy bfloat16
        from safetensors import safe_open
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError(
            "numerics.model: checkpoints need the `checkpoints` extra. Run: pip install 'mixstep[checkpoints]'"
        ) from None
    folder = _fetch(name, "config.json").parent
    config = markup.read_mapping(folder / "config.json")
    _refuse_unsupported(config, name)
    shape = load_shape(str(folder))
    if any(0 < cache.window < shape.context for cache in shape.caches):
        raise InputError(f"numerics.model: {name} uses a sliding window, which the kernels lack. Use another.")
    attention = shape.groups[0].layer.mixers[0]
    mlp = shape.groups[0].layer.mlp
    assert mlp is not None
    if 4 * shape.params > limits.NUMERIC_BYTES:
        raise InputError(
            f"numerics.model: {name} takes {4 * shape.params / 2**30:.0f} GiB in float32, over the limit of "
            f"{limits.NUMERIC_BYTES >> 30} GiB. Use a smaller one; `model` still sets the timing."
        )
    if not Path(name).is_absolute():
        _fetch_weights(name)
    shards = sorted(folder.glob("*.safetensors"))
    if not shards or not (folder / "tokenizer.json").exists():
        raise InputError(f"numerics.model: {name} needs *.safetensors and tokenizer.json. Save it in that form.")
    with ExitStack() as stack:
        try:
            tokenizer = _for_whole_prompts(Tokenizer.from_file(str(folder / "tokenizer.json")))
            tensors = _Tensors(name, [stack.enter_context(safe_open(shard, "np")) for shard in shards])
        except Exception as error:  # both libraries raise plain exceptions
            raise InputError(f"numerics.model: {name} cannot be read ({error}). Fetch it again.") from None
        embedding = tensors.take("model.embed_tokens.weight", shape.vocab, shape.hidden)
        tied = shape.tied_head and "lm_head.weight" not in tensors.left
        sizes = (shape.hidden, attention.heads, attention.caches[0].heads, attention.head_dim, mlp.ffn)
        model = Model(
            name=Path(name).name if Path(name).is_absolute() else name,
            embedding=embedding,
            layers=[tensors.layer(f"model.layers.{n}.", *sizes) for n in range(shape.layers)],
            final_norm=tensors.take("model.norm.weight", shape.hidden),
            head=(embedding if tied else tensors.take("lm_head.weight", shape.vocab, shape.hidden)).T,
            eps=float(config.get("rms_norm_eps", 1e-6)),
            inv_freq=_inv_freq(config, attention.head_dim),
            rope_axes=np.zeros(attention.head_dim // 2, np.int64),
            encode=lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
            decode=lambda tokens: tokenizer.decode(list(tokens), skip_special_tokens=False),
        )
    if unused := [tensor for tensor in tensors.left if "rotary_emb" not in tensor]:
        raise InputError(f"numerics.model: {name} has weights that the kernels lack, such as {unused[0]}.")
    return model


def load_tokenizer(name: str) -> Callable[[str], Sequence[int]]:
    """Of a folder, a `tokenizer.json` or a model on the hub."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError("--tokenizer needs the tokenizers package. Run: pip install tokenizers") from None
    try:
        path = Path(name) if Path(name).is_file() else _fetch(name, "tokenizer.json")
        tokenizer = _for_whole_prompts(Tokenizer.from_file(str(path)))
    except Exception:  # the library raises plain exceptions
        raise InputError(
            f"--tokenizer {brief(name)}: cannot be read. Give a tokenizer.json, its folder or a hub name."
        ) from None
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def _for_whole_prompts(tokenizer: Any) -> Any:
    """The tokenizer without truncation or padding. Both APIs are in use, since transformers pins the older one."""
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer.truncation = None
        tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _fetch(name: str, file: str) -> Path:
    """By name, as transformers does, since not every mirror of the hub can list a repository."""
    if Path(name).is_absolute():
        return Path(name, file)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # the hub's errors share no base
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"numerics.model: {brief(name)} is not a folder, and the hub did not give its {file} ({reason}). "
            "Give embedded, embedded-hybrid, a checkpoint's folder or its hub name."
        ) from None


def _fetch_weights(name: str) -> None:
    _fetch(name, "tokenizer.json")
    try:
        index = _fetch(name, "model.safetensors.index.json")
    except InputError:  # only a checkpoint of several shards has one
        _fetch(name, "model.safetensors")
        return
    for shard in sorted(set(markup.read_mapping(index).get("weight_map", {}).values())):
        _fetch(name, shard)


def _rope(config: Document) -> Document:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    defaults = {"rope_theta": config.get("rope_theta", 1e4), "rope_type": given.get("type", "default")}
    return defaults | {"partial_rotary_factor": config.get("partial_rotary_factor", 1), **given}


def _refuse_unsupported(config: Document, name: str) -> None:
    rope = _rope(config)
    features = {
        f"the architecture {config.get('model_type')!r}": config.get("model_type") not in _MODEL_TYPES,
        "quantised weights": config.get("quantization_config"),
        f"the activation {config.get('hidden_act')!r}": config.get("hidden_act", "silu") not in ("silu", "swish"),
        f"{rope['rope_type']} RoPE scaling": rope["rope_type"] not in ("default", "linear", "llama3"),
        "partial rotary embedding": rope["partial_rotary_factor"] != 1,
        "interleaved RoPE": config.get("rope_interleaved"),
    }
    if feature := next((feature for feature, used in features.items() if used), None):
        raise InputError(
            f"numerics.model: {name} uses {feature}, which the kernels lack. "
            f"Use a plain {', '.join(_MODEL_TYPES)} checkpoint."
        )


def _inv_freq(config: Document, head_dim: int) -> NDArray[np.float64]:
    rope = _rope(config)
    plain = float(rope["rope_theta"]) ** (-np.arange(0, head_dim, 2) / head_dim)
    kept: Any = 1 if rope["rope_type"] == "default" else 0  # the share of each frequency that is not scaled
    if rope["rope_type"] == "llama3":  # slow rotations are stretched, fast ones kept, and the rest blended
        turns = plain * rope["original_max_position_embeddings"] / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(plain * (kept + (1 - kept) / rope.get("factor", 1)), np.float64)


class _Tensors:
    def __init__(self, name: str, shards: list[Any]) -> None:
        self.name = name
        self.left = {tensor: shard for shard in shards for tensor in shard.keys()}  # noqa: SIM118

    def take(self, tensor: str, *shape: int) -> Floats:
        if tensor not in self.left:
            raise InputError(f"numerics.model: {self.name} lacks {tensor}. Fetch all of its shards.")
        shard = self.left.pop(tensor)
        found = shard.get_slice(tensor)
        if tuple(found.get_shape()) != shape or found.get_dtype() not in ("F32", "F16", "BF16", "F64"):
            raise InputError(
                f"numerics.model: {tensor} of {self.name} is {found.get_dtype()} {found.get_shape()}, and its "
                f"config.json means floats {list(shape)}. Use an unquantised checkpoint with its own config."
            )
        return np.asarray(shard.get_tensor(tensor), np.float32)

    def layer(self, prefix: str, hidden: int, q_heads: int, kv_heads: int, head_dim: int, ffn: int) -> Layer:
        attention = f"{prefix}self_attn."
        heads = {"q": q_heads, "k": kv_heads, "v": kv_heads}
        bias = norm = None
        if f"{attention}q_proj.bias" in self.left:
            bias = np.concatenate([self.take(f"{attention}{p}_proj.bias", n * head_dim) for p, n in heads.items()])
        if f"{attention}q_norm.weight" in self.left:
            norm = np.vstack([np.tile(self.take(f"{attention}{p}_norm.weight", head_dim), (heads[p], 1)) for p in "qk"])
        qkv = [self.take(f"{attention}{p}_proj.weight", n * head_dim, hidden) for p, n in heads.items()]
        return Layer(
            attention_norm=self.take(f"{prefix}input_layernorm.weight", hidden),
            qkv=np.vstack(qkv).T,
            out=self.take(f"{attention}o_proj.weight", hidden, q_heads * head_dim).T,
            mlp_norm=self.take(f"{prefix}post_attention_layernorm.weight", hidden),
            gate_up=np.vstack([self.take(f"{prefix}mlp.{p}_proj.weight", ffn, hidden) for p in ("gate", "up")]).T,
            down=self.take(f"{prefix}mlp.down_proj.weight", hidden, ffn).T,
            qkv_bias=bias,
            qk_norm=norm,
        )
