"""A row of NeMo-RL's batch as a sample, on the driver and on the workers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vlkernels.packing.sample import Sample
from vlkernels.training.store import SampleStore

GROUPS, MEDIA = "vlkernels_groups", "vlkernels_media"  # a shard's lists, in the place of its `PackedTensor`s
MICRO_BATCHES = "vlkernels_micro_batches"  # a number for each row, if the loss needs NeMo-RL's own micro-batches


def scored_tokens(data: Mapping[str, Any], store: SampleStore) -> Tensor:
    """Mark the scored tokens as [rows, width]. Without a `token_mask`, those are all that have a log-prob."""
    ids, vocabulary = data["input_ids"].cpu(), store.architecture.vocabulary
    places = torch.arange(ids.shape[1])
    is_text = (ids != vocabulary.image) & (ids != vocabulary.video)
    wanted = data["token_mask"].cpu() != 0 if "token_mask" in data else is_text
    return wanted & (places > 0) & (places < data["input_lengths"].cpu()[:, None])


def read_row(data: Mapping[str, Any], row: int, scored: Tensor, media: Mapping[str, Any], store: SampleStore) -> Sample:
    length = int(data["input_lengths"][row])
    if "mm_token_type_ids" in data and media:
        media = {**media, "mm_token_type_ids": data["mm_token_type_ids"][row, :length]}
    group = data[GROUPS][row] if GROUPS in data else None  # the driver finds them, for the workers
    return store.read(data["input_ids"][row, :length], scored[row, :length], media, group=group)
