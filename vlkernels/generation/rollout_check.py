"""`check_rollout`: did the engine sample from the prompt, and the policy, that the trainer has?"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from vlkernels.data.chats import position_difference
from vlkernels.layout.spans import Ints
from vlkernels.models.processors import explain_difference
from vlkernels.packing.clips import read_integers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


@dataclass(frozen=True)
class RolloutReport:
    """Over all the sampled tokens, in nats. r is the trainer's probability over the rollout's.

    Both divergences are unbiased only if the tokens were drawn from the reported distribution, without top-k or top-p.

    Attributes:
        tokens: how many were compared.
        mean_gap: the mean absolute difference of the two log-probs.
        max_gap: the largest.
        kl: KL(rollout || trainer), as the mean of r - 1 - log r.
        js: the Jensen-Shannon divergence, as the mean of (r log(2r / (1 + r)) + log(2 / (1 + r))) / 2.
        ok: whether every log-prob is finite and every bound holds.
    """

    tokens: int
    mean_gap: float
    max_gap: float
    kl: float
    js: float
    ok: bool


def check_rollout(
    processor: "ProcessorMixin | PreTrainedTokenizerBase",
    prompts: Sequence[Mapping[str, Any]],
    rollout_prompt_ids: Sequence[Any],
    trainer_logprobs: Tensor,
    rollout_logprobs: Sequence[Sequence[Any]],
    *,
    max_gap: float | None = None,
    max_kl: float | None = None,
    max_js: float | None = None,
) -> RolloutReport:
    """Raise a ValueError that names the cause if the prompts differ. Then compare log-probs, and warn past a bound.

    It runs no model and does not communicate, so call it at every step. These are the causes that it tells apart:

    | Cause | Comes from |
    |---|---|
    | Ids expanded twice, or not at all | Passing a processor's ids where a prompt is expected, or the reverse |
    | The outer vision tokens | Some releases of Transformers keep a start and an end token around a whole video |
    | Timestamps | Missing or different `fps` and `frames_indices` |
    | Frame count, frame size | The engine sampling or resizing the frames again |
    | Truncation, other text | Length limits, chat templates, tokenizers |

    Args:
        processor: the trainer's processor or tokenizer. With a generic model's, only the last row's causes are told
            apart, and the error quotes both prompts where they first differ.
        prompts: as for `completion_logprobs`.
        rollout_prompt_ids: for each prompt, the ids that the engine says it ran, such as vLLM's `prompt_token_ids`.
        trainer_logprobs: [all completions, longest], from `completion_logprobs`.
        rollout_logprobs: `rollout_logprobs[i]` is a list with the engine's log-probs for each completion of prompt i.
        max_gap: a bound on the largest difference at one token.
        max_kl: a bound on the sampled KL divergence.
        max_js: a bound on the sampled Jensen-Shannon divergence.
    """
    bounds = {"max_gap": max_gap, "kl": max_kl, "js": max_js}
    for name, bound in zip(("max_gap", "max_kl", "max_js"), bounds.values(), strict=True):
        if bound is not None and not (isinstance(bound, Real) and float(bound) >= 0):
            raise ValueError(f"{name} must be None or a number that is not negative, got {bound!r}")
    _check_prompts(processor, prompts, rollout_prompt_ids, len(rollout_logprobs))

    log_ratio = _log_ratios(trainer_logprobs, rollout_logprobs)
    figures = _figures(log_ratio if len(log_ratio) else log_ratio.new_zeros(1))
    faults = [
        f"{name} is {figures[name]:.3g}, over the bound of {bound:g}"
        for name, bound in bounds.items()
        if bound is not None and figures[name] > bound
    ]
    if broken := int((~log_ratio.isfinite()).sum()):
        faults.insert(0, f"{broken} of {len(log_ratio)} log-probs are not finite")
    if faults:
        cause = next(filter(None, (position_difference(processor, prompt) for prompt in prompts)), None)
        warnings.warn(
            f"vlkernels: trainer and rollout disagree: {'; '.join(faults)}. The prompt ids match, so compare the "
            f"weights, the temperature, the pixels and the precision.{f' Also, {cause}.' if cause else ''}",
            stacklevel=2,
        )
    return RolloutReport(tokens=len(log_ratio), **figures, ok=not faults)


def _check_prompts(processor: object, prompts: object, rollout_ids: Sequence[object], groups: int) -> None:
    if not hasattr(processor, "decode"):
        raise TypeError(f"processor must be a Transformers processor or tokenizer, got {type(processor).__name__}")
    if not isinstance(prompts, Sequence) or not all(isinstance(p, Mapping) and "input_ids" in p for p in prompts):
        raise TypeError("prompts must be a list of processor outputs; put a single prompt in brackets")
    if not len(prompts) == len(rollout_ids) == groups:
        raise ValueError(
            f"got {len(prompts)} prompts, {len(rollout_ids)} lists of prompt ids and {groups} lists of rollout "
            "log-probs; pass one of each for every prompt"
        )
    for index, (prompt, ids) in enumerate(zip(prompts, rollout_ids, strict=True)):
        theirs = read_integers(ids, f"rollout_prompt_ids[{index}]").ravel()
        check_prompt_ids(_unpadded_ids(prompt), theirs, processor, f"prompt {index}")


def check_prompt_ids(trainer: Ints, rollout: Ints, processor: object, name: str) -> None:
    if not np.array_equal(trainer, rollout):
        raise ValueError(
            f"{name} has {len(trainer):,} ids in the trainer and {len(rollout):,} in the rollout, and they "
            f"differ: {explain_difference(trainer, rollout, processor)}"
        )


def _unpadded_ids(prompt: Mapping[str, Any]) -> Ints:
    ids, mask = read_integers(prompt["input_ids"], "input_ids").ravel(), prompt.get("attention_mask")
    return ids if mask is None else ids[read_integers(mask, "attention_mask").ravel() != 0]


def _log_ratios(trainer: Tensor, rollout: Sequence[Sequence[Any]]) -> Tensor:
    """Return log(trainer / rollout) of each sampled token, as [tokens] in float64."""
    shape = "rollout_logprobs[i] must be a list with one 1-D sequence of numbers for each completion of prompt i"
    try:
        rows = [torch.as_tensor(row, dtype=torch.float64, device="cpu").detach() for group in rollout for row in group]
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{shape} ({error})") from None
    if any(row.ndim != 1 for row in rows):
        raise TypeError(shape)
    lengths = torch.tensor([len(row) for row in rows], dtype=torch.int64)
    trainer = torch.as_tensor(trainer).detach().to("cpu", torch.float64)
    if trainer.ndim != 2 or len(trainer) != len(rows) or (lengths > trainer.shape[1]).any():
        raise ValueError(
            f"trainer_logprobs has shape {tuple(trainer.shape)}, but the rollout has {len(rows)} completions of up to "
            f"{max(lengths.tolist(), default=0)} tokens; pass the same completions, stop tokens included"
        )
    return trainer[torch.arange(trainer.shape[1]) < lengths[:, None]] - torch.cat([trainer.new_zeros(0), *rows])


def _figures(log_ratio: Tensor) -> dict[str, float]:
    """Each divergence is the mean of its generator f(trainer / rollout) over tokens that the rollout drew."""
    log_2, gap = math.log(2), log_ratio.abs()
    js = (log_ratio.exp() * (log_2 + logsigmoid(log_ratio)) + log_2 + logsigmoid(-log_ratio)) / 2
    return {
        "mean_gap": gap.mean().item(),
        "max_gap": gap.max().item(),
        "kl": (log_ratio.expm1() - log_ratio).mean().item(),
        "js": js.clamp(min=0).mean().item(),
    }
