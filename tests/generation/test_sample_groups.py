"""Many prompts in one batch: the same samples as one at a time, for less work."""

from functools import cache, partial

import pytest
import torch

import vlkernels as vlk
from instruments.generic_models import generic_model, generic_prompt
from instruments.reference_workload import LORA_RANK, config_8b, random_model
from instruments.rollout_traces import trace_rollout
from tests.generation.comparing import SOME_STOPS, as_lists, assert_same_samples, counting_steps, varied_prompts
from tests.support.attention import DEVICE
from tests.support.models import new_model, new_recurrent_model, prompt, record_rows, video, with_lora
from vlkernels.backends.transformers import demo_models
from vlkernels.generation.kv_cache import KVCache

ALL_LINEAR = r".*language_model.*_proj.*"


@cache
def patched():
    return vlk.patch(new_model().eval())


def generic(name):
    return generic_model(name).to(DEVICE).eval(), [generic_prompt(name, words=words) for words in (3, 30, 9)]


@pytest.mark.parametrize("penalty", [1.0, 1.7])
@pytest.mark.parametrize(
    "build",
    [
        lambda: (with_lora(new_model(), ALL_LINEAR, lora_alpha=3).eval(), varied_prompts()),
        lambda: (new_recurrent_model().eval(), varied_prompts()),
        partial(generic, "llama"),
        partial(generic, "smolvlm"),
    ],
)
def test_greedy_tokens_are_those_of_generate(build, penalty):
    model, prompts = build()
    options = {"max_new_tokens": 8, "repetition_penalty": penalty}
    inputs = [{name: value.to(DEVICE) for name, value in one.items()} for one in prompts]
    expected = [model.generate(**one, do_sample=False, eos_token_id=None, **options)[0, -8:].tolist() for one in inputs]
    # Fewer rows than samples, so that later ones take over the rows and the pages of earlier ones.
    groups = vlk.sample_groups(vlk.patch(model), prompts, 2, temperature=0, stop_tokens=[], max_sequences=5, **options)
    assert list(map(as_lists, groups)) == [[tokens] * 2 for tokens in expected]


@pytest.mark.parametrize("build", [new_model, partial(new_model, moe=True), new_recurrent_model])
def test_a_group_depends_on_neither_its_neighbours_nor_the_budget(build):
    model, prompts = vlk.patch(build().eval()), varied_prompts()
    sizes, lengths, seeds = [3, 1, 4, 2, 2, 3], [9, 20, 1, 12, 7, 18], list(range(6))
    options = {"temperature": 0.8, "repetition_penalty": 1.3, "min_p": 0.001, "stop_tokens": SOME_STOPS}
    alone = [
        vlk.sample_group(model, *arguments, seed=seed, **options)
        for seed, *arguments in zip(seeds, prompts, sizes, lengths, strict=True)
    ]
    assert {stopped for group in alone for stopped in group.stopped} == {True, False}
    for limits in ({}, {"max_sequences": 3}):
        assert_same_samples(vlk.sample_groups(model, prompts, sizes, lengths, seed=seeds, **options, **limits), alone)

    with torch.no_grad():
        scored = vlk.completion_logprobs(model, prompts, [group.tokens for group in alone], temperature=0.8)
    for row, logprobs in zip(scored, (one for group in alone for one in group.logprobs), strict=True):
        torch.testing.assert_close(row[: len(logprobs)], logprobs, atol=1e-4, rtol=0)


def test_one_seed_gives_equal_prompts_different_samples():
    first, second = vlk.sample_groups(patched(), [prompt()] * 2, 2, 6, seed=4)
    assert as_lists(first) == as_lists(vlk.sample_group(patched(), prompt(), 2, 6, seed=4)) != as_lists(second)


def test_four_groups_take_the_steps_of_their_longest_completion():
    with counting_steps() as steps:
        groups = vlk.sample_groups(patched(), varied_prompts()[:4], 4, 30, stop_tokens=SOME_STOPS, seed=0)
    lengths = [len(tokens) for group in groups for tokens in group.tokens]
    assert steps == [sum(length > step for length in lengths) for step in range(1, max(lengths))]


def test_waiting_samples_take_the_rows_of_those_that_end():
    with counting_steps() as steps:
        vlk.sample_groups(patched(), varied_prompts()[:3], 2, [12, 4, 4], stop_tokens=[], max_sequences=4)
    assert steps == [4] * 6 + [2] * 5


def test_a_small_budget_bounds_the_cache_and_gives_the_same_samples(monkeypatch):
    monkeypatch.setattr("vlkernels.generation.schedule._SHORT_PACK", 0)
    caches, write = [], KVCache.write
    monkeypatch.setattr(KVCache, "write", lambda cache, *rest: caches.append(cache) or write(cache, *rest))
    found, sizes = [], []
    for budget in ("auto", "400KiB"):
        found.append(vlk.sample_groups(patched(), varied_prompts(), 4, 20, seed=0, memory_budget=budget))
        sizes.append(sum(pages.nbytes for pages in caches[-1].layers.values()))
        assert caches[-1].free_count == caches[-1].layers[0].shape[1] - 1
    assert sizes[1] <= 400 * 1024 < sizes[0]
    assert_same_samples(*found)


def test_four_questions_prefill_and_store_their_video_once(monkeypatch):
    model, clip = vlk.patch(new_model().eval()), video(80)
    questions = [prompt(clip, text=text) for text in ("Who?", "When?", "Where?", "How?")]
    patches, rows = record_rows(model.model.visual.patch_embed), record_rows(model.model.language_model.layers[0].mlp)
    written, write = [], KVCache.write
    monkeypatch.setattr(KVCache, "write", lambda *args: written.append(len(args[2])) or write(*args))
    vlk.sample_groups(model, [questions[0], prompt(), *questions[1:]], 2, 1)
    one = questions[0]["input_ids"].numel() + prompt()["input_ids"].numel()
    assert (patches, len(rows)) == ([40 * 24], 1)
    assert rows[0] <= 1.1 * one
    assert written[0] <= 1.1 * one + 5 * 16


def test_no_prompts_give_no_groups():
    assert vlk.sample_groups(patched(), []) == []
    with pytest.raises(TypeError, match="put a single prompt in brackets"):
        vlk.sample_groups(patched(), prompt())


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_adapters_are_not_changed_and_the_next_call_sees_new_ones(backend):
    model = vlk.patch(with_lora(new_model(num_hidden_layers=1), ALL_LINEAR).eval(), backend=backend)
    asked = {"input_ids": torch.arange(5)[None]}
    for _ in range(2):
        before = {name: weight.clone() for name, weight in model.state_dict().items()}
        group = vlk.sample_group(model, asked, 2, 3, stop_tokens=[], seed=0)
        assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
        with torch.no_grad():
            scored = vlk.completion_logprobs(model, [asked], [group.tokens])
            torch.testing.assert_close(torch.stack(group.logprobs), scored, atol=1e-4, rtol=0)
            for weight in (weight for weight in model.parameters() if weight.requires_grad):
                weight.mul_(1.5)


def test_lora_adds_at_most_half_to_the_ops_of_a_step():
    """Of the layers alone: the difference of two depths."""

    def ops(layers, adapted):
        model = random_model(config_8b(layers, tower_depth=1), "meta")
        model = demo_models.with_lora(model, LORA_RANK) if adapted else model
        return trace_rollout(model.eval(), [{"input_ids": torch.arange(40)[None]}], 16, 3).step_ops

    plain, adapted = (ops(2, adapted) - ops(1, adapted) for adapted in (False, True))
    assert plain < adapted <= 1.5 * plain
