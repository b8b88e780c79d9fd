"""What `sample_groups` returns for each prompt."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Samples:
    tokens: list[Tensor]  # int64, 1-D, with the stop token
    logprobs: list[Tensor]  # float32, one for each token
    stopped: list[bool]  # False where max_new_tokens cut the sample off
