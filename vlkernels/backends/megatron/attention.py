"""The core attention of a Megatron layer."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from vlkernels.backends.megatron.quantizers import allow_quantizers
from vlkernels.backends.megatron.zigzag import TokenLayout, batch_layout, packed_layout
from vlkernels.distributed.attention import ring_attention
from vlkernels.frameworks.requirements import MEGATRON
from vlkernels.layout.partition import Partition, owners_of
from vlkernels.ops.attention import attention
from vlkernels.ops.choice import check_backend_name

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnMaskType


_IS_CAUSAL = {"causal": True, "padding_causal": True, "causal_bottom_right": True, "no_mask": False, "padding": False}
# Settings that would change the result, each with the values that leave it alone. The first is the fix.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention_dropout": (0.0,),
    "window_size": (None,),
    "softmax_type": ("vanilla",),
    "attn_logit_softcapping": (None,),
    "qk_clip": (False,),
    "log_max_attention_logit": (False,),
    "multi_latent_attention": (False,),
    "fp8_dot_product_attention": (False,),
    "fp8_multi_head_attention": (False,),
    "cuda_graph_impl": ("none", None),
}
_NEUTRAL_UNDER_CP = dict.fromkeys(("attention_cp_layout", "linear_cp_layout", "cp_partition_mode"), ("zigzag",))


class CoreAttention(nn.Module):
    """vlkernels' attention, for `core_attention` in a `ModuleSpec`. It has no parameters and no state.

    It takes sbhd and thd input in Megatron's zigzag, or any layout and mask that `partitioned` describes.
    `backend` is as for `vlkernels.attention`; set it through the spec's `params`.

    - It has no state. It runs causal or unmasked, under TP, SP, PP and both kinds of recompute.
    - With padded offsets, padding reaches no real token, and its output is zero.
    - A batch's `cp_group` replaces the model's, and `local_cp_size=1` turns CP off. RoPE in megatron-core 0.19 ignores
      both, and its M-RoPE is wrong for thd under CP, with any attention: use 0.21, or a `partitioned` batch.
    - `cp_comm_type` of "p2p" is the ring, "a2a" is Ulysses and "a2a+p2p" the hybrid. Any other value picks the one that
      sends least. A pack uses that of its stage's first layer.
    """

    def __init__(
        self,
        config: "TransformerConfig",
        layer_number: int = 1,
        attn_mask_type: "AttnMaskType | None" = None,
        attention_type: str | None = "self",
        cp_comm_type: str | None = None,
        softmax_scale: float | None = None,
        pg_collection: "ProcessGroupCollection | None" = None,
        *,
        attention_dropout: float | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        MEGATRON.warn_if_untested()
        check_backend_name(backend)
        check_config(config)
        allow_quantizers(CoreAttention)
        if attention_dropout:
            raise ValueError(f"CoreAttention has no dropout, but attention_dropout is {attention_dropout}; pass 0")
        if attention_type not in ("self", None):
            raise ValueError(
                f"CoreAttention supports self-attention, not {attention_type!r}; keep the stock module here"
            )
        _is_causal(attn_mask_type)
        self.config, self.layer_number, self.attn_mask_type = config, layer_number, attn_mask_type
        self.softmax_scale, self.cp_comm_type, self.backend = softmax_scale, cp_comm_type, backend
        self.pg_collection = pg_collection

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        attn_mask_type: "AttnMaskType | None" = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: "PackedSeqParams | None" = None,
    ) -> Tensor:
        """Take [s, b, heads, dim] to [s, b, heads * dim], or [t, heads, dim] to [t, heads * dim]."""
        if attention_bias is not None:
            raise ValueError("CoreAttention takes no attention_bias; pass None, or keep the stock module")
        if len(key) != len(query):
            raise ValueError(
                f"CoreAttention got {len(query)} queries and {len(key)} keys, as when decoding from a KV cache; "
                "it supports training only, so generate with an engine or the stock module"
            )
        # The sequences of a batch have one mask, so they can pass as more heads.
        q, k, v = (x.flatten(1, -2) for x in (query, key, value))
        shape = *query.shape[:-2], query.shape[-2] * query.shape[-1]
        if (job := getattr(packed_seq_params, "vlk_job", None)) is not None:
            return job.attend(q, k, v, self.softmax_scale or q.shape[-1] ** -0.5, self.layer_number - 1).reshape(shape)

        group = self._cp_group(packed_seq_params)
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
        causal = _is_causal(attn_mask_type or self.attn_mask_type)
        if isinstance(partition := getattr(packed_seq_params, "partition", None), Partition):
            layout = TokenLayout(partition, None)
        elif getattr(packed_seq_params, "qkv_format", None) == "thd":
            layout = packed_layout(packed_seq_params, len(query), rank, ranks, causal, query.device)
        else:
            layout = batch_layout(len(query), ranks, causal)
            # Every layer gets the same mask, but in a model with recurrent layers the first may not attend.
            checks = self.layer_number == 1 or getattr(self.config, "experimental_attention_variant", None)
            if attention_mask is not None and checks:
                _check_mask(attention_mask, layout.partition, rank, causal)

        if group is None:
            out = attention(q, k, v, layout.partition.mask, self.softmax_scale, self.backend)
        else:
            size = self.ulysses_size(ranks)
            out = ring_attention(
                q, k, v, layout.partition, group, self.softmax_scale, self.backend, all_to_all=size, check=False
            )
        if layout.padding is not None:
            out = out.masked_fill(layout.padding[:, None, None], 0)
        return out.reshape(shape)

    def _cp_group(self, packed_seq_params: "PackedSeqParams | None") -> "torch.distributed.ProcessGroup | None":
        """Return the context-parallel group, if any. A tower's config has none, though its groups are the decoder's."""
        group = getattr(packed_seq_params, "cp_group", None)
        if group is None and getattr(packed_seq_params, "local_cp_size", None) != 1:
            if self.config.context_parallel_size == 1:
                return None
            group = getattr(self.pg_collection, "cp", None)
            if group is None:
                from megatron.core import parallel_state

                group = parallel_state.get_context_parallel_group()
        return group if group is not None and group.size() > 1 else None

    def ulysses_size(self, ranks: int) -> int | None:
        """Return `ring_attention`'s `all_to_all` for this layer's `cp_comm_type`."""
        if self.cp_comm_type == "a2a+p2p":
            return min(self.config.hierarchical_context_parallel_sizes[0], ranks)
        return {"p2p": 1, "a2a": ranks}.get(self.cp_comm_type or "")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.pop(f"{prefix}_extra_state", None)  # Transformer Engine's FP8 scales, in checkpoints made with it
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def unsupported_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the name of each setting that would change the result, with a value that would not."""
    neutral = _NEUTRAL | (_NEUTRAL_UNDER_CP if settings["context_parallel_size"] > 1 else {})
    return {name: values[0] for name, values in neutral.items() if settings.get(name, values[0]) not in values}


