"""Small runs of TRL's GRPO trainer on a CPU, ours or the stock one with the video put back."""

import os
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from unittest.mock import patch

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", DO_NOT_TRACK="1", TRL_EXPERIMENTAL_SILENCE="1")

import av
import numpy as np
import torch
import trl
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from vlkernels.models.small import small_model, small_processor

QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}


def save_model(folder, model=None, **options):
    """Its likeliest tokens are never placeholders, which the stock model dies of."""
    processor = small_processor()
    model = small_model(processor, **{"width": 64} | options) if model is None else model
    model.lm_head.weight.data[256:] = 0
    model.save_pretrained(folder)
    (processor if hasattr(model.config, "vision_config") else processor.tokenizer).save_pretrained(folder)
    return str(folder)


def save_clip(path, frames, size=(64, 64), seed=0, colour=None):
    """Noise at 2 frames a second, with a large square of this colour somewhere."""
    random = np.random.default_rng(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=2, height=size[0], width=size[1], options={"preset": "ultrafast"})
        for _ in range(frames):
            picture = random.integers(64, 192, (*size, 3), dtype=np.uint8)
            if colour is not None:
                top, left = random.integers(24, size=2)
                picture[top : top + 40, left : left + 40] = colour
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return str(path)


class StockWithVideo(trl.GRPOTrainer):
    """TRL's trainer on the unpatched model. TRL drops a video before the loss, so each call gets its pixels here."""

    prompts = ()  # the stock processor's outputs, no two with the same ids

    def _get_per_token_logps_and_entropies(self, model, *arguments, **keywords):
        return super()._get_per_token_logps_and_entropies(partial(self._call, model), *arguments, **keywords)

    def _call(self, model, input_ids, attention_mask, **inputs):
        rows = [ids[mask != 0] for ids, mask in zip(input_ids, attention_mask, strict=True)]
        found = [one for row in rows for one in self.prompts if _starts_with(row, one["input_ids"][0])]
        if found:
            names = [name for name in found[0] if name.startswith("pixel_") or name == "video_grid_thw"]
            inputs |= {name: torch.cat([one[name] for one in found]) for name in names}
        if found and "video_grid_thw" in found[0]:
            inputs["mm_token_type_ids"] = 2 * (input_ids == self.model.config.video_token_id)
        return model(input_ids=input_ids, attention_mask=attention_mask, **inputs)


def _starts_with(row, start):
    return torch.equal(row[: len(start)], start)


def join_ranks(rank, world_size):
    """What a launcher tells Accelerate. The process group is there already."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


def allow_fsdp_on_cpu():
    """Accelerate takes its FSDP path only on an accelerator. From this one switch on, all is its own code."""
    initialise = AcceleratorState.__init__

    def as_on_gpus(state, *arguments, fsdp_plugin=None, **keywords):
        initialise(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            fsdp_plugin.set_mixed_precision(state.mixed_precision) if state.mixed_precision != "no" else None
            state.fsdp_plugin, state.distributed_type = fsdp_plugin, DistributedType.FSDP
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = as_on_gpus


def allow_deepspeed_on_cpu():
    """DeepSpeed has an accelerator for CPUs, but Accelerate finds no backend there unless it is to do without it."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # an all-reduce that it would compile first
    type(import_module("deepspeed").get_accelerator()).is_fp16_supported = lambda _: True  # it asks for fast kernels
    import_module("transformers.training_args").is_torch_bf16_gpu_available = lambda: True
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)


@contextmanager
def deepspeed_gradients():
    """Give a list that gets each step's whole gradients by name. DeepSpeed uses them up before a callback is called."""
    from deepspeed import DeepSpeedEngine
    from deepspeed.utils import safe_get_full_grad

    steps, step = [], DeepSpeedEngine.step

    def note_and_step(engine):
        trained = {name: weight for name, weight in engine.module.named_parameters() if weight.requires_grad}
        steps.append({name: safe_get_full_grad(weight).clone() for name, weight in trained.items()})
        step(engine)

    with patch.object(DeepSpeedEngine, "step", note_and_step):
        yield steps
