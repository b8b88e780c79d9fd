"""Runs of `swift rlhf` with the plugin and without it, each kind in processes of its own."""

from instruments.hosts.swift_rlhf_run import GivenRollouts, save_rows, trainer_for

# isort: split
import os
import tempfile
from collections import Counter
from dataclasses import dataclass, field

import deepspeed  # noqa: F401  before the ranks are forked
import torch
import transformers
from qwen_vl_utils import vision_process
from swift.arguments import RLHFArguments
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from instruments.hosts.text_models import small_text_model
from instruments.hosts.trl_run import (
    allow_deepspeed_on_cpu,
    allow_fsdp_on_cpu,
    deepspeed_gradients,
    save_clip,
    save_model,
)
from tests.integrations.trainers.comparing import differences
from tests.integrations.trl.budgets import packs_of
from tests.support.ranks import run_ranks
from vlkernels.backends.transformers.parts import find_lm
from vlkernels.integrations.swift import videos
from vlkernels.models.qwen2_5_vl import small as qwen2_5_vl
from vlkernels.packing.tokens import FEATURE, TEXT

CLIPS = [(8, (64, 96)), (4, (64, 64)), (6, (96, 64)), (4, (64, 64))]  # frames and their size


def save_files(folder):
    clips = [save_clip(folder / f"{seed}.mp4", *size, seed) for seed, size in enumerate(CLIPS)]
    rows = [(f"<video>{number}: what happens?", {"videos": [clip]}) for number, clip in enumerate(clips)]
    questions = [(f"Is {number} a prime number, and why is it so?", {}) for number in range(4)]
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=384, initializer_range=1 / 8, **sizes))
    windowed = qwen2_5_vl.small_processor()
    for part in (windowed, tuned := qwen2_5_vl.small_model(windowed, width=64)):
        part.save_pretrained(folder / "windows")
    text = {name: value for name, value in tuned.config.text_config.to_dict().items() if name != "model_type"}
    marks = {name: value for name, value in tuned.config.to_dict().items() if name.endswith("_token_id")}
    tower = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=tower, **marks)
    for part in (windowed, transformers.Qwen2VLForConditionalGeneration(config)):
        part.save_pretrained(folder / "generic-video")
    return {
        "windows": folder / "windows",
        "generic video": folder / "generic-video",
        "dense": save_model(folder / "dense", num_hidden_layers=3),
        "moe": save_model(folder / "moe", experts=4, num_hidden_layers=3),
        "recurrent": save_model(folder / "recurrent", recurrent=True),
        "text": save_model(folder / "text", small_text_model(vocab_size=384)),
        "generic": save_model(folder / "generic", llama),
        "videos": save_rows(folder / "videos.jsonl", rows),
        "mixed": save_rows(folder / "mixed.jsonl", [*rows[:2], *questions[:2]]),  # the second of two ranks has text
        "questions": save_rows(folder / "questions.jsonl", questions),
    }


@dataclass(eq=False)
class Run(transformers.TrainerCallback):
    """What a trainer found, logged and ran."""

    gradients: list = field(default_factory=list)  # by step
    logs: list = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)
    wrapper: str = ""

    def on_pre_optimizer_step(self, *_, model, **__):
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.gradients.append(
            {name.replace("._checkpoint_wrapped_module", ""): _whole_gradient(one) for name, one in trained.items()}
        )

    def on_log(self, *_, logs, **__):
        ignored = ("time", "second", "flos", "speed", "memory", "step")
        self.logs.append({name: value for name, value in logs.items() if not any(word in name for word in ignored)})

    def count_tokens(self, _, __, inputs):
        if torch.is_grad_enabled() and "vlk_job" in inputs:
            self.counts["video tokens"] += int((inputs["vlk_job"].request.pack.tokens[:, FEATURE] != TEXT).sum())


def _whole_gradient(weight):
    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
    return gradient.full_tensor() if isinstance(gradient, DTensor) else gradient.clone()


def train(files, plugin, model="dense", dataset="videos", rollouts=GivenRollouts(), max_tokens=None, fps=2.0, **flags):  # noqa: B008
    """Stock runs under DDP in place of FSDP2, where it hangs if only some ranks have a video."""
    for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "FSDP_CPU_RAM_EFFICIENT_LOADING"):
        os.environ.pop(name, None)
    flags |= {"model": files[model], "dataset": files[dataset]} | ({} if plugin else {"fsdp": None})
    if flags.get("eval_strategy"):
        flags["val_dataset"] = files[dataset]
    if flags.get("deepspeed"):
        allow_deepspeed_on_cpu()
        flags |= {"use_cpu": False}
    run, read_clip = Run(), videos.read_clip
    with tempfile.TemporaryDirectory() as folder, packs_of(max_tokens), deepspeed_gradients() as partitioned:
        trainer = trainer_for(folder, plugin, rollouts, run, **flags)
        assert type(trainer).__module__.startswith("vlkernels." if plugin else "swift.")
        vision_process.FPS = fps
        find_lm(trainer.model).model.register_forward_pre_hook(run.count_tokens, with_kwargs=True)
        videos.read_clip = lambda *args, **kwargs: run.counts.update(["decoded"]) or read_clip(*args, **kwargs)
        trainer.train()
    videos.read_clip, run.wrapper = read_clip, type(trainer.model_wrapped).__name__
    run.gradients = partitioned or run.gradients
    return run


def _train_all(_, files, plugin, cases):
    allow_fsdp_on_cpu()
    RLHFArguments._check_padding_free = lambda _: None  # it asks for flash-attn, though SDPA can do it too
    if plugin and any("fsdp" in case for case in cases.values()):  # whose collectives are worth holding to NCCL's rules
        return {name: train(files, plugin, **case) for name, case in cases.items()}
    with _disable_current_modes():
        return {name: train(files, plugin, **case) for name, case in cases.items()}


def on_and_off(ranks, files, cases):
    """Return each rank's runs by case, with the plugin and without it."""
    return [run_ranks(ranks, _train_all, files, plugin, cases) for plugin in (True, False)]


def compared(ranks, files, cases):
    """Return the errors of each case's gradients and logs on each rank, and each rank's runs with the plugin."""
    ours, stock = on_and_off(ranks, files, cases)
    errors = {}
    for rank, (got, wanted) in enumerate(zip(ours, stock, strict=True)):
        for case in cases:
            for step, pair in enumerate(zip(got[case].gradients, wanted[case].gradients, strict=True)):
                found = differences(*pair)
                errors[f"{case}, rank {rank}, step {step}: {max(found, key=found.get)}"] = max(found.values())
            for line, (mine, theirs) in enumerate(zip(got[case].logs, wanted[case].logs, strict=True)):
                assert mine.keys() == theirs.keys(), case
                for name in (name for name, one in theirs.items() if mine[name] != one and str(mine[name]) != str(one)):
                    errors[f"{case}, log {line}, {name}"] = abs(mine[name] - theirs[name]) / max(1, abs(theirs[name]))
    return errors, ours
