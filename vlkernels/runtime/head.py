"""Log-probs from hidden states, a chunk of logits at a time in both directions."""

from math import ceil

import torch
from torch import Tensor, nn

from vlkernels.ops.logprob import token_logprobs
from vlkernels.ops.module_state import ModuleState
from vlkernels.runtime.recompute import recomputed

_CHUNK_LOGITS = 2**26  # 441 rows at Qwen3's vocabulary: 256 MiB in fp32
_CHUNK_ROWS = 1024


def head_calls(rows: int, vocabulary: int) -> int:
    return max(1, ceil(rows / max(1, min(_CHUNK_ROWS, _CHUNK_LOGITS // vocabulary))))


def score_tokens(
    head: nn.Module,
    hidden: Tensor,
    targets: Tensor,
    temperature: float,
    entropy: bool,
    calls: int,
    backend: str,
) -> Tensor:
    """As `token_logprobs` of the head's logits. `head` is called `calls` times."""

    def score(hidden: Tensor, targets: Tensor) -> Tensor:
        return token_logprobs(head(hidden), targets, temperature, entropy, backend)

    chunks = zip(hidden.tensor_split(calls), targets.tensor_split(calls), strict=True)
    state = ModuleState(head)
    return torch.cat([score(*chunk) if calls == 1 else recomputed(score, *chunk, state=state) for chunk in chunks])
