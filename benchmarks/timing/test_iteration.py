"""A whole iteration: video, sampling and update. A GPU runs the 8B's sizes, and a CPU the demo's small model.

A GPU's videos are frames in memory, so that it needs no PyAV. A CPU decodes files.
"""

import pytest
import torch

from benchmarks.timing import iterations
from benchmarks.timing.iterations import Clock, Workload
from benchmarks.timing.results import DEVICE, TOLERANCES, quantiles, relative_errors
from instruments.reference_workload import COMPLETION_TOKENS, GROUP, LORA_RANK, config_8b, random_model
from instruments.steps import flat_gradients
from vlkernels.backends.transformers.demo_models import with_checkpointing, with_lora
from vlkernels.cli.workload import write_sample_video
from vlkernels.models.small import small_model, small_processor

QUESTIONS = ["Which way does it move?", "What colour has it got?", "When does it reach mid?", "How many shapes appear?"]
WAYS = {"vlkernels": iterations.ours, "peer": iterations.peer, "stock": iterations.stock}


@pytest.fixture(scope="module")
def model(sized):
    small = small_model(small_processor())
    if not sized(smoke=False, cpu=False, gpu=True):
        return with_lora(with_checkpointing(small.to(DEVICE)), 8)
    config = config_8b()
    config.update({name: value for name, value in vars(small.config).items() if name.endswith("_token_id")})
    return with_lora(with_checkpointing(random_model(config, "cuda")), LORA_RANK)


def workload(videos, questions, new_tokens, sized, folder):
    frames = sized(smoke=4, cpu=180, gpu=180)
    if sized(smoke=True, cpu=False, gpu=True):
        size = sized(smoke=(64, 64), gpu=(512, 928))
        sources = [torch.randint(256, (frames, 3, *size), dtype=torch.uint8) for _ in range(videos)]
    else:
        sources = [write_sample_video(folder / f"{index}.mp4", frames + index) for index in range(videos)]
    # On the 8B, 16 copies of a prompt's KV would take 94 GiB.
    wave, stock_updates = sized(smoke=(GROUP, GROUP), cpu=(GROUP, 4), gpu=(4, 1))
    options = GROUP, new_tokens, wave, stock_updates
    return Workload(small_processor(), sources, frames, 501_760, QUESTIONS[:questions], *options)


@pytest.mark.parametrize(("videos", "questions"), [(1, 1), (1, 4), (4, 1)], ids=["one", "questions", "videos"])
def test_iteration(videos, questions, model, results, sized, tmp_path):
    new_tokens = sized(smoke=3, cpu=14, gpu=COMPLETION_TOKENS)
    compare_ways(model, workload(videos, questions, new_tokens, sized, tmp_path), results, sized)


@pytest.mark.parametrize("new_tokens", [124, 500])
def test_longer_completions(new_tokens, model, results, sized, tmp_path):
    if not sized(smoke=False, cpu=True, gpu=False):
        pytest.skip("for a CPU alone: a GPU's stage has no time for it")
    compare_ways(model, workload(1, 1, new_tokens, sized, tmp_path), results, sized)


def compare_ways(model, work, results, sized):
    """A GPU times the peer and stock for one group only, as their time is that times the number of groups."""
    videos, questions = len(work.sources), len(work.questions)
    groups = videos * questions
    ways = WAYS if groups == 1 or sized(smoke=True, cpu=True, gpu=False) else {"vlkernels": iterations.ours}
    case = f"iteration, {videos} x {questions} groups of {GROUP} x {work.new_tokens}, {work.frames} frames"
    outputs, clocks, rows = {}, {name: [] for name in ways}, {}
    for is_timed in [False, *[True] * sized(smoke=1, cpu=3, gpu=2)]:
        for name, iterate in ways.items():
            if name == "stock" and len(clocks[name]) == sized(smoke=1, cpu=3, gpu=1):
                continue
            model.zero_grad()
            outputs[name] = {"log-probs": iterate(model, work, clock := Clock()), "gradients": flat_gradients(model)}
            if not is_timed:
                rows[name] = results.started(case=case, name=name, first_call_seconds=sum(clock.seconds.values()))
                continue
            clocks[name].append(clock.seconds)
            parts = {part: quantiles([one[part] for one in clocks[name]])["median"] for part in clock.seconds}
            rows[name](seconds=quantiles(totals(clocks[name])), rounds=len(clocks[name]), parts=parts)

    for name in ways.keys() - {"stock"} if "stock" in ways else ():
        ratios = [theirs / own for theirs, own in zip(totals(clocks["stock"]), totals(clocks[name]), strict=False)]
        ours, wanted = outputs[name]["log-probs"][: work.stock_updates], outputs["stock"]["log-probs"]
        errors = relative_errors({"log-probs": ours}, {"log-probs": wanted})
        if name == "vlkernels" and groups == 1:  # stock's are those of a part of the group
            errors |= relative_errors(outputs[name], {"gradients": outputs["peer"]["gradients"]})
        rows[name](baseline="stock", speedup=quantiles(ratios), errors=errors)
        assert errors["log-probs"] <= sized(**TOLERANCES)
        assert errors.get("gradients", 0) <= sized(**TOLERANCES)


def totals(clocks):
    return [sum(seconds.values()) for seconds in clocks]
