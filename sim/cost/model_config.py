"""A served model's shape, from a preset or a Hugging Face `config.json`."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from sim.core.errors import InputError, brief, log, suggest
from sim.cost.shape import Experts, LatentAttention, ModelShape, VisionTower
from sim.io import files
from sim.io.documents import Document

PRESETS = Path(__file__).with_name("presets")
# Decoders with a gated MLP and attention in every layer. Anything else would be priced wrongly.
MODEL_TYPES = """
    llama mistral mixtral qwen2 qwen3 qwen2_moe qwen3_moe qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe
    deepseek_v2 deepseek_v3 kimi_k2 ernie4_5 ernie4_5_moe ernie4_5_vl_moe ernie4_5_moe_vl gemma gemma2
    gemma3_text phi3 glm4 glm4_moe gpt_oss granite olmo2 olmoe internlm2 internlm3 smollm3 seed_oss minimax_m2
""".split()  # noqa: SIM905
_QUANTISED = re.compile(r"[-.](gptq-int8|fp8|awq|gptq|nvfp4|fp4|w?int[48]|w[48]a(?:8|16))\b")


@functools.cache
def model_presets() -> dict[str, Document]:
    return dict(files.read_packaged(PRESETS / "models.yaml"))


def _last_name(name: str) -> str:
    """Without its owner, its folder or the hub's cache around it."""
    return name.partition("/snapshots/")[0].rstrip("/").split("/")[-1].split("--")[-1].lower()


def preset_name(name: str) -> str | None:
    """The preset that `name` means: any case, with or without an owner, or an ending such as -Instruct or -FP8."""

    def stem(text: str) -> str:
        return re.split(rf"-(instruct|v0\.1|paddle|pt)\b|{_QUANTISED.pattern}", text.removeprefix("meta-"))[0]

    return next((preset for preset in model_presets() if stem(preset.lower()) == stem(_last_name(name))), None)


def quantization_in(name: str) -> str | None:
    """What a checkpoint's name says of its weights."""
    if match := _QUANTISED.search(_last_name(name)):
        return "wint8" if match[1] == "gptq-int8" else match[1]
    return None


def load_shape(name: str) -> ModelShape:
    path = Path(name)
    if path.is_absolute():
        path = path / "config.json" if path.is_dir() else path
        label = path.parent.name if path.stem == "config" else path.stem
        return _Config(files.read_mapping(path), str(path)).shape(label)
    if preset := preset_name(name):
        shape = _Config(model_presets()[preset]["config"], preset).shape(preset)
        return replace(shape, quantization=quantization_in(name) or shape.quantization)
    raise InputError(
        f"model: no preset or file is called {brief(name)}. {suggest(name, model_presets())} "
        "A path to a config.json works too."
    )


def choose_model(given: str | None, named: str, source: str, default: str) -> str:
    """The model to simulate, when the scenario has `given` one or not, and another file has `named` one."""
    preset = preset_name(named)
    if given is None:
        if os.path.isfile(os.path.join(named, "config.json")):
            return os.path.abspath(named)
        if preset is None:
            log.warning(
                f"{source}: names {named}, which is no preset, so {default} is simulated. Set model to its config.json."
            )
            return default
    elif preset is None or os.path.isabs(given):
        return given
    elif preset != preset_name(given):
        log.warning(f"{source}: names {named}, and the scenario's model, {given}, is simulated.")
        return given
    elif quantization_in(given):
        return given
    quantization = quantization_in(named)
    return f"{preset}-{quantization}" if quantization else preset


