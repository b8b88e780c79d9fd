"""Reading `trajectory_logprobs`' arguments as samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from vlkernels.layout.limits import check_token_count
from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import count_tokens, read_integers, read_media
from vlkernels.packing.media_prompts import read_media_prompt
from vlkernels.packing.sample import Sample
from vlkernels.runtime.inputs import check_processor_outputs, read_like, read_positions


def read_trajectories(trajectories: Any, loss_masks: Any, architecture: Architecture) -> list[Sample]:
    check_processor_outputs(trajectories, "trajectories", "trajectory")
    check_token_count(count_tokens([trajectory["input_ids"] for trajectory in trajectories]))
    if not isinstance(loss_masks, Sequence | Tensor | np.ndarray):
        raise TypeError(
            f"loss_masks must be a list with one bool tensor per trajectory, got {type(loss_masks).__name__}"
        )
    if len(loss_masks) != len(trajectories):
        raise ValueError(
            f"got {len(trajectories)} trajectories but {len(loss_masks)} loss masks; pass a list with one for each"
        )
    return [read_trajectory(one, loss_masks[index], index, architecture) for index, one in enumerate(trajectories)]


def read_trajectory(trajectory: Mapping[str, Any], loss_mask: Any, index: int, architecture: Architecture) -> Sample:
    ids = np.atleast_2d(read_integers(trajectory["input_ids"], "input_ids"))
    if ids.shape[:-1] != (1,):
        raise ValueError(
            f"trajectory {index} has input_ids of shape {ids.shape}; call the processor once for each trajectory"
        )
    mask, types = (read_like(ids, trajectory, key) for key in ("attention_mask", "mm_token_type_ids"))
    real = np.arange(ids.size) if mask is None else np.flatnonzero(mask)
    if (np.diff(real) > 1).any():
        raise ValueError(
            f"trajectory {index} has zeros between the ones of its attention_mask; remove those tokens and their pixels"
        )
    scored = _scored(loss_mask, index, ids.size)
    if len(padding := np.setdiff1d(scored, real)):
        raise ValueError(
            f"trajectory {index} scores {len(padding)} padding tokens, the first at token {padding[0]} of {ids.size}; "
            "pad the loss mask with False, on the same side as input_ids"
        )
    positions, _ = read_positions(trajectory, ids.shape, architecture)
    scored, given = np.searchsorted(real, scored), None if positions is None else positions[:, 0, real].T
    if architecture.is_generic:
        images = read_media_prompt(f"trajectory {index}", trajectory, real, scored, given, architecture.vocabulary)
        return Sample(ids[0, real], None, scored, images, (), given)
    images, videos = read_media(trajectory, architecture.geometry)
    return Sample(ids[0, real], None if types is None else types[0, real], scored, images, videos, given)


def _scored(loss_mask: Any, index: int, tokens: int) -> Ints:
    marks = read_integers(loss_mask, f"loss_masks[{index}]")
    if marks.shape not in ((tokens,), (1, tokens)):
        raise ValueError(
            f"loss_masks[{index}] has shape {marks.shape}, but trajectory {index} has {tokens} tokens; give one mark "
            "for each, unshifted, counting every placeholder that the processor made"
        )
    if len(other := marks[(marks != 0) & (marks != 1)]):
        raise ValueError(
            f"loss_masks[{index}] holds {other[0]}, but must be True at each token to score and False elsewhere; "
            "for labels, pass labels != -100"
        )
    return np.flatnonzero(marks)
