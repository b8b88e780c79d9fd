"""`vlkernels demo`: one GRPO update on a video, patched and stock, side by side."""

import json
import os
import tempfile
from argparse import Namespace
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import vlkernels as vlk
from vlkernels.backends.transformers.demo_models import (
    load_model,
    load_processor,
    stock_prompt,
    with_checkpointing,
    with_lora,
)
from vlkernels.cli.workload import QUESTION, GrpoGroup, patched_update, random_group, stock_update, write_sample_video
from vlkernels.doctor.measure import peak_bytes, timed
from vlkernels.models import family_of
from vlkernels.models.processors import keeps_frames
from vlkernels.models.small import small_model, small_processor
from vlkernels.ops.choice import served

# Frame size, completion length and LoRA rank. The small model keeps the real workload's ratio of prompt to completion.
_SMALL = (46_080, 14, 8)
_PRETRAINED = (501_760, 124, 32)


def run_demo(options: Namespace, device: torch.device) -> None:
    ranks, is_first = (dist.get_world_size(), dist.get_rank() == 0) if dist.is_initialized() else (1, True)
    progress = Console(stderr=True, quiet=not is_first, markup=False, highlight=False, soft_wrap=True).print
    torch.backends.cudnn.allow_tf32 = False  # or stock's patch embedding would be the less exact of the two
    model, group, report = _prepare(options, device, progress)
    completion_tokens = sum(map(len, group.completions))

    progress(f"Patched: all {options.group} completions at once" + (f", on {ranks} ranks" if ranks > 1 else ""))
    vlk.patch(model, dist.group.WORLD if ranks > 1 else None, backend=options.backend)
    memory = peak_bytes(lambda: patched_update(model, group), device)  # also the warm-up
    served.clear()
    logprobs, seconds = timed(lambda: patched_update(model, group), device)
    report["kernels"] = {op: "+".join(sorted(kernels)) for op, kernels in sorted(served.items())}
    gradient = _gradient(model)
    if ranks > 1:
        dist.all_reduce(gradient)
        gradient /= ranks
    report |= {"cp": ranks, "stock": None, "speedup": None, "max_logprob_error": None, "max_gradient_error": None}
    report["patched"] = {"tokens": group.prompt_tokens + completion_tokens, "seconds": seconds, "peak_bytes": memory}
    if not is_first:
        return

    if not options.no_compare:
        progress("Stock: one completion at a time")
        vlk.unpatch(model)
        if ranks > 1:  # the other ranks are idle now, so stock gets their cores
            torch.set_num_threads(min(ranks * torch.get_num_threads(), os.cpu_count() or 1))
        memory, done = peak_bytes(lambda: stock_update(model, group.first(1)), device), count(1)
        expected, stock_seconds = timed(
            lambda: stock_update(model, group, lambda: progress(f"  {next(done)} of {options.group}")), device
        )
        stock_gradient, tokens = _gradient(model), options.group * group.prompt_tokens + completion_tokens
        report["stock"] = {"tokens": tokens, "seconds": stock_seconds, "peak_bytes": memory}
        report["speedup"] = stock_seconds / seconds
        report["max_logprob_error"] = (logprobs - expected).abs().max().item()
        report["max_gradient_error"] = ((gradient - stock_gradient).abs().max() / stock_gradient.abs().max()).item()
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)


def _prepare(
    options: Namespace, device: torch.device, progress: Callable[[str], None]
) -> tuple[nn.Module, GrpoGroup, dict[str, Any]]:
    max_pixels, completion_tokens, lora_rank = _PRETRAINED if options.model else _SMALL
    if options.backend == "triton" and device.type == "cpu":  # the interpreter takes seconds for each token
        completion_tokens = _SMALL[1]
    processor = load_processor(options.model) if options.model else small_processor()
    is_tuned = keeps_frames(processor)  # any other processor sizes the frames itself
    with tempfile.TemporaryDirectory() as folder:
        progress(f"Reading {options.video}" if options.video else f"Writing an MP4 of {options.frames} frames")
        path = options.video or write_sample_video(Path(folder) / "sample.mp4", options.frames)
        video = vlk.load_video(path, options.frames, options.max_pixels or (max_pixels if is_tuned else None))

    progress(f"Loading {options.model}" if options.model else "Building a small model with random weights")
    if options.model:
        model = with_checkpointing(load_model(options.model, device))
    else:
        model = small_model(processor).to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    prompt = stock_prompt(processor, video, QUESTION) if is_tuned else vlk.video_prompt(processor, QUESTION, video)
    group = random_group(prompt, options.group, completion_tokens)
    context = model.config.get_text_config().max_position_embeddings
    if group.prompt_tokens + completion_tokens > context:
        raise ValueError(
            f"the prompt has {group.prompt_tokens:,} tokens, more than the model's context of {context:,}; "
            "lower --frames or --max-pixels"
        )
    report = {
        "model": options.model or f"small {family_of(model.config).name}",
        "random_weights": not options.model,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "dtype": str(model.dtype).removeprefix("torch."),
        "frames": len(video.frames),
        "height": video.frames.shape[2],
        "width": video.frames.shape[3],
        "prompt_tokens": group.prompt_tokens,
        "group": options.group,
        "completion_tokens": completion_tokens,
    }
    return with_lora(model, lora_rank).train(), group, report


def _gradient(model: Any) -> Tensor:
    """Take the whole gradient off the model, as one vector."""
    gradient = torch.cat([p.grad.float().flatten() for p in model.parameters() if p.requires_grad])
    model.zero_grad()
    return gradient


def _show(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    console.print(
        "\nOne GRPO update with LoRA: {model}, {dtype}, {device}\n{frames} frames of {width}x{height}, "
        "{prompt_tokens:,} prompt tokens, {group} completions of {completion_tokens}".format(**report)
    )
    runs = {name: report[name] for name in ("stock", "patched") if report[name]}
    table = Table("")
    for name in runs:
        ranks = f", {report['cp']} ranks" if name == "patched" and report["cp"] > 1 else ""
        table.add_column(name + ranks, justify="right")
    table.add_row("Tokens through the decoder", *(f"{run['tokens']:,}" for run in runs.values()))
    table.add_row("Time", *(f"{run['seconds']:.2f} s" for run in runs.values()))
    table.add_row("Peak memory beyond the weights", *(f"{run['peak_bytes'] / 2**20:,.0f} MiB" for run in runs.values()))
    if report["stock"]:
        table.add_row("Speed-up", "", f"{report['speedup']:.1f}x")
        table.add_row("Largest log-prob error", "", f"{report['max_logprob_error']:.1e}")
        table.add_row("Largest gradient error, relative", "", f"{report['max_gradient_error']:.1e}")
    table.add_row("Attention", *("SDPA" if name == "stock" else report["kernels"]["attention"] for name in runs))
    console.print(table)
    others = (f"{op} on {kernel}" for op, kernel in report["kernels"].items() if op != "attention")
    console.print(f"Other kernels: {', '.join(others)}.")
    if report["stock"]:
        console.print("Stock runs one sample at a time, so its memory is that of one sample.")
    if report["cp"] > 1:
        console.print("The patched memory is that of rank 0.")
    console.print(f"The {'weights, ' * report['random_weights']}completions and rewards are random.")
