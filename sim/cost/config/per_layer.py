"""Fields that differ from layer to layer."""

from sim.cost.config.fields import Fields
from sim.io.documents import Document

_FFN_MULTIPLE = 256


def fields_by_layer(config: Fields, layers: int) -> list[Fields]:
    """The config as each layer has it."""
    listed = config.get("per_layer_config")
    by_index = {str(key).lstrip("0"): value for key, value in listed.items()} if isinstance(listed, dict) else {}
    heads = config.by_layer(layers, "num_attention_heads_per_layer")
    blocks = config.by_layer(layers, "block_configs")

    def own(index: int) -> Document:
        values = by_index.get(str(index).lstrip("0"))
        values = dict(values) if isinstance(values, dict) else {}
        if heads:
            values["num_attention_heads"] = heads[index]
        if blocks:
            block = Fields({"block": blocks[index]}, f"{config.source}: block_configs").section("block")
            values |= _searched_block(block, config)
        return values

    return [config.with_values(own(index)) for index in range(layers)]


def _searched_block(block: Fields, config: Fields) -> Document:
    """A layer that an architecture search has cut down, as in Llama-Nemotron."""
    attention = block.section("attention")
    mlp = block.section("ffn")
    values: Document = {"without_attention": attention.switch("no_op"), "without_mlp": mlp.switch("no_op")}
    if not values["without_attention"]:
        heads = config.number("num_attention_heads")
        values["num_key_value_heads"] = heads // attention.number("n_heads_in_group")
    if not values["without_mlp"]:
        values["intermediate_size"] = _ffn(mlp, config.number("hidden_size"))
    if unknown := block.unread():
        raise block.error(f"these fields are not modelled: {', '.join(unknown)}. Give a model without them.")
    return values


def _ffn(mlp: Fields, hidden: int) -> int:
    scale = mlp.get("ffn_mult")
    if isinstance(scale, int | float) and 0 < scale < 1024:
        return -(-int(2 * scale * hidden / 3) // _FFN_MULTIPLE) * _FFN_MULTIPLE
    return mlp.number("intermediate_size")
