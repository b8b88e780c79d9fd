"""Memory, FLOPs and traffic at the 8B's sizes. Run: python -m benchmarks.trace TABLE"""

import argparse
import sys
from collections.abc import Mapping

import torch

from benchmarks.trace.tables import header, row
from instruments.reference_workload import reference_group
from instruments.traces import GIB, lora_model, trace_step, trace_stock_sample, trace_tower, trace_update
from vlkernels.cli.workload import random_group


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
    for frames in (180, 768):
        group = reference_group(frames, "meta")
        for world_size, ulysses_sizes in ((2, (1, 2)), (8, (1, 4, 8)), (16, (8,))):
            for size in ulysses_sizes:
                meter = trace_update(model, frames, 0, world_size, all_to_all=size)
                tokens = f"{group.prompt_tokens + len(group.completions[0]):,}"
                row(frames, tokens, world_size, size, meter.peak / GIB, f"{meter.sent / 36 / 2**20:,.0f}")


def step_table() -> None:
    """The tower, the old policy's pass, the reference's and the update, within each budget."""
    model, short = lora_model(torch.float32), reference_group(180, "meta")
    figures = {}
    for group, ranks, gibibytes, most_flops, most_bytes in [
        (short, 1, 36, 6_300, 6),
        (short, 8, 40, 5_900, 6),
        (short, 1, 20, 7_523, 6),
        (random_group(short.prompt, 16, 8000), 1, 52, 39_719, 25),
    ]:
        meters = [trace_step(model, group, rank, ranks, activation_budget=gibibytes * GIB) for rank in range(ranks)]
        name, flops = f"16 x {len(group.completions[0]):,}, {ranks} x {gibibytes} GiB", [m.flops for m in meters]
        figures[f"{name}: peak GiB"] = max(meter.peak for meter in meters) / GIB, gibibytes
        figures[f"{name}: TFLOP"] = sum(flops) / 1e12, most_flops
        figures[f"{name}: TB moved"] = sum(meter.moved for meter in meters) / 1e12, most_bytes
        if ranks > 1:
            figures[f"{name}: the busiest rank's FLOPs over the mean"] = ranks * max(flops) / sum(flops), 1.05
    hold(figures)


def targets_table() -> None:
    model = lora_model(torch.float32)
    hold(
        {
            "180 frames on one device, GiB": (trace_update(model, 180).peak / GIB, 20),
            "Frozen tower, 180 frames, GiB": (trace_tower(180, trained=False, patched=True), 3),
            "Trained tower, 180 frames, GiB": (trace_tower(180, trained=True, patched=True), 3),
            "768 frames on 8 ranks, GiB a rank": (trace_update(model, 768, 0, 8).peak / GIB, 14),
        }
    )


def hold(figures: Mapping[str, tuple[float, float]]) -> None:
    """Counts, not times, so CI can hold the code to them."""
    header("What", "Traced", "At most")
    for name, (figure, bound) in figures.items():
        row(name, f"{figure:,.3f}", f"{bound:,}")
    if any(figure > bound for figure, bound in figures.values()):
        sys.exit("a traced figure is over its bound")


if __name__ == "__main__":
    tables = {"update": update_table, "tower": tower_table, "ranks": ranks_table, "step": step_table}
    tables["targets"] = targets_table
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    tables[parser.parse_args().table]()
