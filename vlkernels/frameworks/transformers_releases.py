"""Everything that differs between the supported releases of Transformers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from packaging.version import Version
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from vlkernels.layout.transfers import to_device

OLDEST, NEWEST_TESTED = (5, 5), (5, 27)
CACHE_NAMES = ("cache", "past_key_values")  # of the argument and of the output's field, now and earlier


def release() -> tuple[int, ...]:
    """The installed one, as (major, minor)."""
    return Version(transformers.__version__).release[:2]


def check_transformers() -> None:
    if release() < OLDEST:
        raise ValueError(
            f"vlkernels needs transformers {OLDEST[0]}.{OLDEST[1]} or later, but {transformers.__version__} is "
            "installed; run pip install -U transformers"
        )


def untested_warning() -> str | None:
    if release() <= NEWEST_TESTED:
        return None
    return (
        f"transformers {transformers.__version__} is newer than {NEWEST_TESTED[0]}.{NEWEST_TESTED[1]}, the newest that "
        "was tested; run `vlkernels demo` to compare it with the stock model"
    )


# Earlier releases checkpoint around a layer's forward. Later ones do it in the forward, which the driver replaces.
CHECKPOINTS_IN_FORWARD = "__call__" not in vars(transformers.GradientCheckpointingLayer)


def adds_balance_loss(inputs: Mapping[str, Any], has_tower: bool) -> bool:
    """Before 5.18 a stock vision model adds it only on the argument, not on the config's flag."""
    return bool(inputs.get("output_router_logits")) or not has_tower or release() >= (5, 18)


def loss_options(inputs: Mapping[str, Any], has_tower: bool) -> dict[str, Any]:
    """The arguments that the stock model hands to its loss. Before 5.17 a vision model drops them."""
    names = () if has_tower and release() < (5, 17) else ("shift_labels", "ignore_index", "num_items_in_batch")
    return {name: inputs[name] for name in names if name in inputs}


def uncapped_frames() -> dict[str, bool]:
    """The video processor's option that leaves a frame's size to the clip's budget, as it always was before."""
    known = transformers.Qwen3VLVideoProcessor.valid_kwargs.__annotations__
    return {"cap_pixels_per_frame": False} if "cap_pixels_per_frame" in known else {}


def enable_checkpointing(model: Any, options: dict[str, Any]) -> None:
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)(options)


def turn_off_hub_kernels(model: Any) -> bool:
    """Whether they were on. Later releases set them anew at each `train()`, over any forward that has been replaced."""
    return bool(getattr(model, "use_kernels", False) and hasattr(model, "reset_kernels") and model.reset_kernels())


def position_interpolation(visual: Any, rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """[patches, corners] twice: the rows of the tower's learned position table that each patch mixes, and how much."""
    side, merge = visual.num_grid_per_side, visual.spatial_merge_size
    if hasattr(visual, "interpolation_mode"):
        from transformers.vision_utils import get_vision_interpolation_indices_and_weights as interpolation

        how = visual.interpolation_mode, visual.interpolation_align_corners
        with unset_fake_temporarily(), torch.device("cpu"):
            corners, weights = (x.numpy() for x in interpolation(torch.tensor([[1, rows, columns]]), side, *how, merge))
    else:  # always bilinear, with aligned corners
        places = _patch_places(rows, columns, merge) * (side - 1) / np.maximum([rows - 1, columns - 1], 1)
        steps = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
        neighbours = places.astype(np.int64)[:, None] + steps
        corners = np.minimum(neighbours, side - 1) @ [side, 1]
        weights = (1 - abs(neighbours - places[:, None])).prod(axis=2).astype(np.float32)
    return to_device(corners, device), to_device(weights, device)


def tower_rotation(visual: Any, rows: int, columns: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """[patches, head size] cosines and sines."""
    places = to_device(_patch_places(rows, columns, visual.spatial_merge_size), like.device)
    rotary = visual.rotary_emb if hasattr(visual, "rotary_emb") else visual.rotary_pos_emb
    if hasattr(rotary, "config"):
        return rotary(like, places)
    angles = (places[..., None] * rotary.inv_freq.float()).flatten(1).repeat(1, 2)  # earlier, the tower did this
    return angles.cos(), angles.sin()


def _patch_places(rows: int, columns: int, merge: int) -> Any:
    """[patches, 2] the row and column of each, in the processor's order: by merge block."""
    places = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
    return places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
