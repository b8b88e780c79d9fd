"""A whole GRPO update with LoRA, against stock at its best: one sample at a time, completion logits only.

A GPU runs the 8B's sizes on the reference workload. A CPU runs the demo's small model.
"""

from dataclasses import replace
from functools import partial

import pytest

import vlkernels as vlk
from benchmarks.reference_workload import LORA_RANK, config_8b, random_model, reference_group
from benchmarks.results import DEVICE
from vlkernels.cli.workload import patched_update, random_group, stock_update
from vlkernels.integrations.hf.loading import with_checkpointing, with_lora
from vlkernels.integrations.hf.small_models import small_model, small_processor


@pytest.fixture(scope="module")
def workload(sized):
    if sized(smoke=False, cpu=False, gpu=True):
        model, group = random_model(config_8b(), "cuda"), reference_group(180, "cpu")
        return with_lora(with_checkpointing(model), LORA_RANK).train(), group
    model = small_model(small_processor()).to(DEVICE)
    prompt = reference_group(sized(smoke=4, cpu=180, gpu=0), "cpu", grid=(10, 18), config=model.config).prompt
    return with_lora(model, 8).train(), random_group(prompt, 16, 14)


def first(group, size):
    return replace(group, completions=group.completions[:size], advantages=group.advantages[:size])


@pytest.mark.parametrize("name", ["vlkernels", "stock"])
@pytest.mark.parametrize("size", [16, 1])
def test_update(size, name, workload, measure, sized):
    model, group = workload
    if size == 1 and sized(smoke=False, cpu=False, gpu=True):
        pytest.skip("no time for it at the 8B's sizes")
    case = f"update, {group.prompt_tokens:,} prompt tokens, G = {size}"
    rounds = sized(smoke=1, cpu=3 if (size, name) == (16, "stock") else 9, gpu=2)
    if name == "vlkernels":
        measure(case, name, lambda: partial(patched_update, vlk.patch(model), first(group, size)), rounds)
        return
    timed = sized(smoke=1, cpu=size, gpu=1)  # a whole stock group takes minutes on a GPU
    notes = {"note": f"scaled from {rounds} single samples"} if timed < size else {}
    work = partial(stock_update, vlk.unpatch(model), first(group, timed))
    measure(case, name, lambda: work, rounds, size / timed, **notes)
