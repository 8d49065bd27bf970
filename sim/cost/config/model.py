"""A whole model: its family's defaults, its layers in groups, and the fields that we do not understand."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from sim.core.errors import brief
from sim.cost.config.attention import attention, sharing_kv
from sim.cost.config.fields import Fields
from sim.cost.config.layer_kinds import expert_layers, layer_kinds
from sim.cost.config.mlp import dense_mlp, expert_count, expert_mlp
from sim.cost.config.per_layer import fields_by_layer
from sim.cost.config.quantization import read_quantization
from sim.cost.config.recurrent import recurrent
from sim.cost.config.vision import vision_tower
from sim.cost.shape import Layer, LayerGroup, Matrix, Mixer, Mlp, ModelShape
from sim.io import markup
from sim.io.documents import Document

_GENERATES_TEXT = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_SCORES_TEXT = ("Classification", "RewardModel", "ForQuestionAnswering", "ForEmbedding", "ForRetrieval")
_DRAFT_HEADS = ("eagle", "dflash", "medusa", "speculator", "assistant")
_TOKEN_FIELDS = ("token_id", "token_ids", "token_index")
_TEXT_SECTIONS = ("text_config", "language_config", "llm_config")


@functools.cache
def _families_file() -> Document:
    return dict(markup.read_packaged(Path(__file__).with_name("families.yaml")))


def _family(model_type: Any) -> Document | None:
    families: dict[str, Document] = _families_file()["families"]
    return families.get(str(model_type), families.get(str(model_type).removesuffix("_text")))


def read_model(name: str, values: Document, source: str, quantization_file: Path | None = None) -> ModelShape:
    """`quantization_file`, such as a checkpoint's `hf_quant_config.json`, overrides `quantization_config`."""
    text: Document = next((values[key] for key in _TEXT_SECTIONS if isinstance(values.get(key), dict)), {})
    outer = _family(values.get("model_type"))
    inner = _family(text.get("model_type"))
    is_known = (inner if "model_type" in text else outer) is not None
    model_type = text.get("model_type") or values.get("model_type")
    defaults = (outer or {}) | (inner or {})
    config = Fields(defaults | values | text | _outer_fields(values), f"{source} ({brief(model_type)})")
    # Marked as read, so that they are never reported as not modelled.
    config.get(*_TEXT_SECTIONS, *(name for name in defaults if name not in values and name not in text))
    _refuse_other_tasks(config, values, is_known, has_text_section=bool(text))

    hidden = config.number("hidden_size")
    vocab = config.number("vocab_size")
    context = config.number("max_position_embeddings", "model_max_length", "seq_length")
    layers = _layers(config)
    per_layer_inputs = len(layers) * config.number("hidden_size_per_layer_input", default=0)
    per_layer_vocab = config.number("vocab_size_per_layer_input", default=vocab)
    last_attention = next((mixer for layer in reversed(layers) for mixer in layer.mixers if mixer.caches), None)
    if last_attention is None:
        raise config.error("a model with no attention layer is not modelled. Hybrids of attention and Mamba are.")
    mlps = [layer.mlp for layer in layers if layer.mlp]
    has_experts = any(mlp.experts for mlp in mlps)
    shape = ModelShape(
        name=name,
        hidden=hidden,
        vocab=vocab,
        context=context,
        groups=_grouped(layers),
        tied_head=config.switch("tie_word_embeddings"),
        embedding_params=vocab * hidden + per_layer_inputs * (per_layer_vocab + hidden),
        rope_values=_rope_values(config, context, last_attention),
        mtp_layer=Layer((last_attention,), mlps[-1] if mlps else None),
        eagle_layer=Layer((last_attention,), dense_mlp(config) if config.get("intermediate_size") else None),
        has_mtp=config.number("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", default=0) > 0,
        vision=vision_tower(config),
        quantization=read_quantization(config, quantization_file, has_experts),
    )
    return replace(shape, notes=_not_understood(config, name, model_type, is_known))


def _outer_fields(values: Document) -> Document:
    """The fields of a multimodal model that override its text section's."""
    names = ("tie_word_embeddings", "quantization_config")
    return {name: values[name] for name in names if values.get(name) is not None}


