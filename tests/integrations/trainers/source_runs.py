"""The rows that slime and NeMo-RL are tested on, and what is recorded of an update."""

import logging
import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import mpu
from megatron.core.utils import unwrap_model

from instruments.hosts.text_models import small_text_model
from tests.integrations.trainers.comparing import differences
from tests.integrations.trainers.families import save_family
from tests.support.processes import ROOT
from vlkernels.models.small import small_model, small_processor

PROMPT, PAIR_PATCHES = 61, 24
_START, _END, _IMAGE, _VIDEO = 260, 261, 262, 263


def save_models(folder):
    """Each beside a reference whose decoder differs, so that the KL term has a gradient."""
    processor, moe = small_processor(), {"experts": 4, "moe_intermediate_size": 48, "norm_topk_prob": True}
    models = {
        "text": small_text_model(vocab_size=512),
        "moe": small_text_model(vocab_size=512, **moe),
        "vision": small_model(processor, 64, vocab_size=512),
        "vision-4-heads": small_model(processor, 64, vocab_size=512, num_key_value_heads=4),
    }
    models["vision-4-heads"].config.vision_config.num_heads = 4
    for name, model in models.items():
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        for place in (folder / name, folder / f"{name}-ref"):
            model.save_pretrained(place)
            (processor if "vision" in name else processor.tokenizer).save_pretrained(place)
            model.lm_head.weight.data.mul_(0.9)
    for name in ("qwen2.5", "qwen2.5-vl", "qwen3.5-moe"):
        (folder / f"{name}-ref").symlink_to(save_family(folder, name))
    return folder


@dataclass
class Row:
    group: int
    ids: torch.Tensor
    mask: torch.Tensor  # True at each token that the policy sampled
    prompt_length: int
    reward: float
    media: dict = field(default_factory=dict)


