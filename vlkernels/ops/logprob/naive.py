"""Log-probs and entropies in plain PyTorch."""

import torch
from torch import Tensor

from vlkernels.ops.dtypes import sum_dtype


def scores(logits: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
    logprobs = (logits.to(sum_dtype(logits.dtype)) / temperature).log_softmax(-1)
    columns = [logprobs.gather(1, targets[:, None])]
    if entropy:
        columns.append(-(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(1, keepdim=True))
    return torch.cat(columns, dim=1)


def forward(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    lse = (logits.to(sum_dtype(logits.dtype)) / temperature).logsumexp(1, keepdim=True)
    return torch.cat([scores(logits, targets, temperature, entropy=True), lse], dim=1)


def backward(dresults: Tensor, logits: Tensor, targets: Tensor, results: Tensor, temperature: float) -> Tensor:
    (dlogprob, dentropy, _), (_, entropy, lse) = dresults.split(1, dim=1), results.split(1, dim=1)
    logprobs = (logits.to(results.dtype) / temperature - lse).clamp(min=-1e30)
    gradient = (-logprobs.exp() * (dlogprob + dentropy * (logprobs + entropy))).scatter_add(
        1, targets[:, None], dlogprob
    )
    return (gradient / temperature).to(logits.dtype).contiguous()
