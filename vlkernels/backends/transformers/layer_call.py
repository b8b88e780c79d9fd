"""How a job reaches the layers of a tuned family: in the keyword `vlk_job`, which every checkpoint passes on."""

from typing import NoReturn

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
    return {"vlk_job": job, "attention_mask": _NO_MASK, "position_embeddings": decoder.rotary_emb(hidden, position_ids)}
