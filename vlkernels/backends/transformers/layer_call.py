"""How a job reaches the layers of a tuned family: in the keyword `vlk_job`, which every checkpoint passes on."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel


class MaskOfAPatchedModel:
    """Stands where the dense attention mask would, which a pack does not have.

    A stock layer would ignore `vlk_job`, and take None for a causal mask over the whole pack. So if the model is
    unpatched before a checkpoint runs a layer again, that layer fails on this object and gives no wrong gradient.
    """

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError("a stock layer cannot run a pack; call backward before vlkernels.unpatch")


_NO_MASK = MaskOfAPatchedModel()


def layer_keywords(decoder: PreTrainedModel, hidden: Tensor, positions: Tensor, job: object) -> dict[str, object]:
    """Return the keywords of each layer's call, for [1, tokens, width] hidden states at [axes, tokens] positions."""
    position_ids = positions[:, None].squeeze(0)  # [batch, tokens] or, with M-RoPE, [3, batch, tokens]
    tables = decoder.rotary_emb(hidden, position_ids)  # cosines and sines, [batch, tokens, rotated channels]
    if tables[0].ndim == 4:  # in earlier releases of Transformers, some models leave it to each layer to join the axes
        tables = tuple(_joined_axes(table, decoder.config.rope_parameters["mrope_section"]) for table in tables)
    return {"vlk_job": job, "attention_mask": _NO_MASK, "position_embeddings": tables}


def _joined_axes(table: Tensor, sections: Sequence[int]) -> Tensor:
    """Take each section of the channels from its own axis of [3, batch, tokens, channels], in both halves of a head."""
    parts = table.split([*sections, *sections], dim=-1)
    return torch.cat([part[index % 3] for index, part in enumerate(parts)], dim=-1)