def _refuse_other_tasks(config: Fields, values: Document, is_known: bool, has_text_section: bool) -> None:
    """Embedding models, reward models and draft heads have the fields of their family's decoder."""
    classes = values.get("architectures")
    classes = [str(name) for name in classes] if isinstance(classes, list) else []
    may_have_any_name = is_known and (has_text_section or not classes)
    is_decoder = may_have_any_name or any(name.endswith(_GENERATES_TEXT) for name in classes)
    scores_text = any(name.endswith(_SCORES_TEXT) for name in classes)
    has_draft_name = any(mark in name.lower() for name in classes for mark in _DRAFT_HEADS)
    is_draft_head = has_draft_name and not config.get("vision_config")  # a vision model is called Eagle too
    if config.get("is_encoder_decoder") or scores_text or is_draft_head or not is_decoder:
        raise config.error(
            f"the architecture {brief(classes or values.get('model_type'))} is not modelled. "
            "Give the config.json of a decoder that generates text."
        )


def _layers(config: Fields) -> list[Layer]:
    kinds = layer_kinds(config)
    count = len(kinds)
    has_one_block_each = bool({"dense", "moe"} & set(kinds))
    with_experts = expert_layers(config, count) if expert_count(config) else set()
    first_sharing = count - config.number("num_kv_shared_layers", default=0)
    sharing_mlp_scale = 2 if config.switch("use_double_wide_mlp") else 1
    by_layer = fields_by_layer(config, count)
    other = _other_matrices(config)

    def layer(index: int, kind: str) -> Layer:
        fields = by_layer[index]
        mixers: list[Mixer] = []
        if kind not in ("recurrent", "dense", "moe") and not fields.switch("without_attention"):
            mixer = attention(fields, kind, index)
            mixers.append(sharing_kv(mixer) if index >= first_sharing else mixer)
        if kind in ("recurrent", "parallel"):
            mixers.append(recurrent(fields))
        mlp: Mlp | None = None
        if kind == "moe" or (index in with_experts and not has_one_block_each):
            mlp = expert_mlp(fields)
        elif kind == "dense" or not (has_one_block_each or fields.switch("without_mlp")):
            mlp = dense_mlp(fields, sharing_mlp_scale if index >= first_sharing else 1)
        return Layer(tuple(mixers), mlp, other)

    return [layer(index, kind) for index, kind in enumerate(kinds)]


def _other_matrices(config: Fields) -> tuple[Matrix, ...]:
    """Each layer's own input embedding, and the mixing of several residual streams."""
    hidden = config.number("hidden_size")
    streams = config.number("hc_mult", default=0)
    params = 2 * hidden * (config.number("hidden_size_per_layer_input", default=0) + streams**2 * (2 + streams))
    return (Matrix(("other",), params, parts=1, quantizable=False),) if params else ()


def _grouped(layers: list[Layer]) -> tuple[LayerGroup, ...]:
    indices: dict[Layer, list[int]] = {}
    for index, layer in enumerate(layers):
        indices.setdefault(layer, []).append(index)
    return tuple(LayerGroup(layer, tuple(same)) for layer, same in indices.items())


def _rope_values(config: Fields, context: int, mixer: Mixer) -> int:
    if config.switch("mla_use_nope"):
        return 0
    scaling = config.get("rope_scaling", "rope_parameters")
    if isinstance(scaling, dict):  # it may be given for each type of layer
        scaling = scaling.get("full_attention", scaling)
    is_linear = isinstance(scaling, dict) and scaling.get("rope_type", scaling.get("type")) == "linear"
    factor = scaling.get("factor") if is_linear else 1  # linear scaling adds positions beyond the context
    positions = context * (int(factor) if isinstance(factor, int | float) and 1 <= factor <= 1024 else 1)
    return positions * (config.number("qk_rope_head_dim", "rotary_dim", default=0) or mixer.head_dim)


def _not_understood(config: Fields, name: str, model_type: Any, is_known: bool) -> tuple[str, ...]:
    """Unknown fields get a note in a known family. In a new family they are an error: they may change its design."""
    no_cost = set(_families_file()["no_cost"].split())
    unknown = [field for field in config.unread() if field not in no_cost and not field.endswith(_TOKEN_FIELDS)]
    if not is_known and config.get("hidden_act") not in (None, "silu", "swiglu", "relu2"):
        unknown.append("hidden_act")  # the MLP may have no gate
    listed = ", ".join(unknown[:20])
    if is_known:
        return (f"Not modelled in {name}'s config, so its cost may differ: {listed}.",) if unknown else ()
    if unknown:
        raise config.error(
            f"this family is new to mixstep, and these fields are not modelled: {listed}. "
            "If they do not change the model's size or work, remove them from a copy of the file."
        )
    return (f"{name} is of a family that is new to mixstep ({brief(model_type)}). It is read from its fields alone.",)
