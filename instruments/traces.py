"""Memory, FLOPs and traffic of the real code, on meta tensors and a fake process group."""

from contextlib import nullcontext
from typing import Any

import torch

import vlkernels as vlk
from instruments.fake_cluster import fake_ranks
from instruments.meter import Meter, StockOnMeta, TrafficMeter
from instruments.reference_workload import LORA_RANK, config_8b, random_model, reference_group, with_pixels_on_cpu
from instruments.steps import patched_step
from vlkernels.backends.transformers.demo_models import with_checkpointing, with_lora
from vlkernels.backends.transformers.reference import sample_inputs
from vlkernels.cli.workload import GrpoGroup, patched_update

GIB = 2**30


def lora_model(adapter_dtype: torch.dtype) -> Any:
    model = with_lora(with_checkpointing(random_model(config_8b(), "meta")), LORA_RANK).train()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(adapter_dtype if parameter.requires_grad else parameter.dtype)
    return model


def trace_update(model: Any, frames: int, rank: int = 0, world_size: int = 1, **options: Any) -> Meter:
    """One patched update of the whole group. The pixels are on the CPU, so only chunks of them count."""
    group = with_pixels_on_cpu(reference_group(frames, "meta"))
    with fake_ranks(rank, world_size) as ranks, Meter([*model.parameters(), *model.buffers()]) as meter:
        patched_update(vlk.patch(model, ranks, **options), group)
    vlk.unpatch(model).zero_grad()
    return meter


def trace_step(model: Any, group: GrpoGroup, rank: int = 0, world_size: int = 1, **options: Any) -> TrafficMeter:
    """The tower, the old policy's pass, the reference's and the update."""
    with fake_ranks(rank, world_size) as ranks, TrafficMeter([*model.parameters(), *model.buffers()]) as meter:
        patched_step(vlk.patch(model, ranks, **options), with_pixels_on_cpu(group))
    vlk.unpatch(model).zero_grad()
    return meter


def stock_sample(model: Any, group: GrpoGroup) -> None:
    """One sample with logits for its completion only. The stock model needs all the pixels on the device."""
    (completion, *_), inputs = group.completions, sample_inputs(group.prompt, group.completions[0])
    with StockOnMeta():
        logits = model(**inputs, logits_to_keep=len(completion), use_cache=False).logits
        logits.float().log_softmax(-1).gather(2, completion[None, :, None]).sum().backward()


def trace_stock_sample(model: Any, frames: int) -> Meter:
    with Meter([*model.parameters(), *model.buffers()]) as meter:
        stock_sample(model, reference_group(frames, "meta"))
    model.zero_grad()
    return meter


def trace_tower(frames: int, trained: bool, patched: bool) -> float:
    """Peak GiB beyond the tower's outputs and their gradients. A trained tower's own gradients are counted."""
    model = random_model(config_8b(layers=1), "meta").requires_grad_(trained)
    prompt = reference_group(frames, "meta").prompt
    pixels = prompt["pixel_values_videos"].bfloat16()
    visual = (vlk.patch(model) if patched else model).model.visual
    with Meter([*model.parameters(), pixels]) as meter:
        with nullcontext() if patched else StockOnMeta():
            output = visual(pixels, prompt["video_grid_thw"])
        features = [output.pooler_output, *output.deepstack_features]
        excluded = output.last_hidden_state.nbytes + sum(level.nbytes for level in features) * (1 + trained)
        if trained:
            torch.autograd.backward(features, [torch.empty_like(level) for level in features])
    return (meter.peak - excluded) / GIB
