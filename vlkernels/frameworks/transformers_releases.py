"""Everything that differs between the supported releases of Transformers."""

from collections.abc import Mapping
from typing import Any

import transformers
from packaging.version import Version

OLDEST, NEWEST_TESTED = (5, 5), (5, 27)
CACHE_NAMES = ("cache", "past_key_values")  # of the argument and of the output's field, now and earlier


def release() -> tuple[int, ...]:
    """Return the installed release, as (major, minor)."""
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


# Earlier releases checkpoint around a layer's forward. Later ones do it in the forward, which `patch` replaces.
CHECKPOINTS_IN_FORWARD = "__call__" not in vars(transformers.GradientCheckpointingLayer)


def adds_balance_loss(inputs: Mapping[str, object], has_tower: bool) -> bool:
    """Tell whether the stock model adds it. Before 5.18 a vision model ignores the config's flag."""
    return bool(inputs.get("output_router_logits")) or not has_tower or release() >= (5, 18)


def loss_options(inputs: Mapping[str, Any], since: tuple[int, ...]) -> dict[str, Any]:
    """Return the arguments that the stock model hands to its loss. Before the release `since` it drops them."""
    names = () if release() < since else ("shift_labels", "ignore_index", "num_items_in_batch")
    return {name: inputs[name] for name in names if name in inputs}


def enable_checkpointing(model: transformers.PreTrainedModel, options: dict[str, object]) -> None:
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)(options)


def turn_off_hub_kernels(model: transformers.PreTrainedModel) -> bool:
    """Turn them off, and tell whether they were on. Later releases set them over our forwards at each `train()`."""
    return bool(getattr(model, "use_kernels", False) and hasattr(model, "reset_kernels") and model.reset_kernels())
