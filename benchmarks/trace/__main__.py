"""Memory, FLOPs and traffic at the 8B's sizes. Run: python -m benchmarks.trace update | tower | ranks | targets"""

import argparse
import sys

import torch

from benchmarks.trace.tables import header, row
from instruments.reference_workload import reference_group
from instruments.traces import GIB, lora_model, trace_step, trace_stock_sample, trace_tower, trace_update
from vlkernels.cli.workload import random_group

LONG_BEFORE = 99999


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


def step_table() -> None:
    """A whole step within each budget. It fails if a count is over its bound, or the peak over the budget."""
    model, short = lora_model(torch.float32), reference_group(180, "meta")
    long = random_group(short.prompt, 16, 8000)
    header("Completions", "Ranks", "Budget (GiB)", "Peak (GiB)", "TFLOP", "At most", "TB moved", "At most")
    over = False
    for group, ranks, gibibytes, most_flops, most_bytes in [
        (short, 1, 36, 6300, 6),
        (short, 8, 40, 5900, None),
        (short, 1, 20, 7523, 18.3),
        (long, 1, 52, LONG_BEFORE, None),
    ]:
        meters = [trace_step(model, group, rank, ranks, activation_budget=gibibytes * GIB) for rank in range(ranks)]
        peak = max(meter.peak for meter in meters) / GIB
        flops, moved = sum(meter.flops for meter in meters) / 1e12, sum(meter.moved for meter in meters) / 1e12
        tokens = f"16 x {len(group.completions[0]):,}"
        row(tokens, ranks, gibibytes, peak, f"{flops:,.0f}", f"{most_flops:,}", f"{moved:.2f}", most_bytes or "")
        over |= peak > gibibytes or flops > most_flops or moved > (most_bytes or moved)
    if over:
        sys.exit("a traced figure is over its bound")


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
    tables |= {"step": step_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    tables[parser.parse_args().table]()
