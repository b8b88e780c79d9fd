"""ms-swift's samples as token ids and shared clips, with each distinct video kept once, as uint8."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from swift.template import Template

from vlkernels.layout.spans import Ints
from vlkernels.models.qwen3_vl.processing_frames import FramesProcessor
from vlkernels.packing.sample import Sample
from vlkernels.training.store import SampleStore

_IGNORED_LABEL = -100


class Media:
    """The videos and images of one generation batch. Only the clips that its samples hold outlive it."""

    def __init__(self, template: Template, dtype: torch.dtype) -> None:
        self.template = copy(template)  # the engine has a copy of its own
        self.template.max_length = None
        self._store = SampleStore(template.config, dtype)
        if self._store.architecture.geometry:
            self.template.processor = FramesProcessor(template.processor, dtype)

    def read(self, encoded: Mapping[str, Any], group: int | None = None) -> Sample:
        scored = np.array(encoded["labels"][1:]) != _IGNORED_LABEL
        return self._store.read(encoded["input_ids"], scored, {"mm_token_type_ids": [0], **encoded}, group=group)


def completion_masks(samples: Sequence[Sample]) -> tuple[np.ndarray, Ints]:
    """Mark each sample's scored tokens, from its first to its last, as [samples, longest]. Return the lengths too."""
    spans = [np.bincount(sample.scored - sample.scored[:1].sum(), minlength=1) > 0 for sample in samples]
    lengths = np.array([len(span) for span in spans])
    return np.stack([np.pad(span, (0, lengths.max() - len(span))) for span in spans]), lengths
