"""One on-policy GRPO iteration without a KL term, three ways: vlkernels, stock, and the best peer that can be built.

Each reads its videos, samples a group for each question, and updates. The update takes fixed completions and
advantages in place of the sampled ones, so that the three gradients can be compared.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache

import vlkernels as vlk
from benchmarks.timing.peers import grouped_attention, require
from benchmarks.timing.results import DEVICE
from vlkernels.backends.transformers.demo_models import stock_prompt
from vlkernels.backends.transformers.kept.budget import Room
from vlkernels.backends.transformers.reference import stock_logprobs
from vlkernels.cli.workload import grpo_loss, random_group
from vlkernels.generation.shared_prompts import SharedPrompts
from vlkernels.integrations.regroup import EncodedFrames


@dataclass(frozen=True)
class Workload:
    processor: Any
    sources: Sequence[Any]  # what `load_video` takes
    frames: int
    max_pixels: int
    questions: Sequence[str]  # asked of every video
    samples: int
    new_tokens: int
    wave: int  # the samples whose copies of a prompt's KV fit at once, for stock and the peer
    stock_updates: int  # the samples of a group whose stock update is timed

    def videos(self) -> list[vlk.Video]:
        return [vlk.load_video(source, self.frames, self.max_pixels) for source in self.sources]

    def loss(self, logprobs: Tensor, first: int = 0) -> Tensor:
        """Return the part of the loss that these samples of a group have, from sample `first` on."""
        return grpo_loss(logprobs, self.advantages[first : first + len(logprobs)]) / self.samples

    @property
    def advantages(self) -> Tensor:
        return random_group({}, self.samples, self.new_tokens).advantages

    @property
    def completions(self) -> list[Tensor]:
        return random_group({}, self.samples, self.new_tokens).completions


class Clock:
    """Adds up the seconds of an iteration's parts. Of work that repeats, one repetition is timed and scaled."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, part: str, scale: float = 1) -> Iterator[None]:
        device = torch.get_device_module(DEVICE)
        device.synchronize()
        start = perf_counter()
        yield
        device.synchronize()
        self.seconds[part] += scale * (perf_counter() - start)


def ours(model: Any, work: Workload, clock: Clock) -> Tensor:
    """Return the log-probs of the last group that the update saw, as the other two do.

    Like the TRL trainer, it keeps the prompts if they all fit, and otherwise runs each video again for its update.
    """
    vlk.patch(model).train()
    with clock("video"):
        by_video = [[vlk.video_prompt(work.processor, text, v) for text in work.questions] for v in work.videos()]
    prompts = [prompt for questions in by_video for prompt in questions]
    kept = SharedPrompts(model, prompts, Room(work.new_tokens, len(prompts) * work.samples * work.new_tokens))
    with EncodedFrames().serving(model):
        with clock("sampling"):
            fits = kept.open(if_they_fit_on=[])
            vlk.sample_groups(model, kept if fits else prompts, work.samples, work.new_tokens, stop_tokens=[])
        with clock("update"):
            if fits:
                return _update_in_waves(model, kept, work)[-work.samples :]
            for questions in by_video:
                groups = vlk.completion_logprobs(model, questions, [work.completions] * len(questions))
                sum(map(work.loss, groups.split(work.samples))).backward()
    return groups[-work.samples :].detach()


def _update_in_waves(model: Any, kept: SharedPrompts, work: Workload) -> Tensor:
    found, advantages = [], work.advantages.repeat(len(kept.prompts))
    with kept.closing():
        for wave in kept.waves([work.completions] * len(kept.prompts)):
            found.append(vlk.completion_logprobs(model, kept, wave.completions))
            (grpo_loss(found[-1], advantages[wave.indexes]) / work.samples).backward()
    return torch.cat(found).detach()


