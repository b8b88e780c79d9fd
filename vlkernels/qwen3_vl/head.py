"""Log-probs from hidden states, a chunk of logits at a time in both directions."""

from collections.abc import Callable
from math import ceil

import torch
from torch import Tensor

from vlkernels.ops.backend import sum_dtype
from vlkernels.qwen3_vl.memory import recomputed

_CHUNK_LOGITS = 2**26  # 441 rows at Qwen3's vocabulary: 256 MiB in fp32
_CHUNK_ROWS = 1024


def head_calls(rows: int, vocabulary: int) -> int:
    return max(1, ceil(rows / max(1, min(_CHUNK_ROWS, _CHUNK_LOGITS // vocabulary))))


def score_tokens(
    head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, temperature: float, entropy: bool, calls: int
) -> Tensor:
    """[rows, 1] log-probs of the targets in fp32, or with `entropy` [rows, 2]. `head` is called `calls` times."""

    def score(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = head(hidden)
        logprobs = (logits.to(sum_dtype(logits.dtype)) / temperature).log_softmax(-1)
        columns = [logprobs.gather(1, targets[:, None])]
        if entropy:
            columns.append(-(logprobs.exp() * logprobs).sum(1, keepdim=True))
        return torch.cat(columns, dim=1)

    chunks = zip(hidden.tensor_split(calls), targets.tensor_split(calls), strict=True)
    return torch.cat([score(*chunk) if calls == 1 else recomputed(score, *chunk) for chunk in chunks])
