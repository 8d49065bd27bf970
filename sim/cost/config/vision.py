"""The vision tower: a transformer over patches, and the projection that makes tokens of them."""

import math

from sim.cost.config.fields import Fields
from sim.cost.shape import VisionTower


def vision_tower(config: Fields) -> VisionTower | None:
    values = config.get("vision_config")
    if not isinstance(values, dict) or not values:
        return None
    tower = Fields(values, f"{config.source}: vision_config")
    layers = tower.number("depth", "num_hidden_layers", "vt_num_hidden_layers")
    width = tower.number("embed_dim", "hidden_size", "vt_hidden_size")
    ffn_field = str(config.get("vision_ffn_field") or "intermediate_size")
    ffn = tower.number(ffn_field, "vt_intermediate_size", default=4 * width)
    patch = tower.number("patch_size", default=14) or 14
    is_gated = config.switch("gated_vision_mlp") or tower.get("hidden_act") == "silu"
    block = width * (4 * tower.number("qkv_hidden_size", default=width) + (3 if is_gated else 2) * ffn)

    hidden = config.number("hidden_size")
    if pooled := _pooled_patches(config, tower, patch):
        patches = pooled
        projector = width * hidden
    else:  # neighbouring patches are joined, and pass through an MLP
        patches = _joined_patches(config, tower)
        joined = patches * width
        projectors = 1 + len(tower.listed("deepstack_visual_indexes"))
        projector = projectors * joined * (joined * config.number("vision_projector_layers", default=1) + hidden)
    return VisionTower(
        layers=layers,
        full_attention_layers=len(tower.listed("fullatt_block_indexes")) or layers,
        window_patches=(tower.number("window_size", default=0) // patch) ** 2,
        width=width,
        patches_per_token=patches,
        params=layers * block + projector + 3 * patch**2 * width,
    )


def _pooled_patches(config: Fields, tower: Fields, patch: int) -> int:
    if tokens := config.number("mm_tokens_per_image", default=0):
        return max(1, (tower.number("image_size", default=224) // patch) ** 2 // tokens)
    return tower.number("pooling_kernel_size", default=0) ** 2


def _joined_patches(config: Fields, tower: Fields) -> int:
    if kernel := tower.listed("merge_kernel_size"):
        return math.prod(tower.whole("merge_kernel_size", side, 1) for side in kernel[:2])
    side = tower.number("spatial_merge_size", default=config.number("spatial_merge_size", default=2))
    return max(1, side) ** 2
