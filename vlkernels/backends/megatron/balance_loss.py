"""Megatron's load-balancing loss and z-loss for a pack, equal to those of the micro-batches it stands for."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.packing.shard import Shard

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerLayer
    from megatron.core.transformer.moe.router import TopKRouter


class BalanceLoss:
    """Each micro-batch has a loss of its own, over its own tokens, so a shared prompt counts in all of them.

    Args:
        uses: [micro-batches, tokens] how often each uses each token of the pack. None if there is one.
        weight: a micro-batch's share of the step over a pack's, since Megatron averages over the packs.
    """

    def __init__(self, shard: Shard, uses: Ints | None, weight: float) -> None:
        uses = shard.pack.uses[None] if uses is None else uses
        self._uses = to_device(uses[:, shard.held], shard.device).float()
        self._tokens = to_device(uses.sum(axis=1), shard.device).float().clamp(min=1)
        self._weight, self._ranks = weight, shard.parallelism.size

    def attach(
        self, router: "TopKRouter", probs: Tensor, scores: Tensor, chosen: Tensor, *_: object, **__: object
    ) -> Tensor:
        """Stand in for the router's `_apply_aux_loss`. `scores` and `chosen` are [tokens, experts]."""
        group, load = router.tp_cp_group, self._uses @ chosen.float()
        dist.all_reduce(load, group=group)
        with torch.autocast(scores.device.type, enabled=False):
            per_micro_batch = (load * (self._uses @ scores.float())).sum(1) / self._tokens**2
        factor = router.get_aux_loss_coeff("aux_loss") * self._weight
        loss = per_micro_batch.sum() * factor * scores.shape[1] / router.topk
        tokens = self._tokens.sum() / self._ranks  # a rank's without sharing, by which a per-token loss scales it
        return router.attach_and_log_load_balancing_loss(
            probs, factor, loss, "load_balancing_loss", group, valid_token_count=tokens
        )

    def attach_z_loss(self, router: "TopKRouter", logits: Tensor, *_: object, **__: object) -> Tensor:
        """Stand in for the router's `apply_z_loss`. `logits` are [tokens, experts].

        The stock method takes the mean of each token's squared log-sum-exp, and scales and logs it as its release does.
        So it gets one logit for each token, whose square has that token's weight in the micro-batches.
        """
        shares = (self._uses / self._tokens[:, None]).sum(0) * (len(logits) * self._ranks)
        trained = self._uses.sum(0) if router.calculate_per_token_loss else shares * self._weight
        logsumexp, root = logits.float().logsumexp(-1), shares.sqrt()
        # Its value is what is logged, and its slope gives the gradient. A token that pads the pack has neither.
        weighted = logsumexp.detach() * root + (logsumexp - logsumexp.detach()) * (trained / root.where(root > 0, 1))
        attached = type(router).apply_z_loss(router, weighted[:, None])
        return logits + (0 * attached).to(logits.dtype)  # the loss joins the backward pass when that reaches `attached`


def routers_of(layer: "TransformerLayer") -> list[Any]:
    return [module for module in layer.modules() if hasattr(type(module), "_apply_aux_loss")]


def balanced_forward(layer: "TransformerLayer", *args: object, **kwargs: object) -> Any:
    """Run the layer's own forward, with any `BalanceLoss` that its `packed_seq_params` carry."""
    balance: Any = getattr(kwargs.get("packed_seq_params"), "vlk_balance", None)
    replaced = []
    for router in routers_of(layer) if balance else ():
        if router.get_aux_loss_coeff("aux_loss"):
            replaced.append((router, "_apply_aux_loss", balance.attach))
        if router.config.moe_z_loss_coeff:
            replaced.append((router, "apply_z_loss", balance.attach_z_loss))
    for router, name, method in replaced:
        setattr(router, name, partial(method, router))
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        for router, name, _ in replaced:
            delattr(router, name)
