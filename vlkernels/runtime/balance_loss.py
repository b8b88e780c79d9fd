"""The MoE load-balancing loss of a pack, equal to that of the batch it stands for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlkernels.distributed.communicator import gather_for_one_loss
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.packing.shard import Shard


def balance_loss(router_logits: Sequence[Tensor], top_k: int, shard: Shard, token_uses: Ints | None = None) -> Tensor:
    """Compute the loss from each layer's [tokens, experts] logits. A prompt that G completions share counts G times.

    `token_uses` stands in for the pack's own `uses`, for the loss of some of its samples.
    """
    token_uses = shard.pack.uses if token_uses is None else token_uses
    uses = to_device(token_uses[shard.held], shard.device).float()[:, None]
    per_layer = []
    for logits in router_logits:
        probabilities = logits.softmax(-1)
        chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1.0)
        per_layer.append(torch.stack([(chosen * uses).sum(0), (probabilities * uses).sum(0)]))
    totals, parallelism = torch.stack(per_layer).sum(0)[None], shard.parallelism  # [1, 2, experts]
    if parallelism.tp and parallelism.sequence_parallel:
        totals = gather_for_one_loss(totals, [1] * parallelism.tp_size, parallelism.tp).sum(0, keepdim=True)
    totals = parallelism.gather(totals, [1] * parallelism.cp_size).sum(0)
    load, preference = totals / max(int(token_uses.sum()) * len(router_logits), 1)
    return (load * preference).sum() * len(load)
