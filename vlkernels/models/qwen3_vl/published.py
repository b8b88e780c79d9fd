"""Qwen3-VL's published sizes, its tower's config, and the rules by which its processor sizes a prompt."""

import math
from dataclasses import replace
from functools import partial

from vlkernels.models.config_json import ConfigSection
from vlkernels.models.qwen3.published import DECODERS, decoder, find_among, read_decoder
from vlkernels.models.sizes import ModelSizes, ProcessorRules, Published, Size, TowerSizes, rounded_size

_MAX_ASPECT = 200
_PAIR_MARKS = 8  # "<", a digit, ".", a digit, " seconds", ">", and the vision start and end


def _resized(source: Size, side: int, frames: int, min_pixels: int, max_pixels: int) -> Size:
    """Keep the proportions, in whole tokens of `side` pixels. The bounds are on all the frames together."""
    if min(source) < side:
        scale = side / min(source)
        source = int(source[0] * scale), int(source[1] * scale)
    if max(source) > _MAX_ASPECT * min(source):
        raise ValueError(f"the processor refuses frames over {_MAX_ASPECT} times as long as wide; check --resolution")
    return rounded_size(source, side, min(min_pixels, max_pixels), max_pixels, frames)


def _video_marks(pairs: int, frames_per_pair: int, fps: float) -> int:
    """Each pair is dated by the mean time of its frames, and each digit is a token."""
    step, middle = frames_per_pair / fps, (frames_per_pair - 1) / 2 / fps
    firsts = (math.ceil((10**digits - 0.05 - middle) / step) for digits in range(1, 7))  # with one digit more
    return pairs * _PAIR_MARKS + sum(max(0, pairs - max(0, first)) for first in firsts)


_PROCESSOR = ProcessorRules(4096, 25_165_824, 65_536, 16_777_216, 2.0, 2, _video_marks, _resized)
_LINEAR_MODULES = ("qkv", "attn.proj", "linear_fc1", "linear_fc2")
SMALL_TOWER = TowerSizes(24, 1024, 4096, 3, 2304, 16, 2, 2, _PROCESSOR, _LINEAR_MODULES)
LARGE_TOWER = replace(SMALL_TOWER, depth=27, width=1152, mlp_width=4304)
_SIZES = {
    "2B": decoder(28, 2048, 16, 8, 6144, tower=SMALL_TOWER, tied=True),
    "4B": decoder(36, 2560, 32, 8, 9728, tower=SMALL_TOWER, tied=True),
    **{size: replace(model, tower=LARGE_TOWER) for size, model in DECODERS.items()},
    "235B-A22B": decoder(94, 4096, 64, 4, 1536, tower=LARGE_TOWER, experts=128, experts_per_token=8),
}
_MODELS = {f"Qwen3-VL-{size}": replace(model, name=f"Qwen/Qwen3-VL-{size}-Instruct") for size, model in _SIZES.items()}


def read_with_tower(config: ConfigSection, has_deepstack: bool = True) -> ModelSizes:
    model, vision = read_decoder(config, config.section("text_config")), config.section("vision_config")
    if not isinstance(levels := vision.get("deepstack_visual_indexes") if has_deepstack else [], list):
        raise vision.wrong("deepstack_visual_indexes", "a list of blocks")
    tower = replace(
        SMALL_TOWER,
        depth=vision.size("depth"),
        width=vision.size("hidden_size"),
        mlp_width=vision.size("intermediate_size"),
        deepstack=len(levels),
        positions=vision.size("num_position_embeddings", SMALL_TOWER.positions),
        patch=vision.size("patch_size", SMALL_TOWER.patch),
        merge=vision.size("spatial_merge_size", SMALL_TOWER.merge),
        pair=vision.size("temporal_patch_size", SMALL_TOWER.pair),
    )
    return replace(model, tower=tower)


PUBLISHED = Published(_MODELS, partial(find_among, _MODELS, implied_prefix="qwen3vl"), read_with_tower)  # as in "8B"