def rows_for(sizes, vision=False, seed=0, has_clock=False):
    """Groups of these sizes. Every third row has a tool's reply in it.

    With `vision` the groups take turns: two videos behind the same ids, none, and an image with more in the replies.
    With `has_clock` they are Qwen2.5-VL's, whose video is one run of placeholders, with the seconds that a pair lasts.
    """
    random, rows = torch.Generator().manual_seed(seed), []

    def text(length):
        return torch.randint(256, (length,), generator=random)

    def frames(token, pairs):
        span = torch.tensor([_START, *[token] * (PAIR_PATCHES // 4), _END])
        pixels = torch.randn(pairs * PAIR_PATCHES, 1176 if has_clock else 1536, generator=random)
        if has_clock:
            return torch.tensor([_START, *[token] * (pairs * PAIR_PATCHES // 4), _END]), pixels
        return torch.cat([part for pair in range(pairs) for part in (torch.tensor([pair]), span)]), pixels

    for group, size in enumerate(sizes):
        kind, prompt, media = ("video", "video", "text", "image")[group % 4] if vision else "text", text(PROMPT), {}
        if kind == "video":
            span, pixels = frames(_VIDEO, 3)
            prompt = torch.cat([span, torch.arange(PROMPT - len(span))])
            media = {"pixel_values_videos": pixels, "video_grid_thw": torch.tensor([[3, 4, 6]])}
            media |= {"second_per_grid_ts": torch.tensor([2.0 + group])} if has_clock else {}
        if kind == "image":
            span, pixels = frames(_IMAGE, 1)
            prompt = torch.cat([span, prompt[len(span) :]])
            media = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 6]])}
        for member in range(size):
            turns, its_media = [(prompt, False), (text(1 + (5 * member + group) % 11), True)], media
            if member % 3 == 2:
                reply = text(4)
                if kind == "image":
                    reply, more = frames(_IMAGE, 1)
                    its_media = {
                        "pixel_values": torch.cat([pixels, more]),
                        "image_grid_thw": torch.tensor([[1, 4, 6]] * 2),
                    }
                turns += [(reply, False), (text(25), True)]
            ids, mask = torch.cat([x for x, _ in turns]), torch.cat([torch.full(x.shape, own) for x, own in turns])
            rows.append(Row(group, ids, mask, PROMPT, torch.rand((), generator=random).item(), its_media))
    return rows


def rows_of(model, sizes, seed=0):
    """The rows for one of `save_models`."""
    rows = rows_for(sizes, "vision" in model or model in ("qwen2.5-vl", "qwen3.5-moe"), seed, model == "qwen2.5-vl")
    for row in rows if model == "qwen3.5-moe" else ():  # slime's own model for it takes only even lengths
        row.ids, row.mask = (torch.cat([x, x[-1:]])[: len(x) + len(x) % 2] for x in (row.ids, row.mask))
    return rows


def words_of_example(name, checkout, scratch, *arguments):
    """Those of the last command that an example launch runs. The commands only write them down."""
    for command in ("ray", "uv", "vlkernels"):
        (scratch / command).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {scratch}/words\n')
        (scratch / command).chmod(0o755)
    environment = os.environ | {"PATH": f"{scratch}:{os.environ['PATH']}"}
    subprocess.run([ROOT / "examples" / name, *arguments], cwd=checkout, env=environment, check=True)
    return (scratch / "words").read_text().splitlines()


def providers_without_fusions(**settings):
    """Neither trainer passes all its options for them on to Megatron-Bridge's provider."""
    from megatron.bridge import AutoBridge

    def provider_of(*args, stock=AutoBridge.to_megatron_provider, **kwargs):
        provider = stock(*args, **kwargs)
        vars(provider).update({name: False for name in vars(provider) if name.endswith("_fusion")}, **settings)
        if type(provider).__name__ == "Qwen25VLModelProvider":  # it has the published sections, whatever the config
            provider.mrope_section = [2, 2, 4]
        return provider

    return mock.patch.object(AutoBridge, "to_megatron_provider", provider_of)


class Watch(logging.Handler):
    """Records the gradients that reach the optimizer, the tokens of each pass and the patches that the tower gets."""

    def __init__(self, model, optimizer):
        super().__init__()
        self.gradients, self.metrics, self.passes, self.patches, self.messages = [], [], [], [], []
        self._model, bare, step = model, unwrap_model(model), optimizer.step

        def recorded_step():
            self.cp_rank = mpu.get_context_parallel_rank()  # now, since slime's groups are gone while it sleeps
            self.gradients.append(self._whole_gradients())
            return step()

        def count_tokens(_, args, kwargs):
            ids = kwargs["vlk_job"].request.pack.tokens[:, 0] if "vlk_job" in kwargs else kwargs["input_ids"].numpy()
            self.passes.append((torch.is_grad_enabled(), ids.ravel()))

        optimizer.step = recorded_step
        bare.register_forward_pre_hook(count_tokens, with_kwargs=True)
        if tower := getattr(bare, "vision_model", None):
            tower.patch_embed.register_forward_pre_hook(lambda _, inputs: self.patches.append(len(inputs[0])))
            # Before 0.8, Megatron-Bridge has the tanh form here, and so differs from Transformers and from a pack.
            for merger in (tower.merger, *getattr(tower.decoder, "deepstack_merger_list", ())):
                merger.activation_func = torch.nn.functional.gelu

    def _whole_gradients(self):
        """After a distributed optimizer's reduction, each rank's buffer is right only in its own shard."""
        for buffer in (*self._model.buffers, *self._model.expert_parallel_buffers):
            group = buffer.data_parallel_group
            for bucket in buffer.buckets if self._model.ddp_config.use_distributed_optimizer else ():
                shards = list(bucket.grad_data.chunk(group.size()))
                dist.all_gather(shards, shards[group.rank()].clone(), group=group)
        named = unwrap_model(self._model).named_parameters()
        return {name: value.main_grad.clone() for name, value in named if value.requires_grad}

    def emit(self, record):
        self.messages.append(record.getMessage())

    @contextmanager
    def logging(self, logger):
        logger.addHandler(self)
        yield
        logger.removeHandler(self)

    def result(self, **more):
        names = ("gradients", "metrics", "passes", "patches", "messages", "cp_rank")
        return SimpleNamespace(**{name: getattr(self, name) for name in names}, **more)


def prompt_runs(results, rows):
    """For each group of text, how often its prompt's first tokens ran in the update."""
    passes = [ids for result in results if result.cp_rank == 0 for trains, ids in result.passes if trains]
    prompts = {row.group: row.ids[:8].numpy().tobytes() for row in rows}
    return [sum(ids.astype("int64").tobytes().count(prompt) for ids in passes) for prompt in prompts.values()]


def errors_between(got, wanted, gradients=True):
    """Of one rank's steps. A metric's error is relative to its size, or to 1 if it is smaller."""
    errors = {}
    for step, (mine, theirs) in enumerate(zip(got.gradients, wanted.gradients, strict=True) if gradients else ()):
        assert mine.keys() == theirs.keys()
        errors |= {f"{name} in step {step}": error for name, error in differences(mine, theirs).items()}
    for step, (mine, theirs) in enumerate(zip(got.metrics, wanted.metrics, strict=True)):
        errors |= {f"{name} {step}": abs(mine[name] - value) / max(abs(value), 1) for name, value in theirs.items()}
    return errors
