"""The GRPO update that the demo and the benchmarks run, stock and patched."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import vlkernels as vlk
from vlkernels.backends.transformers.reference import stock_logprobs

QUESTION = "Which way does the square move?"
SAMPLE_SIZE = (160, 288)  # 45 tokens a frame pair


@dataclass(frozen=True)
class GrpoGroup:
    prompt: Mapping[str, Any]  # a processor's output
    completions: list[Tensor]  # each [tokens]
    advantages: Tensor  # [completions]

    @property
    def prompt_tokens(self) -> int:
        return self.prompt["input_ids"].numel()

    def first(self, size: int) -> "GrpoGroup":
        return GrpoGroup(self.prompt, self.completions[:size], self.advantages[:size])


def write_sample_video(path: Path, frames: int) -> Path:
    """Write a square that crosses a gradient, at 2 frames a second."""
    import av  # the benchmarks use this file on machines without PyAV

    height, width = SAMPLE_SIZE
    background = np.stack(np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height), [90]), -1)[:, :, 0]
    with av.open(str(path), "w") as file:
        stream = file.add_stream("mpeg4", rate=2, width=width, height=height)
        for number in range(frames):
            picture, left = background.astype(np.uint8), (width - 40) * number // frames
            picture[60:100, left : left + 40] = 255
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        file.mux(stream.encode())
    return path


def random_group(prompt: Mapping[str, Any], size: int, tokens: int) -> GrpoGroup:
    """Make seeded stand-ins for a rollout and its rewards."""
    generator = torch.Generator().manual_seed(0)
    completions = list(torch.randint(0, 256, (size, tokens), generator=generator))
    rewards = torch.rand(size, generator=generator)
    return GrpoGroup(prompt, completions, (rewards - rewards.mean()) / rewards.std() if size > 1 else rewards)


def grpo_loss(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """Sum GRPO's loss over the completions. On policy the ratio is 1, so clipping does nothing."""
    ratio = (logprobs - logprobs.detach()).exp()
    return -(ratio.mean(1) * advantages.to(logprobs.device)).sum()


def stock_update(model: nn.Module, group: GrpoGroup, after_sample: Callable[[], None] = lambda: None) -> Tensor:
    """Leave the group's gradient on the model, and return its log-probs."""
    model.zero_grad()
    per_sample = []
    for completion, advantage in zip(group.completions, group.advantages, strict=True):
        logprobs = stock_logprobs(model, group.prompt, completion)[None]
        (grpo_loss(logprobs, advantage) / len(group.completions)).backward()
        per_sample.append(logprobs.detach())
        after_sample()
    return torch.cat(per_sample)


def patched_update(model: nn.Module, group: GrpoGroup) -> Tensor:
    model.zero_grad()
    logprobs = vlk.completion_logprobs(model, [group.prompt], [group.completions])
    (grpo_loss(logprobs, group.advantages) / len(group.completions)).backward()
    return logprobs.detach()
