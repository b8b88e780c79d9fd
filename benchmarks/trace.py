"""Memory, FLOPs and traffic of the real code at the 8B's sizes, on meta tensors and a fake process group.

Run: python -m benchmarks.trace update | tower | ranks | targets
"""

import argparse
import sys
from contextlib import nullcontext
from typing import Any

import torch

import vlkernels as vlk
from benchmarks.fake_cluster import fake_ranks
from benchmarks.meter import Meter, StockOnMeta
from benchmarks.reference_workload import LORA_RANK, config_8b, random_model, reference_group, with_pixels_on_host
from vlkernels.cli.workload import Group, patched_update
from vlkernels.integrations.hf.loading import with_checkpointing, with_lora
from vlkernels.integrations.hf.reference import sample_inputs

GIB = 2**30


def lora_model(adapter_dtype: torch.dtype) -> Any:
    model = with_lora(with_checkpointing(random_model(config_8b(), "meta")), LORA_RANK).train()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(adapter_dtype if parameter.requires_grad else parameter.dtype)
    return model


def trace_update(model: Any, frames: int, rank: int = 0, world_size: int = 1, **options: Any) -> Meter:
    """One patched update of the whole group. The pixels are on the CPU, so only chunks of them count."""
    group = with_pixels_on_host(reference_group(frames, "meta"))
    with fake_ranks(rank, world_size) as ranks, Meter([*model.parameters(), *model.buffers()]) as meter:
        patched_update(vlk.patch(model, ranks, **options), group)
    vlk.unpatch(model).zero_grad()
    return meter


def stock_sample(model: Any, group: Group) -> None:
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


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def header(*cells: str) -> None:
    row(*cells)
    print("|---" * len(cells) + "|")


def update_table() -> None:
    header("Frames", "Adapters", "Stock, one sample (GiB)", "Patched, all 16 (GiB)", "With `offload` (GiB)")
    for dtype in (torch.bfloat16, torch.float32):
        model = lora_model(dtype)
        for frames in (32, 180, 768) if dtype == torch.float32 else (180,):
            meters = (
                trace_stock_sample(model, frames),
                trace_update(model, frames),
                trace_update(model, frames, offload=True),
            )
            row(frames, str(dtype).removeprefix("torch."), *(meter.peak / GIB for meter in meters))


def tower_table() -> None:
    header("Frames", "Tower", "Stock (GiB)", "Patched (GiB)")
    for trained in (False, True):
        for frames in (180, 768):
            stock, patched = (trace_tower(frames, trained, patched) for patched in (False, True))
            row(frames, "trained" if trained else "frozen", stock, f"{patched:.2f}")


def ranks_table() -> None:
    model = lora_model(torch.float32)
    header("Frames", "Tokens a sample", "Ranks", "`all_to_all`", "Peak (GiB)", "Sent per layer (MiB)")
    for frames in (180, 768, 1096):
        group = reference_group(frames, "meta")
        for world_size, ulysses_sizes in ((2, (1, 2)), (4, (1, 4)), (8, (1, 4, 8)), (16, (1, 8))):
            for size in ulysses_sizes:
                meter = trace_update(model, frames, 0, world_size, all_to_all=size)
                tokens = f"{group.prompt_tokens + len(group.completions[0]):,}"
                row(frames, tokens, world_size, size, meter.peak / GIB, f"{meter.sent / 36 / 2**20:,.0f}")


def targets_table() -> None:
    """Counts, not times, so CI can hold the code to them."""
    model = lora_model(torch.float32)
    alone = trace_update(model, 180)
    busiest = max(trace_update(model, 180, rank, 8).flops for rank in range(8))
    figures = {
        "180 frames on one device, GiB": (alone.peak / GIB, 20),
        "Frozen tower, 180 frames, GiB": (trace_tower(180, trained=False, patched=True), 3),
        "Trained tower, 180 frames, GiB": (trace_tower(180, trained=True, patched=True), 3),
        "Busiest of 8 ranks over an eighth of the FLOPs": (8 * busiest / alone.flops, 1.05),
        "768 frames on 8 ranks, GiB a rank": (trace_update(model, 768, 0, 8).peak / GIB, 14),
    }
    header("What", "Traced", "At most")
    for name, (figure, bound) in figures.items():
        row(name, f"{figure:.3f}", str(bound))
    if any(figure > bound for figure, bound in figures.values()):
        sys.exit("a traced figure is over its bound")


if __name__ == "__main__":
    tables = {"update": update_table, "tower": tower_table, "ranks": ranks_table, "targets": targets_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    tables[parser.parse_args().table]()
