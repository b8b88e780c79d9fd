"""From verl's batch to samples, and from their log-probs to the model output that its losses take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu

from vlkernels.layout.spans import Ints, offsets_of
from vlkernels.layout.transfers import to_device
from vlkernels.packing.sample import Sample
from vlkernels.training.packs import Scores
from vlkernels.training.store import SampleStore


class ScoredTokens(NamedTuple):
    """A sequence's length, and the indexes of its scored tokens."""

    tokens: int
    scored: Ints


def read_samples(data: TensorDict, store: SampleStore, with_positions: bool) -> list[Sample]:
    ids = _split(data["input_ids"])
    media = media_of(data) or [None] * len(ids)
    if not with_positions:  # the engine that makes its own tells the model nothing of a video's pace
        media = [row and {name: row[name] for name in row if name != "second_per_grid_ts"} for row in media]
    uids: Sequence[str | None] = [str(uid) for uid in _column(data, "uid")] or [None] * len(ids)
    positions = _positions(data["position_ids"], ids) if with_positions else [None] * len(ids)
    rows = zip(ids, _loss_masks(data, ids), media, positions, uids, strict=True)
    return [store.read(row, marks, clips, positions=places, group=uid) for row, marks, clips, places, uid in rows]


def media_of(data: TensorDict) -> list[Any]:
    """Return each row's processor output. The list is empty for a batch of a text model."""
    return _column(data, "multi_modal_inputs")


def model_output(rows: Sequence[ScoredTokens], scores: Scores) -> dict[str, Tensor]:
    """Make jagged tensors with a value for every token: a log-prob at the token that predicts it, and else zero."""
    offsets = offsets_of(np.array([row.tokens for row in rows]))
    places = np.concatenate([start + row.scored - 1 for start, row in zip(offsets, rows, strict=False)])
    flat = torch.cat(scores.rows)
    bounds, index = to_device(offsets, flat.device), to_device(places, flat.device)
    return {
        name: torch.nested.nested_tensor_from_jagged(flat.new_zeros(offsets[-1]).index_put((index,), column), bounds)
        for name, column in zip(("log_probs", "entropy"), flat.unbind(1), strict=False)
    }


def _column(data: TensorDict, name: str) -> list[Any]:
    values = tu.get(data, name, [])
    return values if isinstance(values, list) else [values] * len(data)  # TensorDict may fold equal rows into one


def _split(jagged: Tensor) -> tuple[Tensor, ...]:
    return jagged.values().cpu().split(jagged.offsets().diff().tolist())  # type: ignore[attr-defined]


def _loss_masks(data: TensorDict, ids: tuple[Tensor, ...]) -> list[Tensor]:
    """Return masks of each row's last tokens: the response, or in SFT all but the first, which nothing predicts."""
    mask = data["loss_mask"]
    if mask.is_nested:
        masks = list(_split(mask))
    else:  # responses that are padded on the right
        lengths = data["attention_mask"][:, -mask.shape[1] :].sum(1).tolist()
        masks = [marks[:length] for marks, length in zip(mask.cpu(), lengths, strict=True)]
    return [marks[int(len(marks) == len(row)) :] != 0 for marks, row in zip(masks, ids, strict=True)]


def _positions(jagged: Tensor, ids: tuple[Tensor, ...]) -> list[Tensor]:
    """Return [tokens] or [axes, tokens] for each row. They come joined along the tokens, or else row after row."""
    values, lengths = jagged.values().cpu(), [len(row) for row in ids]
    if values.shape[-1] == sum(lengths):
        return list(values.split(lengths, -1))
    axes = values.numel() // sum(lengths)
    return [part.view(axes, -1) for part in values.flatten().split([axes * length for length in lengths])]
