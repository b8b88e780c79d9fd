"""The vision tower at the 8B's widths. A CPU runs two of its 27 blocks, on fewer frames."""

from copy import deepcopy

import torch

import vlkernels as vlk
from benchmarks.timing.results import DEVICE, TOLERANCES
from instruments.reference_workload import GRID, config_8b, random_model, reference_group


def test_frozen_tower(compare, sized):
    blocks, frames = sized(smoke=(1, 4), cpu=(2, 10), gpu=(27, 180))
    config = config_8b(layers=0, tower_depth=blocks)
    config.text_config.vocab_size = 8  # the decoder is not used
    stock = random_model(config, DEVICE.type, torch.bfloat16 if DEVICE.type == "cuda" else torch.float32)
    prompt = reference_group(frames, DEVICE.type, sized(smoke=(4, 4), cpu=GRID, gpu=GRID)).prompt
    inputs = prompt["pixel_values_videos"], prompt["video_grid_thw"].to(DEVICE)

    def encoding(model):
        return torch.no_grad()(lambda: {"features": model.model.visual(*inputs).pooler_output})

    entries = {"vlkernels": lambda: encoding(vlk.patch(deepcopy(stock))), "stock": lambda: encoding(stock)}
    compare(
        f"tower, {blocks} blocks, {frames} frames, forward", entries, "stock", rounds=5, tolerance=sized(**TOLERANCES)
    )
