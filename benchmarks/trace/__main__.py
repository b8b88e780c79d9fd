"""Memory, FLOPs and traffic at the 8B's sizes. Run: python -m benchmarks.trace update | tower | ranks | targets"""

import argparse
import sys

import torch

from benchmarks.trace.tables import header, row
from instruments.reference_workload import reference_group
from instruments.traces import GIB, lora_model, trace_stock_sample, trace_tower, trace_update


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