class _Config:
    def __init__(self, values: Document, source: str) -> None:
        self.source, self.top = source, values
        self.values = values | self.mapping(values.get("text_config"))

    @staticmethod
    def mapping(value: Any) -> Document:
        return value if isinstance(value, dict) else {}

    def listed(self, name: str) -> list[Any]:
        return value if isinstance(value := self.values.get(name), list) else []

    def number(self, *names: str, default: int | None = None) -> int:
        """The first of `names` that is set. Of a list, which is by modality, the text's."""
        name = next((name for name in names if self.values.get(name) is not None), names[0])
        value = (self.listed(name) or [self.values.get(name)])[0]
        if value is None and default is not None:
            return default
        if re.fullmatch(r"\d{1,9}(\.0+)?", str(value)):  # another tool may have saved it as 36.0 or "36"
            value = int(float(value))
        if type(value) is not int or not (default is None) <= value <= 2**26:
            raise InputError(
                f"{self.source}: {name} is {brief(value)}. Give a whole number, as in the model's own config.json."
            )
        return value

    def shape(self, name: str) -> ModelShape:
        kind = self.top.get("model_type")
        if kind not in MODEL_TYPES:
            raise InputError(
                f"{self.source}: the architecture {brief(kind)} ({brief(self.top.get('architectures'))}) is not "
                f"modelled. These model types are: {', '.join(MODEL_TYPES)}."
            )
        layers, hidden = self.number("num_hidden_layers"), self.number("hidden_size")
        q_heads = self.number("num_attention_heads")
        if layers > 4096:
            raise InputError(f"{self.source}: num_hidden_layers is over the limit of 4096. Check it.")
        window, window_layers = self.window(kind, layers)
        return ModelShape(
            name=name,
            layers=layers,
            hidden=hidden,
            q_heads=q_heads,
            kv_heads=self.number("num_key_value_heads", default=0) or q_heads,
            head_dim=self.number("head_dim", default=0) or max(1, hidden // q_heads),
            ffn=self.number("intermediate_size"),
            vocab=self.number("vocab_size"),
            context=self.number("max_position_embeddings"),
            tied_head=bool(self.values.get("tie_word_embeddings", kind.startswith("gemma"))),
            experts=self.experts(layers),
            latent=self.latent(),
            window=window,
            window_layers=window_layers,
            vision=self.vision(kind, hidden),
            has_mtp=self.number("num_nextn_predict_layers", default=0) > 0,
            quantization=self.quantization(),
        )

    def window(self, kind: str, layers: int) -> tuple[int, int]:
        window = self.number("sliding_window", default=0)
        if not window or not self.values.get("use_sliding_window", not kind.startswith("qwen")):
            return 0, 0
        if types := self.listed("layer_types"):
            return window, min(layers, types.count("sliding_attention"))
        if kind.startswith("qwen"):
            return window, max(0, layers - self.number("max_window_layers", default=0))
        period = self.number("sliding_window_pattern", default={"gemma2": 2, "gemma3_text": 6}.get(kind, 0))
        return window, layers - layers // period if period else layers

    def experts(self, layers: int) -> Experts | None:
        count = self.number("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", default=0)
        if not count:
            return None
        ffn = self.number("moe_intermediate_size", "intermediate_size")
        first = self.number("first_k_dense_replace", "moe_layer_start_index", default=0)
        period = self.number("decoder_sparse_step", "moe_layer_freq", "moe_layer_interval", default=1) or 1
        sparse = [n for n in range(first, layers) if (n + 1) % period == 0]
        sparse = [n for n in sparse if n not in self.listed("mlp_only_layers")]
        shared = ffn * self.number("n_shared_experts", "moe_num_shared_experts", default=0)
        by_modality = _Config({"ffn": self.listed("moe_intermediate_size")[1:] or None}, self.source)
        return Experts(
            count=count,
            active=min(count, self.number("num_experts_per_tok", "moe_k", "experts_per_token")),
            ffn=ffn,
            shared_ffn=self.number("shared_expert_intermediate_size", default=shared),
            layers=min(layers, self.listed("mlp_layer_types").count("sparse")) or len(sparse),
            vision_ffn=by_modality.number("ffn", default=0),
        )

    def latent(self) -> LatentAttention | None:
        if not self.values.get("kv_lora_rank"):
            return None
        sizes = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        return LatentAttention(self.number("q_lora_rank", default=0), *map(self.number, sizes))

    def vision(self, kind: str, hidden: int) -> VisionTower | None:
        if not (values := self.mapping(self.top.get("vision_config"))):
            return None
        tower = _Config(values, f"{self.source}: vision_config")
        layers, width = tower.number("depth", "num_hidden_layers"), tower.number("embed_dim", "hidden_size")
        ffn = tower.number("intermediate_size", default=4 * width)
        patch = tower.number("patch_size", default=14) or 14
        merged = tower.number("spatial_merge_size", default=2) ** 2
        block = width * (4 * width + (3 if values.get("hidden_act") == "silu" else 2) * ffn)
        # ERNIE resamples in space and in time before it projects; Qwen has one hidden layer.
        merger = merged * width * (merged * width * (5 if kind.startswith("ernie") else 1) + hidden)
        return VisionTower(
            layers=layers,
            full_attention_layers=len(tower.listed("fullatt_block_indexes")) or layers,
            window_patches=(tower.number("window_size", default=0) // patch) ** 2,
            width=width,
            patches_per_token=merged,
            params=layers * block + merger + 3 * patch**2 * width,
        )

    def quantization(self) -> str | None:
        config = self.mapping(self.values.get("quantization_config"))
        for group in self.mapping(config.get("config_groups")).values():  # compressed-tensors
            weights, inputs = (self.mapping(self.mapping(group).get(k)) for k in ("weights", "input_activations"))
            name = f"w{weights.get('num_bits')}a{inputs.get('num_bits', 16)}"
            return "fp8" if name == "w8a8" and weights.get("type") == "float" else name
        if config.get("bits"):
            return f"w{config['bits']}a16"
        method = config.get("quant_algo") or config.get("quant_method")
        return str(method).lower() if method else None
