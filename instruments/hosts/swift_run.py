"""ms-swift's own command-line pipeline and GRPO trainer on a small Qwen3-VL, with given completions for rollouts."""

import instruments.hosts.engine_environment  # noqa: F401  vLLM's settings, before ms-swift imports it

# isort: split
import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from accelerate import PartialState
from PIL import Image
from safetensors.torch import load_file, save_file
from swift.megatron.pipelines.train.rlhf import MegatronRLHF
from swift.megatron.trainers import base, rollout_mixin
from swift.megatron.trainers import utils as trainer_utils
from swift.rewards import ORM, orms
from swift.rlhf_trainers.utils import encode_sample
from swift.template.templates.qwen import Qwen3VLTemplate

from instruments.hosts.text_models import small_text_model
from vlkernels.cli.plugins import plugin_path
from vlkernels.models.small import small_model, small_processor


@cache
def processor():
    return small_processor()


def save_model(folder, experts=0, tied=False, width=64, **text_options):
    model = small_model(processor(), width, experts, **text_options)
    model.config.vision_config.deepstack_visual_indexes = [0, 2]  # all on the first of two pipeline stages
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = tied
    torch.manual_seed(0)
    type(model)(model.config).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")  # mcore-bridge takes experts as they were published
    published = {name: (weight.mT if "experts" in name else weight).contiguous() for name, weight in weights.items()}
    save_file(published, folder / "model.safetensors", {"format": "pt"})
    processor().save_pretrained(folder)
    return folder


def save_text_model(folder, **options):
    small_text_model(**options).save_pretrained(folder)
    processor().tokenizer.save_pretrained(folder)
    return folder


def save_video(folder, frames, size, seed):
    folder.mkdir()
    for index, frame in enumerate(np.random.default_rng(seed).integers(256, size=(frames, *size, 3), dtype=np.uint8)):
        Image.fromarray(frame).save(folder / f"{index:04}.png", compress_level=0)
    return sorted(map(str, folder.iterdir()))


def save_dataset(path, rows):
    """Each row is a question and its media."""
    lines = [{"messages": [{"role": "user", "content": question}], **media} for question, media in rows]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return path


class SumOfIds(ORM):
    def __call__(self, completions, response_token_ids, **_):
        return [sum(ids) % 7 / 7 for ids in response_token_ids]


@dataclass
class Rollouts:
    """Takes the engine's place. A completion depends on its place in the generation batch alone."""

    lengths: tuple = (5, 1, 9, 3)
    first_token: int | None = None

    def generate(self, trainer, samples):
        samples = trainer._preprocess_inputs(samples)
        for place, sample in enumerate(samples, start=dist.get_rank() * len(samples)):
            ids = np.random.default_rng(place).integers(256, size=self.lengths[place % len(self.lengths)]).tolist()
            sample.response_token_ids = ids if self.first_token is None else [self.first_token, *ids[1:]]
            sample.messages.append({"role": "assistant", "content": "given"})
            sample.finish_reason, sample.rollout_logprobs = "stop", [[-5.0] * len(ids)]
        return samples


def _without_engine(stock):
    def initialise(trainer):
        trainer.args.use_vllm = False
        stock(trainer)
        trainer.vllm_version_ge_0_10_2 = True

    return initialise


_Mixin = rollout_mixin.MegatronRolloutMixin
orms["sum_of_ids"] = SumOfIds
for _module in (rollout_mixin, trainer_utils, base):
    _module.get_current_device = torch.cuda.current_device

FLAGS = {
    "rlhf_type": "grpo",
    "template": "qwen3_vl",
    "check_model": False,
    "torch_dtype": "float32",
    "fp16": False,
    "bf16": False,
    "use_cpu_initialization": True,
    "vit_attn_impl": "sdpa",
    "bias_activation_fusion": False,
    "moe_permute_fusion": False,
    "overlap_p2p_comm": False,
    "use_vllm": True,
    "vllm_mode": "colocate",
    "reward_funcs": "sum_of_ids",
    "num_generations": 4,
    "max_completion_length": 16,
    "max_length": 64,
    "micro_batch_size": 1,
    "global_batch_size": 8,
    "steps_per_generation": 1,
    "temperature": 0.7,
    "dataset_shuffle": False,
    "dataloader_num_workers": 0,
    "dataloader_pin_memory": False,
    "split_dataset_ratio": 0,
    "train_iters": 100,
    "save_steps": 1000,
    "logging_steps": 1000,
    "add_version": False,
    "lora_dropout": 0,
    # With these an update is minus the gradient.
    "optimizer": "sgd",
    "sgd_momentum": 0,
    "lr": 1,
    "lr_decay_style": "constant",
    "weight_decay": 0,
    "clip_grad": 0,
    "use_distributed_optimizer": False,
}


def enter_rank(model):
    """In a rank whose process group is up: what torchrun and the published vocabulary would give."""
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    PartialState(cpu=True)  # ms-swift gathers through it
    config = json.loads((Path(model) / "config.json").read_text())
    for name in config.keys() & {"image_token_id", "video_token_id"}:
        setattr(Qwen3VLTemplate, name, config[name])
    return config


def pipeline_for(folder, plugin, rollouts=None, **flags):
    config = enter_rank(flags["model"])
    os.environ.update(VIDEO_MIN_TOKEN_NUM="1", IMAGE_MIN_TOKEN_NUM="1")
    _Mixin._init_rollout_engine = _without_engine(_Mixin._init_rollout_engine)
    _Mixin._generate_completions = lambda trainer, samples: (rollouts or Rollouts()).generate(trainer, samples)
    flags = {"output_dir": Path(folder) / "output"} | flags
    flags |= {"model_type": config["model_type"]} | ({"external_plugins": plugin_path("swift")} if plugin else {})
    return MegatronRLHF(words_of(flags))


def words_of(flags):
    return [word for name, value in flags.items() for word in (f"--{name}", *str(value).split())]


class Run:
    def __init__(self, folder, plugin, rollouts=None, **flags):
        pipeline = pipeline_for(folder, plugin, rollouts, **FLAGS | flags)
        datasets = pipeline._prepare_dataset()
        pipeline.args.init_iters(*datasets)
        self.trainer = pipeline.prepare_trainer()
        self.data, self.validation_data = self.trainer.setup_training(*datasets)

    def step(self):
        """The step's metrics, as they would be logged, on the last pipeline stage."""
        self.trainer._train_metrics = {}
        self.trainer.state.should_log = False
        metrics, _, updated = self.trainer.train_step(self.data)
        assert updated
        logs = {}
        self.trainer._aggregated_metrics(metrics, logs)
        self.trainer._log_callback(logs, logs.pop("n_steps"))
        return logs

    def weights(self):
        """By their names in Transformers, whole, on every rank."""
        lora = self.trainer.args.tuner_type == "lora"
        exported = self.trainer.bridge.export_weights(self.trainer.unwrapped_models, peft_format=lora)
        return {name: weight.detach().clone() for name, weight in exported}

    def recording_samples(self):
        """A list that will hold every rank's samples, as ms-swift itself encodes them."""
        trainer, samples, compute_advantages = self.trainer, [], self.trainer._compute_advantages

        def record(own_samples, *args, **kwargs):
            with trainer._template_context(trainer.template):
                samples.extend(encode_sample(s, trainer.template) for s in trainer_utils.gather_object(own_samples))
            return compute_advantages(own_samples, *args, **kwargs)

        trainer._compute_advantages = record
        return samples

    def micro_batches(self):
        return [batch for step in self.trainer._buffered_inputs for batch in step]
