"""The whole GRPO loop, stock and patched: rollout, reward, update. It needs no GPU and no download.

A small random Qwen3-VL learns to name the colour of a square that moves through generated clips. A policy that does
not look at the pixels cannot be right more than a third of the time.

Run: python examples/grpo_loop.py [--steps 30] [--plot rewards.png]. The plot needs matplotlib.
"""

import argparse
import json
import string
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tiny_model import tiny_model, tiny_processor
from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin

import vlkernels as vlk

COLOURS = {"r": (255, 0, 0), "g": (0, 255, 0), "b": (0, 0, 255)}
QUESTION, GROUP, ANSWER_TOKENS, SIDE, SQUARE = "Colour?", 16, 4, 64, 40
LEARNING_RATE, COMPARED_STEPS = 1e-3, 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Prompt = Mapping[str, Any]  # a processor's output


@dataclass
class History:
    rewards: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    completions: list[Tensor] = field(default_factory=list)  # per step, [clips, GROUP, ANSWER_TOKENS]
    seconds: float = 0.0


class Patched:
    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        self.model, self.processor = vlk.patch(model), processor
        self.groups: list[Any] = []

    def prompt(self, video: vlk.Video) -> Prompt:
        return vlk.video_prompt(self.processor, QUESTION, video)

    def roll_out(self, prompts: list[Prompt]) -> Tensor:
        self.groups = [vlk.sample_group(self.model, prompt, GROUP, ANSWER_TOKENS) for prompt in prompts]
        return torch.stack([torch.stack(group.tokens) for group in self.groups])

    def logprobs(self, prompts: list[Prompt], completions: Tensor) -> Tensor:
        logprobs = vlk.completion_logprobs(self.model, prompts, completions)
        # With an engine, these would be the ids and the log-probs that it reports.
        ids, sampled = [prompt["input_ids"] for prompt in prompts], [group.logprobs for group in self.groups]
        vlk.check_rollout(self.processor, prompts, ids, logprobs, sampled, max_js=1e-4)
        return logprobs.view(completions.shape)


class Stock:
    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        self.model, self.processor = model, processor

    def prompt(self, video: vlk.Video) -> Prompt:
        messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        prompt = self.processor(text=[text], return_tensors="pt", **video.processor_inputs())
        return {name: value.to(DEVICE) for name, value in prompt.items() if isinstance(value, Tensor)}

    def roll_out(self, prompts: list[Prompt]) -> Tensor:
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP, "max_new_tokens": ANSWER_TOKENS}
        return torch.stack([self.model.generate(**prompt, **options)[:, -ANSWER_TOKENS:] for prompt in prompts])

    def logprobs(self, prompts: list[Prompt], completions: Tensor) -> Tensor:
        return torch.stack([self._group_logprobs(*pair) for pair in zip(prompts, completions, strict=True)])

    def _group_logprobs(self, prompt: Prompt, tokens: Tensor) -> Tensor:
        batch = {name: value.repeat(GROUP, 1) for name, value in prompt.items() if name != "attention_mask"}
        batch["input_ids"] = torch.cat([batch["input_ids"], tokens[:, :-1]], dim=1)
        batch["mm_token_type_ids"] = torch.cat([batch["mm_token_type_ids"], 0 * tokens[:, :-1]], dim=1)
        logits = self.model(**batch, logits_to_keep=ANSWER_TOKENS, use_cache=False).logits
        return logits.log_softmax(-1).gather(2, tokens[..., None])[..., 0]


def new_model(processor: ProcessorMixin) -> PreTrainedModel:
    """It answers in lower-case letters only. The stock model would raise on a placeholder that it sampled itself."""
    model = tiny_model(processor)
    bias = torch.full((len(processor.tokenizer),), -1e4)
    bias[processor.tokenizer.convert_tokens_to_ids(list(string.ascii_lowercase))] = 0
    model.lm_head.bias = torch.nn.Parameter(bias, requires_grad=False)
    return model.to(DEVICE)


