"""A whole GRPO step with LoRA: the old policy's log-probs, the reference's, and the update."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import vlkernels as vlk
from vlkernels.backends.transformers.reference import stock_logprobs
from vlkernels.cli.workload import GrpoGroup, patched_update, stock_update


def patched_step(model: Any, group: GrpoGroup) -> Tensor:
    group = replace(group, prompt=vlk.encode_prompt(model, group.prompt))
    for policy in (nullcontext, model.disable_adapter):
        with torch.no_grad(), policy():
            vlk.completion_logprobs(model, [group.prompt], [group.completions])
    return patched_update(model, group)


def stock_step(model: Any, group: GrpoGroup) -> Tensor:
    for policy in (nullcontext, model.disable_adapter):
        with torch.no_grad(), policy():
            for completion in group.completions:
                stock_logprobs(model, group.prompt, completion)
    return stock_update(model, group)


def flat_gradients(model: Any) -> Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])
