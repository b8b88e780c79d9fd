"""Making the layers of a model that is built run packs."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from torch import nn

from vlkernels.backends.megatron.attention import CoreAttention
from vlkernels.backends.megatron.delta_net import (
    adopt_delta_net,
    delta_net_of,
    is_megatrons_delta_net,
    project_by_kind,
)

if TYPE_CHECKING:
    from megatron.core.transformer import MegatronModule
    from megatron.core.transformer.attention import Attention


def adopt_layers(model: "MegatronModule", known: Collection[nn.Module] = ()) -> None:
    """Give the model our attention and recurrence, or raise if a decoder's layer mixes tokens in some other way.

    `known` are the `self_attention` modules that the caller sees to.
    """
    from megatron.core.transformer.identity_op import IdentityOp

    gpt = getattr(model, "language_model", model)
    for layer in gpt.decoder.layers if gpt is not None else ():
        mixer = getattr(layer, "self_attention", layer)  # in a hybrid stack, an MLP is a layer of its own
        is_ours = mixer in known or delta_net_of(mixer) or is_megatrons_delta_net(mixer)
        if not (is_ours or _attends(mixer) or isinstance(mixer, IdentityOp)):
            raise TypeError(
                f"a pack runs on attention and gated delta nets, but layer {layer.layer_number} has a "
                f"{type(mixer).__module__}.{type(mixer).__name__}; train this model without vlkernels"
            )
    for module in list(model.modules()):
        if is_megatrons_delta_net(module):
            if not delta_net_of(module):
                adopt_delta_net(module, project_by_kind)
        elif _attends(module) and not isinstance(module.core_attention, CoreAttention):
            module.core_attention = _core_attention_for(module)


def _attends(module: nn.Module) -> bool:
    return hasattr(module, "core_attention") and hasattr(module, "attn_mask_type")


def _core_attention_for(layer: "Attention") -> CoreAttention:
    config, exchange = layer.config, layer.config.cp_comm_type
    return CoreAttention(
        config,
        layer.layer_number,
        layer.attn_mask_type,
        layer.attention_type,
        exchange[layer.layer_number - 1] if isinstance(exchange, list) else exchange,
        config.softmax_scale,
        layer.pg_collection,
    )
