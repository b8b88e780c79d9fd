"""The vision tower at the 8B's widths. A CPU runs three of its 27 blocks, on fewer frames."""

import pytest
import torch

import vlkernels as vlk
from benchmarks.reference_workload import GRID, config_8b, random_model, reference_group
from benchmarks.results import DEVICE


@pytest.fixture(scope="module")
def model(sized):
    config = config_8b(layers=0, tower_depth=sized(smoke=1, cpu=3, gpu=27))
    config.text_config.vocab_size = 8  # the decoder is not used
    return random_model(config, DEVICE.type, torch.bfloat16 if DEVICE.type == "cuda" else torch.float32)


@pytest.mark.parametrize("name", ["stock", "vlkernels"])
def test_frozen_tower(name, model, measure, sized):
    frames = sized(smoke=4, cpu=12, gpu=180)
    prompt = reference_group(frames, DEVICE.type, sized(smoke=(4, 4), cpu=GRID, gpu=GRID)).prompt
    visual = (vlk.patch if name == "vlkernels" else vlk.unpatch)(model).model.visual
    inputs = prompt["pixel_values_videos"], prompt["video_grid_thw"].to(DEVICE)
    case = f"tower, {len(visual.blocks)} blocks, {frames} frames, forward"
    measure(case, name, lambda: torch.no_grad()(lambda: visual(*inputs)), rounds=5)
