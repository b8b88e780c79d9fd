"""`swift rlhf` from its command line, on a small model and a CPU."""

import instruments.hosts.engine_environment  # noqa: F401  vLLM's settings, before ms-swift imports it

# isort: split
import gc
import json
import os

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", USE_HF="1", DS_ACCELERATOR="cpu", WANDB_MODE="disabled")
os.environ.update(VIDEO_MIN_TOKEN_NUM="1", IMAGE_MIN_TOKEN_NUM="1", FORCE_QWENVL_VIDEO_READER="decord")
os.environ.setdefault("LOG_LEVEL", "WARNING")

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch.distributed as dist
from swift.pipelines.train.rlhf import SwiftRLHF
from swift.rewards import ORM, orms
from swift.rlhf_trainers import GRPOTrainer
from swift.template.templates.qwen import Qwen2VLTemplate, Qwen3_5Template
from transformers import TrainerCallback

# isort: split
from instruments.hosts.trl_run import join_ranks
from vlkernels.cli.plugins import plugin_path

FLAGS = {
    "rlhf_type": "grpo",
    "reward_funcs": "sum_of_ids",
    "num_generations": 4,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "max_completion_length": 16,
    "max_steps": 1,
    "dataset_shuffle": False,
    "split_dataset_ratio": 0,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "add_version": False,
    "check_model": False,
    "lora_dropout": 0,
    # Plain SGD with large steps, so that a second step differs from the first.
    "optim": "sgd",
    "learning_rate": 1,
    "lr_scheduler_type": "constant",
    "weight_decay": 0,
    "max_grad_norm": 0,
    # For a CPU.
    "use_cpu": True,
    "ddp_backend": "gloo",
    "torch_dtype": "float32",
    "fp16": False,
    "bf16": False,
    "dataloader_num_workers": 0,
    "dataloader_pin_memory": False,
}
_TEMPLATES = {"qwen3_vl_moe": "qwen3_vl", "qwen2": "qwen2_5", "llama": "qwen2_5"}  # others have their model's name


class SumOfIds(ORM):
    def __call__(self, completions, response_token_ids, **_):
        return [int(np.sum(np.concatenate([np.ravel(turn) for turn in ids]))) % 7 / 7 for ids in response_token_ids]


orms["sum_of_ids"] = SumOfIds


@dataclass
class GivenRollouts:
    """Takes the engine's place. A completion depends on its place in the generation alone; the longest are cut off.

    Args:
        turns: replies of the policy, with a user's message between each two.
        ranks_with_logprobs: how many of the ranks get the rollout's log-probs.
    """

    lengths: tuple = (5, 1, 9, 3, 4)
    turns: int = 1
    ranks_with_logprobs: int = 64

    def generate(self, trainer, samples):
        samples = trainer._preprocess_inputs(samples)
        for place, sample in enumerate(samples, start=dist.get_rank() * len(samples)):
            random, length = np.random.default_rng(place), self.lengths[place % len(self.lengths)]
            turns = random.integers(256, size=(self.turns, length)).tolist()
            sample.response_token_ids = turns if self.turns > 1 else turns[0]
            reply = {"role": "assistant", "content": "given"}
            sample.messages += [dict(one) for one in [reply, {"role": "user", "content": "Sure?"}] * self.turns][:-1]
            sample.finish_reason = "length" if length == max(self.lengths) > min(self.lengths) else "stop"
            if dist.get_rank() < self.ranks_with_logprobs:
                sample.rollout_logprobs = random.uniform(-7, -5, size=(self.turns, length)).tolist()
        return samples


def save_rows(path, rows):
    """Each row is a question and its media."""
    lines = [{"messages": [{"role": "user", "content": question}], **media} for question, media in rows]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return path


def trainer_for(folder, plugin, rollouts=None, callback=None, **flags) -> GRPOTrainer:
    """In a rank whose process group is up, the trainer that the command would train. `rollouts` replace its engine."""
    gc.freeze()  # ms-swift collects often, which would walk all its modules
    join_ranks(dist.get_rank(), dist.get_world_size())
    config = json.loads((Path(flags["model"]) / "config.json").read_text())
    for name in config.keys() & {"image_token_id", "video_token_id"}:  # the templates have the published ones
        for template in (Qwen2VLTemplate, Qwen3_5Template):
            setattr(template, name, config[name])
    kind = config["model_type"]
    flags = FLAGS | {"output_dir": folder, "model_type": kind, "template": _TEMPLATES.get(kind, kind)} | flags
    flags |= {"external_plugins": plugin_path("swift")} if plugin else {}
    given = {name: value for name, value in flags.items() if value is not None}
    pipeline = SwiftRLHF([word for name, value in given.items() for word in (f"--{name}", str(value))])
    pipeline.train = lambda trainer: trainer
    trainer = pipeline.run()
    trainer.add_callback(callback or TrainerCallback())
    if rollouts is not None:
        trainer._generate_completions = lambda samples: rollouts.generate(trainer, samples)
    return trainer
