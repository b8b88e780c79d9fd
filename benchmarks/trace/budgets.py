"""Traced peaks against the bounds that the activation budget goes by. Run: python -m benchmarks.trace.budgets

Each model has a published one's widths and five layers. It fails if a peak is over its bound.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from benchmarks.trace.tables import header, row
from instruments.autocast_traces import autocast_peak
from instruments.budgets import budget_for_step
from instruments.reference_workload import LORA_RANK, config_8b, config_of, random_model
from instruments.traces import GIB, trace_update
from vlkernels.planner.model_lookup import BUILT_IN

LAYERS, FRAMES = 5, 96
STEPS = {"Whole": 0, "Attention kept": LAYERS, "Offloaded": 3 * LAYERS}


def adapted(config: Any, dtype: torch.dtype = torch.bfloat16, **options: Any) -> Any:
    model = random_model(config, "meta", dtype)
    targets = r".*language_model.*\.(self_attn|linear_attn|mlp)\.(\w+_proj|in_proj_\w+)"
    return get_peft_model(model, LoraConfig(r=LORA_RANK, target_modules=targets, **options))


def cases() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    dense, sparse = config_8b(LAYERS, tower_depth=1), BUILT_IN["Qwen3-VL-30B-A3B"]
    sparse = config_of(replace(sparse, layers=LAYERS, tower=replace(sparse.tower, depth=1)))
    marks = {name: getattr(dense, name) for name in vars(dense) if name.endswith("_token_id")}
    kinds = ["linear_attention"] * (LAYERS - 2) + ["full_attention"] * 2
    text, vision = {"num_hidden_layers": LAYERS, "layer_types": kinds}, {"depth": 1, "out_hidden_size": 4096}
    recurrent = transformers.Qwen3_5Config(text_config=text, vision_config=vision, **marks)
    yield "8B, LoRA", adapted(dense), {}
    yield "8B, LoRA, ring of 2", adapted(dense), {"world_size": 2, "all_to_all": 1}
    yield "8B, LoRA, all-to-all of 2", adapted(dense), {"world_size": 2, "all_to_all": 2}
    yield "8B, LoRA with dropout", adapted(dense, lora_dropout=0.1), {}
    yield "8B, DoRA", adapted(dense, use_dora=True), {}
    yield '8B, LoRA, `backend="torch"`', adapted(dense), {"backend": "torch"}
    yield "8B, all trained", random_model(dense, "meta"), {}
    yield "30B-A3B, all trained", random_model(sparse, "meta"), {}
    yield "Qwen3.5-9B, LoRA", adapted(recurrent), {}
    yield "Qwen3.5-9B, LoRA, 2 ranks", adapted(recurrent), {"world_size": 2}
    yield "8B in fp32 under autocast, LoRA", adapted(dense, torch.float32), {}
    yield "The same, all trained, second micro-batch", random_model(dense, "meta", torch.float32), {"updates": 2}


def peak_of(model: Any, **options: Any) -> int:
    if model.dtype == torch.float32:
        return autocast_peak(model, FRAMES, activation_budget=GIB, **options)
    return trace_update(model.train(), FRAMES, activation_budget=GIB, **options).peak


if __name__ == "__main__":
    header("Model", *(f"{name}: peak of bound (GiB)" for name in STEPS))
    over = False
    for name, model, options in cases():
        cells = []
        for step in STEPS.values():
            with budget_for_step(step) as bounds:
                peak = peak_of(model, **options)
            cells.append(f"{peak / GIB:.1f} of {bounds[-1] / GIB:.1f}")
            over |= peak > bounds[-1]
        row(name, *cells)
    if over:
        sys.exit("a traced peak is over its bound")