def check_config(config: "TransformerConfig") -> None:
    names = ("context_parallel_size", *_NEUTRAL, *_NEUTRAL_UNDER_CP)
    settings = {name: getattr(config, name) for name in names if hasattr(config, name)}
    for name, fix in unsupported_settings(settings).items():
        raise ValueError(
            f"CoreAttention does not support {name}={settings[name]!r}; set it to {fix!r}, or keep the stock attention"
        )


def _is_causal(attn_mask_type: "AttnMaskType | None") -> bool:
    name = "causal" if attn_mask_type is None else attn_mask_type.name
    if name not in _IS_CAUSAL:
        raise ValueError(
            f"CoreAttention does not support the mask type {name!r}; use causal or no_mask, with packed sequences"
        )
    return _IS_CAUSAL[name]


def _check_mask(mask: Tensor, partition: Partition, rank: int, causal: bool) -> None:
    """No dense mask is applied, so refuse one that hides more than the future and a sequence's trailing padding."""
    hidden = (mask == 0)[:, None, None] if mask.ndim == 2 else mask.bool()  # two dimensions mark the real tokens
    tokens = partition.mask.tokens
    rows = torch.from_numpy(np.flatnonzero(owners_of(partition) == rank)).to(mask.device)
    if hidden.shape[-1] != tokens:  # one rank's columns only, which are in ascending order
        rows = torch.arange(tokens := hidden.shape[-1], device=mask.device)
    if hidden.shape[-2] == tokens:
        hidden = hidden[..., rows, :]
    if causal:
        columns = torch.arange(tokens, device=mask.device)
        is_real = (~hidden & (columns == rows[:, None])).any(-1, keepdim=True)
        hidden = hidden & is_real & (columns < rows[:, None])
    if hidden.any():
        raise ValueError(
            "attention_mask hides tokens that its mask type shows, as with left padding or reset_attention_mask, and "
            "CoreAttention applies no dense mask; pack the sequences and pass packed_seq_params"
        )
