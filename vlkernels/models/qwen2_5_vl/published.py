"""Qwen2.5-VL's published sizes, its tower's config, and the rules by which its processor sizes a prompt."""

from dataclasses import replace
from functools import partial

from vlkernels.models.config_json import ConfigSection
from vlkernels.models.qwen2.published import DECODERS, find_among, read_decoder
from vlkernels.models.sizes import ModelSizes, ProcessorRules, Published, Size, TowerSizes, rounded_size

_MAX_ASPECT = 200
_FULL_BLOCKS, _WINDOW_PIXELS = 4, 112  # the other blocks attend in windows of that side
_MARKS = 2  # the vision start and end, around an image or a whole video
_PIXELS = 3136, 12_845_056  # the least and the most of an image or a frame


def _resized(source: Size, side: int, frames: int, min_pixels: int, max_pixels: int) -> Size:
    """Keep the proportions, in whole tokens of `side` pixels. The bounds are on each frame."""
    if max(source) > _MAX_ASPECT * min(source):
        raise ValueError(f"the processor refuses frames over {_MAX_ASPECT} times as long as wide; check --resolution")
    return rounded_size(source, side, min(min_pixels, max_pixels), max_pixels)


_PROCESSOR = ProcessorRules(*_PIXELS, *_PIXELS, 2.0, _MARKS, lambda *_: _MARKS, _resized, bounds_each_frame=True)
_LINEAR_MODULES = ("qkv", "attn.proj", "gate_proj", "up_proj", "down_proj", "mlp.0", "mlp.2")
_TOWER = TowerSizes(
    32,
    1280,
    3420,
    0,
    0,
    14,
    2,
    2,
    _PROCESSOR,
    _LINEAR_MODULES,
    splits_under_bridge=False,
    mlp_matrices=3,
    full_blocks=_FULL_BLOCKS,
    window_patches=(_WINDOW_PIXELS // 14) ** 2,
)
_TOWER_MLP_WIDTHS = {"3B": 3420, "7B": 3420, "32B": 3456, "72B": 3456}
_MODELS = {
    f"Qwen2.5-VL-{size}": replace(
        DECODERS[size], name=f"Qwen/Qwen2.5-VL-{size}-Instruct", context=128_000, tower=replace(_TOWER, mlp_width=width)
    )
    for size, width in _TOWER_MLP_WIDTHS.items()
}


def _read_config(config: ConfigSection) -> ModelSizes:
    """The hub's configs have the decoder's fields at the top level, and those saved since in `text_config`."""
    text = config.section("text_config") if config.get("text_config") else config
    vision = config.section("vision_config")
    tower = replace(
        _TOWER,
        depth=vision.size("depth", _TOWER.depth),
        width=vision.size("hidden_size"),
        mlp_width=vision.size("intermediate_size", _TOWER.mlp_width),
        patch=vision.size("patch_size", _TOWER.patch),
        merge=vision.size("spatial_merge_size", _TOWER.merge),
        pair=vision.size("temporal_patch_size", _TOWER.pair),
    )
    if not isinstance(full := vision.get("fullatt_block_indexes"), list | None):
        raise vision.wrong("fullatt_block_indexes", "a list of blocks")
    full_blocks = min(tower.depth, _FULL_BLOCKS if full is None else len(full))
    window = (vision.size("window_size", _WINDOW_PIXELS) // tower.patch) ** 2
    return replace(read_decoder(config, text), tower=replace(tower, full_blocks=full_blocks, window_patches=window))


PUBLISHED = Published(_MODELS, partial(find_among, _MODELS), _read_config)
