"""A group's update on the generic path, with SmolVLM2's trained weights and a real clip, against stock at its best.

It downloads the model, so run it with HF_HUB_OFFLINE=0.
"""

import pytest

import vlkernels as vlk
from benchmarks.timing.results import DEVICE
from instruments.steps import flat_gradients
from instruments.trained_models import video_model_and_prompt
from vlkernels.backends.transformers.demo_models import with_lora
from vlkernels.cli.workload import patched_update, random_group, stock_update


@pytest.mark.trained
def test_update(compare, sized):
    """Each side runs the frozen tower inside its update, and stock runs all 16 samples."""
    model, prompt = video_model_and_prompt(frames := sized(smoke=1, cpu=2, gpu=32))
    model, group = with_lora(model.to(DEVICE), 8).train(), random_group(prompt, sized(smoke=2, cpu=16, gpu=16), 14)

    def outcome(logprobs):
        return {"log-probs": logprobs, "gradients": flat_gradients(model)}

    entries = {
        "vlkernels": lambda: lambda: outcome(patched_update(vlk.patch(model), group)),
        "stock": lambda: lambda: outcome(stock_update(model, group)),
    }
    case = f"SmolVLM2 update, {frames} frames, {group.prompt_tokens:,} prompt tokens, G = {len(group.completions)}"
    compare(case, entries, "stock", rounds=3, tolerance=2e-4)
