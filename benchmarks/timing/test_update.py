"""A GRPO update with LoRA, and a whole step, against stock at its best: one sample at a time, completion logits only.

A GPU runs the 8B's sizes on the reference workload. A CPU runs the demo's small model.
"""

from copy import deepcopy

import pytest

import vlkernels as vlk
from benchmarks.timing.results import DEVICE, TOLERANCES
from instruments.reference_workload import LORA_RANK, config_8b, random_model, reference_group
from instruments.steps import flat_gradients, patched_step, stock_step
from vlkernels.backends.transformers.demo_models import with_checkpointing, with_lora
from vlkernels.cli.workload import patched_update, random_group, stock_update
from vlkernels.doctor.measure import peak_bytes
from vlkernels.models.small import small_model, small_processor


@pytest.fixture(scope="module")
def workload(sized):
    if sized(smoke=False, cpu=False, gpu=True):
        model, group = random_model(config_8b(), "cuda"), reference_group(180, "cpu")
        return with_lora(with_checkpointing(model), LORA_RANK).train(), group
    model = small_model(small_processor()).to(DEVICE)
    prompt = reference_group(sized(smoke=4, cpu=180, gpu=0), "cpu", grid=(10, 18), config=model.config).prompt
    return with_lora(model, 8).train(), random_group(prompt, 16, 14)


@pytest.mark.parametrize("size", [16, 1])
@pytest.mark.parametrize("work", ["update", "step"])
def test_update(work, size, workload, compare, sized):
    """A step is the old policy's pass, the reference's and the update, always with checkpointing."""
    model, group = workload
    if size == 1 and sized(smoke=False, cpu=False, gpu=True):
        pytest.skip("no time for it at the 8B's sizes")
    patched, stock = (patched_step, stock_step) if work == "step" else (patched_update, stock_update)
    if work == "step" and not model.is_gradient_checkpointing:
        model = with_checkpointing(deepcopy(model))
    samples = sized(smoke=size, cpu=size if work == "update" else min(size, 4), gpu=1)  # stock's cost is for each one

    def outcome(logprobs):
        return {"log-probs": logprobs[:samples]} | ({"gradients": flat_gradients(model)} if samples == size else {})

    entries = {
        "vlkernels": lambda: lambda: outcome(patched(vlk.patch(model), group.first(size))),
        "stock": lambda: lambda: outcome(stock(vlk.unpatch(model), group.first(samples))),
    }
    rounds = sized(smoke=1, cpu=3 if size > 1 else 7, gpu=2 if work == "update" else 1)
    scales = {"stock": size // samples} if samples < size else {}
    case = f"{work}, {group.prompt_tokens:,} prompt tokens, G = {size}"
    compare(case, entries, "stock", rounds, scales, sized(**TOLERANCES))


def test_peak_memory(workload, results):
    """The default budget keeps what fits. With it off every layer is checkpointed, as in the stock model."""
    model, group = workload
    if not model.is_gradient_checkpointing:
        model = with_checkpointing(deepcopy(model))
    updates = {
        "vlkernels, every layer checkpointed": lambda: patched_update(vlk.patch(model, activation_budget="off"), group),
        "vlkernels, default budget": lambda: patched_update(vlk.patch(model, activation_budget="auto"), group),
        "stock, one sample": lambda: stock_update(vlk.unpatch(model), group.first(1)),
    }
    case = f"update beyond the weights, {group.prompt_tokens:,} prompt tokens, G = {len(group.completions)}"
    for name, update in updates.items():
        model.zero_grad()
        peak = peak_bytes(update, DEVICE)
        results.add(case=case, name=name, peak_bytes=peak)
        assert peak >= flat_gradients(model).nbytes
