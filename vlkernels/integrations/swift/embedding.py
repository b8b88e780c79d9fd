"""The first pipeline stage's input: text embeddings and frame features, for the tokens that this rank holds."""

from typing import Any

import numpy as np
from torch import Tensor

from vlkernels.host_data import to_device
from vlkernels.integrations.swift.job import Job
from vlkernels.ops.rows import RowMap, place_rows
from vlkernels.packing.chunks import plan_chunks
from vlkernels.packing.pack import NO_ROW
from vlkernels.packing.tokens import FEATURE, ID, TEXT
from vlkernels.runtime.tower import TowerWork, is_trained


def embed(embedding: Any, visual: Any, job: Job, vision_chunk: int) -> tuple[Tensor, list[Tensor]]:
    """The hidden states, and what each DeepStack level adds to them. All are [held, 1, width]."""
    levels = _features(visual, job, vision_chunk)
    tokens = job.group.pack.tokens

    # Under sequence parallelism the embedding scatters equal blocks, so each slice's text is padded to one size.
    texts = [rows[tokens[rows, FEATURE] == TEXT] for rows in (job.slices if job.sequence_parallel else [job.rows])]
    blocks = np.zeros((len(texts), max(1, *map(len, texts))), dtype=np.int64)
    for block, rows in zip(blocks, texts, strict=True):
        block[: len(rows)] = tokens[rows, ID]
    text = embedding(input_ids=to_device(blocks.reshape(1, -1), job.device), position_ids=None).squeeze(1)

    is_text = tokens[job.held, FEATURE] == TEXT
    text_rows = RowMap(np.where(is_text, np.cumsum(is_text) - 1, NO_ROW), len(text), job.device)
    hidden = place_rows(text, text_rows, "auto", levels[0] if levels else None)
    return hidden[:, None], [level[:, None] for level in levels[1:]]


def _features(visual: Any, job: Job, vision_chunk: int) -> list[Tensor]:
    """Each level as [held, width], with zeros at text. A trained tower always runs: DDP waits for its gradients."""
    if visual is None or not (job.group.pack.clips.clips or is_trained(visual)):
        return []
    shard = job.frame_shard(visual.config.hidden_size)
    chunks = plan_chunks(shard.pairs, vision_chunk)
    levels = list(visual(vlk_work=TowerWork(chunks, max(len(chunks), 1))))
    if is_trained(visual):
        # Megatron averages the tower's gradients over the tensor-parallel ranks, but each has other frames.
        for parameter in visual.parameters():
            parameter.average_gradients_across_tp_domain = True
        for level in levels:
            if level.requires_grad:
                level.register_hook(lambda gradient, ranks=job.tp.size: gradient * ranks)
    for index, level in enumerate(levels):  # in place, so that only one level exists twice
        levels[index] = job.from_slice(shard.add_features(None, shard.deliver(level)))
    return levels