def generated_clip(colour: str, frames: int, random: np.random.Generator) -> vlk.Video:
    """Draw a square on its way between two random places, over noise."""
    start, end = random.integers(SIDE - SQUARE, size=(2, 2))
    with tempfile.TemporaryDirectory() as folder:
        for number, (top, left) in enumerate(np.linspace(start, end, frames, dtype=int)):
            picture = random.integers(96, 160, (SIDE, SIDE, 3), dtype=np.uint8)
            picture[top : top + SQUARE, left : left + SQUARE] = COLOURS[colour]
            Image.fromarray(picture).save(Path(folder) / f"{number}.bmp")
        return vlk.load_video(folder, frames)


def train(kind: type[Patched | Stock], steps: int, frames: int, replay: list[Tensor] | None = None) -> History:
    """Each step sees one new clip of each colour. With `replay`, its completions take the place of the rollouts."""
    processor, random, run, start = tiny_processor(), np.random.default_rng(0), History(), time.perf_counter()
    policy = kind(new_model(processor), processor)
    optimizer = torch.optim.Adam(policy.model.parameters(), lr=LEARNING_RATE)
    answers = torch.tensor(processor.tokenizer.convert_tokens_to_ids(list(COLOURS)), device=DEVICE)
    torch.manual_seed(0)
    for step in range(steps):
        prompts = [policy.prompt(generated_clip(colour, frames, random)) for colour in COLOURS]
        completions = policy.roll_out(prompts) if replay is None else replay[step]
        rewards = (completions == answers[:, None, None]).float().mean(2)  # the share of letters that are right
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        # On policy this has the gradient of GRPO's clipped ratio, whose own value is always 0.
        loss = -(advantages[..., None] * policy.logprobs(prompts, completions)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        run.rewards.append(rewards.mean().item())
        run.losses.append(loss.item())
        run.completions.append(completions)
        if step % 10 == 0 and replay is None:
            print(f"{kind.__name__.lower()}, step {step}: reward {run.rewards[-1]:.2f}", file=sys.stderr)
    run.seconds = time.perf_counter() - start
    return run


def plot(runs: dict[str, History], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="mean reward", ylim=(0, 1.02))
    for name, run in runs.items():
        axes.plot(run.rewards, "--" if name == "stock" else "-", label=name)
    axes.axhline(1 / len(COLOURS), color="grey", linestyle=":", label="the best without the pixels")
    axes.legend(loc="lower right")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--frames", type=int, default=4)
    parser.add_argument("--plot", type=Path, default=Path("rewards.png"))
    parser.add_argument("--no-stock-run", action="store_true", help="skip the stock model's own rollouts, and the plot")
    options = parser.parse_args()
    if min(options.steps, options.frames) < 1:
        parser.error("--steps and --frames must be at least 1")
    if not options.no_stock_run and not (find_spec("matplotlib") and options.plot.parent.is_dir()):
        parser.error(f"the plot needs matplotlib and the folder {options.plot.parent}; or pass --no-stock-run")
    torch.backends.cudnn.allow_tf32 = False  # or the stock patch embedding is not fp32 on a GPU

    runs = {"patched": train(Patched, options.steps, options.frames)}
    replayed = train(Stock, min(COMPARED_STEPS, options.steps), options.frames, runs["patched"].completions)
    if not options.no_stock_run:
        runs["stock"] = train(Stock, options.steps, options.frames)
        plot(runs, options.plot)
    summary: dict[str, Any] = {
        name: {
            "first_reward": np.mean(run.rewards[:5]),
            "last_reward": np.mean(run.rewards[-5:]),
            "seconds": run.seconds,
        }
        for name, run in runs.items()
    }
    gaps = np.subtract(replayed.losses, runs["patched"].losses[:COMPARED_STEPS])
    summary["same_completions"] = {
        "steps": len(gaps),
        "largest_loss": np.abs(replayed.losses).max(),
        "largest_loss_gap": np.abs(gaps).max(),
    }
    print(json.dumps(summary, indent=2))


if __name__ == "__main__":
    main()