def stock(model: Any, work: Workload, clock: Clock) -> Tensor:
    """It calls `generate`, and updates one sample at a time with logits for the completion only."""
    vlk.unpatch(model).eval()
    prompt, groups = _last_prompt(work, clock)
    options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "max_new_tokens": work.new_tokens}
    with clock("sampling", groups * work.samples / work.wave):
        model.generate(**prompt, num_return_sequences=work.wave, **options)
    model.train()
    found = []
    with clock("update", groups * work.samples / work.stock_updates):
        for index, completion in enumerate(work.completions[: work.stock_updates]):
            found.append(stock_logprobs(model, prompt, completion))
            work.loss(found[-1][None], index).backward()
    return torch.stack(found).detach()


def peer(model: Any, work: Workload, clock: Clock) -> Tensor:
    """It prefills once and repeats the KV cache for the samples, and updates with Prefix Grouper."""
    base = vlk.unpatch(model).eval().get_base_model().model
    prompt, groups = _last_prompt(work, clock)
    with torch.no_grad():
        with clock("sampling", groups):
            positions = base.get_rope_index(**{k: v for k, v in prompt.items() if not k.startswith("pixel")})[0]
            prefill = model(**prompt, position_ids=positions, use_cache=True, logits_to_keep=1)
            later = positions.max() + 1 + torch.arange(work.new_tokens, device=DEVICE)
        with clock("sampling", groups * work.samples / work.wave):
            _decode(model, prefill, later, work.wave)
    del prefill
    model.train()
    with clock("update", groups), patch.object(base.language_model.config, "_attn_implementation_internal", "grouped"):
        logprobs = _grouped_logprobs(model, prompt, positions, later, torch.stack(work.completions).to(DEVICE))
        work.loss(logprobs).backward()
    return logprobs.detach()


def _last_prompt(work: Workload, clock: Clock) -> tuple[Any, int]:
    """Also return the number of prompts. Without vlkernels they cost alike and share nothing, so one is timed."""
    with clock("video"):
        prompts = [stock_prompt(work.processor, v, text).to(DEVICE) for v in work.videos() for text in work.questions]
    return prompts[-1], len(prompts)


def _decode(model: Any, prefill: Any, positions: Tensor, samples: int) -> None:
    cache, logits = DynamicCache(), prefill.logits.expand(samples, -1, -1)
    for index, layer in enumerate(prefill.past_key_values.layers):
        cache.update(*(x.expand(samples, -1, -1, -1) for x in (layer.keys, layer.values)), index)
    for position in positions[:-1]:
        tokens = logits[:, -1].float().softmax(-1).multinomial(1)
        logits = model(
            tokens, position_ids=position.expand(3, samples, 1), past_key_values=cache, use_cache=True
        ).logits


def _grouped_logprobs(
    model: Any, prompt: Mapping[str, Tensor], positions: Tensor, later: Tensor, completions: Tensor
) -> Tensor:
    """Run the prompt and then all completions as one sequence. `later` holds a completion's positions."""
    (samples, tokens), length = completions.shape, prompt["input_ids"].shape[1]
    grouper = require("prefix_grouper").PrefixGrouper([[length, *[tokens] * samples]], DEVICE)
    AttentionInterface.register("grouped", lambda _, *qkv_mask, **__: (grouped_attention(grouper, *qkv_mask[:3]), None))
    inputs = {name: value for name, value in prompt.items() if "video" in name}
    inputs["input_ids"] = torch.cat([prompt["input_ids"], completions.view(1, -1)], 1)
    inputs["position_ids"] = torch.cat([positions, later.repeat(samples).expand(3, 1, -1)], 2)
    predictors = length - 1 + torch.arange(samples * tokens, device=DEVICE).view(samples, tokens)
    predictors[:, 0] = length - 1
    logits = model(**inputs, logits_to_keep=predictors.flatten(), use_cache=False).logits
    return logits.view(samples, tokens, -1).float().log_softmax(-1).gather(2, completions[..., None])[..., 0]
