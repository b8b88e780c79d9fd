"""Which calls the packed path supports. Any argument that it does not know goes to the stock path."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.tuned.outputs import NO_CACHE_MESSAGE, UnbuiltCache, wants_recordings
from vlkernels.frameworks.transformers_releases import CACHE_NAMES
from vlkernels.packing.clips import MEDIA_KEYS, read_integers

_SUPPORTED = {
    *("input_ids", "attention_mask", "position_ids", "mm_token_type_ids", "cu_seq_lens_q", "cu_seq_lens_k"),
    *MEDIA_KEYS,
    *("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep"),
    *("use_cache", "return_dict", "output_router_logits", "output_hidden_states", "output_attentions"),
}
# Processors, collators and trainers pass these, and they change nothing in the stock model's result.
_INERT = {
    *("max_length_q", "max_length_k", "seq_idx", "cache_position", "token_type_ids", "video_metadata"),
    *("assistant_masks", "skip_logits"),
}


def is_decoding(inputs: Mapping[str, object]) -> bool:
    """Tell whether this is a step of `generate` or the like. Those are the stock decoder's job, and need no warning."""
    cache = next((inputs[name] for name in CACHE_NAMES if inputs.get(name) is not None), None)
    if isinstance(cache, UnbuiltCache):
        raise ValueError(NO_CACHE_MESSAGE)
    return cache is not None and not torch.is_grad_enabled()


def unsupported_call(inputs: Mapping[str, Any], parts: Parts) -> str | None:
    """Name what keeps a call of the model from running as a pack."""
    if unknown := [name for name, value in inputs.items() if value is not None and name not in _SUPPORTED | _INERT]:
        return f"the argument {unknown[0]}"
    if inputs.get("input_ids") is None:
        return "a call without input_ids"
    if inputs.get("use_cache"):
        return "use_cache=True"
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if mask is not None and getattr(mask, "ndim", None) != 2:
        return "an attention_mask that is not [batch, length]"
    if mask is not None and parts.architecture.delta_net and _has_gaps(mask):
        return "padding between the tokens of a sequence, through which the stock recurrent layers go on decaying"
    if positions is not None and positions.is_floating_point():
        return "fractional position_ids"
    return wants_recordings(inputs, parts.config)


def _has_gaps(mask: object) -> bool:
    real = read_integers(mask, "attention_mask") != 0
    return bool((np.count_nonzero(np.diff(real, axis=1, prepend=False, append=False), axis=1) > 2).any())
