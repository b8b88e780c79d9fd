"""The stock way to get log-probs, at its best: one sample at a time, with logits for the completion only."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def sample_inputs(prompt: Mapping[str, object], completion: Tensor) -> dict[str, Tensor]:
    """Return a prompt followed by one completion, as a batch of one."""
    inputs = {name: value for name, value in prompt.items() if isinstance(value, Tensor)}
    tail = completion[None].to(inputs["input_ids"].device)
    for name, values in (
        ("input_ids", tail),
        ("attention_mask", torch.ones_like(tail)),
        ("mm_token_type_ids", 0 * tail),
        ("token_type_ids", 0 * tail),
    ):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], values], dim=1)
    return inputs


def stock_logprobs(
    model: nn.Module, prompt: Mapping[str, object], completion: Tensor, temperature: float = 1.0
) -> Tensor:
    device = next(model.parameters()).device
    inputs = {name: value.to(device) for name, value in sample_inputs(prompt, completion).items()}
    logits = model(**inputs, logits_to_keep=len(completion) + 1, use_cache=False).logits[0, :-1]
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    return logits.log_softmax(-1).gather(1, completion[:, None].to(device))[:, 0]
