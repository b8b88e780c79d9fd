"""More stand-ins for Transformer Engine: what a resumed run needs, and one without our attention under CP."""

from itertools import pairwise

import torch
from megatron.core import optimizer, parallel_state
from megatron.core.optimizer import distrib_optimizer
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

from instruments.hosts.engine_stand_ins import Attention


class FusedAdam(torch.optim.Optimizer):
    """AdamW that counts its steps in each group. Megatron cannot resume PyTorch's, which counts in each state."""

    def __init__(self, params, lr, weight_decay, betas, eps, **_):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for weight in group["params"]:
                mean = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
                square = self.state[weight].setdefault("exp_avg_sq", torch.zeros_like(weight))
                mean.lerp_(weight.grad, 1 - first), square.lerp_(weight.grad**2, 1 - second)
                update = mean / (1 - first**step) / ((square / (1 - second**step)).sqrt() + group["eps"])
                weight -= group["lr"] * (update + group["weight_decay"] * weight)


def install_fused_adam():
    vars(optimizer).update(Adam=FusedAdam, USING_PYTORCH_OPTIMIZER=False)
    vars(distrib_optimizer).update(Adam=FusedAdam, HAVE_APEX_OR_TE=True, USING_TE_OPTIMIZER=True)
    kind = distrib_optimizer.DistributedOptimizer  # in fp32 its shards are views of the trained weights
    kind.load_state_dict = torch.no_grad()(kind.load_state_dict)


def _attend_across_ranks(attention, q, k, v, *_, packed_seq_params, **__):
    """Every rank gathers the whole sequences, and keeps the output for its own two pieces of each."""
    group = parallel_state.get_context_parallel_group()
    size, bounds = group.size(), list(pairwise(packed_seq_params.cu_seqlens_q.tolist()))
    pieces = [torch.arange(*bound).chunk(2 * size) for bound in bounds]
    tokens = torch.stack([torch.cat([x for p in pieces for x in (p[rank], p[-1 - rank])]) for rank in range(size)])
    whole = [gather_from_sequence_parallel_region(x, group=group)[tokens.flatten().argsort()] for x in (q, k, v)]
    out = torch.cat([attention._attend(*(x[a:b, None] for x in whole))[:, 0] for a, b in bounds])
    return out[tokens[group.rank()]]


def install_context_parallel_attention():
    Attention.forward = _attend_across_ranks
