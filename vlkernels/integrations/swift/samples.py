"""ms-swift's samples as token ids and shared clips, with each distinct video kept once, as uint8."""

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from swift.rl_core.data import GRPOBatch, GRPOSample
from swift.rlhf_trainers.utils import build_rollout_logps
from swift.template import Template

from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.models.frames_processor import FramesProcessor
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.sample import Sample
from vlkernels.training.store import SampleStore

_IGNORED_LABEL = -100
_NOT_FOR_THE_MODEL = ("loss_scale", "length", "lengths", "channel", "template_inputs", "_extra_kwargs")


class Media:
    """The videos and images of one generation batch. Only the clips that its samples hold outlive it."""

    def __init__(self, template: Template, dtype: torch.dtype, architecture: Architecture | None = None) -> None:
        """`architecture` is that of a patched model, where its config does not tell which path it takes."""
        self.template = copy(template)  # the engine has a copy of its own
        self.template.max_length, self.processor = None, template.processor
        self._store = SampleStore(architecture or template.config, dtype)
        self.has_frames = self._store.architecture.geometry is not None  # whether a tuned family's tower takes them
        if self.has_frames:
            self.template.processor = FramesProcessor(template.processor, dtype)

    def read(self, encoded: Mapping[str, Any], group: Hashable | None = None) -> Sample:
        scored = np.array(encoded["labels"][1:]) != _IGNORED_LABEL
        media = {name: value for name, value in encoded.items() if name not in _NOT_FOR_THE_MODEL}
        if not self._store.architecture.is_generic:
            media.setdefault("mm_token_type_ids", [0])
        return self._store.read(encoded["input_ids"], scored, media, group=group)


def loss_terms(theirs: Sequence[GRPOSample], ours: Sequence[Sample], device: torch.device) -> GRPOBatch:
    """Make the tensors of a micro-batch's loss, which cover its completions alone."""
    mask, lengths = (to_device(array, device) for array in _completion_masks(ours))
    return GRPOBatch(
        completion_mask=mask,
        truncated_mask=to_device(np.array([sample.is_truncated for sample in theirs]), device),
        seq_lengths=lengths,
        rollout_per_token_logps=build_rollout_logps([sample.rollout_logprobs for sample in theirs], mask, device),
    )


def _completion_masks(samples: Sequence[Sample]) -> tuple[np.ndarray, Ints]:
    """Mark each sample's scored tokens, from its first to its last, as [samples, longest]. Return the lengths too."""
    spans = [np.bincount(sample.scored - sample.scored[:1].sum(), minlength=1) > 0 for sample in samples]
    lengths = np.array([len(span) for span in spans])
    return np.stack([np.pad(span, (0, lengths.max() - len(span))) for span in spans]), lengths
