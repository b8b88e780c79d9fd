"""`sample_group` against the stock model's `generate` and log-probs."""

from functools import cache, partial

import pytest
import torch

import vlkernels as vlk
from tests.generation.comparing import SOME_STOPS, as_lists
from tests.support.attention import DEVICE
from tests.support.models import image, new_model, new_recurrent_model, processor, prompt, record_rows, video, with_lora
from tests.support.rollouts import generated_video
from vlkernels.backends.transformers.demo_models import with_checkpointing
from vlkernels.backends.transformers.reference import stock_logprobs
from vlkernels.generation.kv_cache import KVCache


@cache
def clip_prompt():
    return prompt(video(10))


@cache
def patched():
    return vlk.patch(new_model().eval())


@torch.no_grad()
def assert_stock_logprobs(group, stock, asked, temperature=1.0, tolerance=1e-4):
    """The stock model raises on a sampled placeholder, so such samples are left out."""
    placeholders = {processor().image_token_id, processor().video_token_id}
    scored = [
        pair for pair in zip(group.tokens, group.logprobs, strict=True) if placeholders.isdisjoint(pair[0].tolist())
    ]
    assert 2 * len(scored) >= len(group.tokens)
    for tokens, logprobs in scored:
        torch.testing.assert_close(logprobs, stock_logprobs(stock, asked, tokens, temperature), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("build", "moe", "asked"),
    [
        (new_model, False, clip_prompt),
        (new_model, True, lambda: prompt(image(), video())),
        (new_model, False, prompt),
        (partial(new_recurrent_model, head_dim=256), False, clip_prompt),
        (new_recurrent_model, True, clip_prompt),
        (partial(new_recurrent_model, tower=False), False, lambda: {"input_ids": torch.tensor([[7, 9]])}),
    ],
)
def test_greedy_tokens_are_those_of_generate(build, moe, asked):
    model, asked = build(moe).eval(), asked()
    inputs = {name: value.to(DEVICE) for name, value in asked.items()}
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=20)[0, -20:].tolist()
    assert as_lists(vlk.sample_group(vlk.patch(model), asked, 2, 20, temperature=0)) == [expected] * 2


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_samples_stop_one_by_one_and_have_the_stock_logprobs(backend):
    asked = (
        prompt(text="No pixels, since the tower is slow in the interpreter.") if backend == "triton" else clip_prompt()
    )
    model = vlk.patch(new_model(num_hidden_layers=1 if backend == "triton" else 4).eval(), backend=backend)
    group = vlk.sample_group(
        model, asked, 16, 5, temperature=0.7, top_k=200, top_p=0.99, stop_tokens=SOME_STOPS, seed=1
    )
    assert len(set(map(len, group.tokens))) > 1
    assert set(group.stopped) == {True, False}
    for tokens, stopped in zip(as_lists(group), group.stopped, strict=True):
        assert [token in SOME_STOPS for token in tokens] == [False] * (len(tokens) - 1) + [stopped]
        assert stopped or len(tokens) == 5
    assert_stock_logprobs(group, vlk.unpatch(model), asked, temperature=0.7)


def test_each_sample_keeps_its_own_recurrent_state_while_others_stop():
    model = vlk.patch(new_recurrent_model().eval())
    group = vlk.sample_group(model, clip_prompt(), 6, 12, stop_tokens=SOME_STOPS, seed=1)
    assert len(set(map(len, group.tokens))) > 2
    assert_stock_logprobs(group, vlk.unpatch(model), clip_prompt())


@pytest.mark.parametrize("length", [1, 15, 16, 17])
def test_prompts_and_samples_that_end_on_either_side_of_a_page(length):
    asked = {"input_ids": torch.arange(length)[None]}
    group = vlk.sample_group(patched(), asked, 2, 18, seed=0)
    scored = vlk.completion_logprobs(patched(), [asked], [group.tokens])
    torch.testing.assert_close(torch.stack(group.logprobs), scored, atol=1e-4, rtol=0)


def test_the_tower_and_the_prompt_run_once_and_the_cache_holds_the_prompt_once(monkeypatch):
    model, asked = vlk.patch(new_model().eval()), vlk.video_prompt(processor(), "What?", generated_video(40))
    patches, rows = record_rows(model.model.visual.patch_embed), record_rows(model.model.language_model.layers[0].mlp)
    caches, write = set(), KVCache.write
    monkeypatch.setattr(KVCache, "write", lambda cache, *rest: caches.add(cache) or write(cache, *rest))
    vlk.sample_group(model, asked, 16, 3)
    length = asked["input_ids"].numel()
    assert (patches, rows) == ([20 * 24], [length, 16, 16])
    assert [pages[0].shape[:2].numel() <= length + 16 * 32 for pages in caches.pop().layers.values()] == [True] * 4


@pytest.mark.parametrize("build", [new_model, new_recurrent_model])
def test_an_encoded_prompt_gives_the_same_samples_without_the_tower(build):
    model = vlk.patch(build().eval().requires_grad_(False))
    patches = record_rows(model.model.visual.patch_embed)
    expected, encoded = vlk.sample_group(model, clip_prompt(), 3, 4, seed=0), vlk.encode_prompt(model, clip_prompt())
    patches.clear()
    group = vlk.sample_group(model, encoded, 3, 4, seed=0)
    assert (as_lists(group), patches) == (as_lists(expected), [])
    torch.testing.assert_close(group.logprobs, expected.logprobs, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(None, 1.0, None), (3, 1.0, None), (None, 0.3, None), (10, 0.5, None), (None, 1, 0.3)]
)
def test_tokens_follow_the_filtered_distribution(top_k, top_p, min_p):
    asked, draws = prompt(), 8000
    with torch.no_grad():
        logits = new_model()(asked["input_ids"].to(DEVICE)).logits[0, -1]
    sizes, order = (logits / 0.5).softmax(-1).sort(descending=True)
    sizes[top_k or len(sizes) :] = 0
    sizes[(sizes.cumsum(0) - sizes) / sizes.sum() >= top_p] = 0
    sizes[sizes < (min_p or 0) * sizes[0]] = 0
    options = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    group = vlk.sample_group(patched(), asked, draws, 1, temperature=0.5, seed=0, **options)
    counts, expected = torch.cat(group.tokens).bincount(minlength=len(logits))[order], draws * sizes / sizes.sum()
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 2).all()


def test_a_seed_repeats_the_samples_and_leaves_the_global_generator_alone():
    def sample(**options):
        return as_lists(vlk.sample_group(patched(), prompt(), 3, 4, **options))

    patched()
    state = torch.get_rng_state()
    assert sample(seed=5) == sample(seed=5) != sample(seed=6)
    assert torch.equal(state, torch.get_rng_state())
    assert sample() != sample()


def test_the_generation_configs_end_tokens_stop_a_sample_by_default():
    model = vlk.patch(new_model().eval())
    (free,) = as_lists(vlk.sample_group(model, prompt(), 1, 6, seed=0))
    model.generation_config.eos_token_id = [free[2], 262]
    assert as_lists(vlk.sample_group(model, prompt(), 1, 6, seed=0)) == [free[:3]]
    assert as_lists(vlk.sample_group(model, prompt(), 1, 6, seed=0, stop_tokens=[])) == [free]
    assert as_lists(vlk.sample_group(model, prompt(), 1, 6, seed=0, stop_tokens=free[0])) == [free[:1]]


@pytest.mark.parametrize("build", [new_model, new_recurrent_model])
def test_a_checkpointed_lora_model_in_training_mode_under_autocast(build):
    model = vlk.patch(with_lora(with_checkpointing(build())).train())
    with torch.autocast(DEVICE, torch.bfloat16):
        group = vlk.sample_group(model, clip_prompt(), 3, 4, seed=0)
        vlk.completion_logprobs(model, [clip_prompt()], [group.tokens]).sum().backward()
    assert model.training
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)
    assert not any(logprobs.requires_grad for logprobs in group.logprobs)
    assert_stock_logprobs(group, vlk.unpatch(model), clip_prompt(), tolerance=0.1)
    with model.disable_adapter(), pytest.raises(AssertionError, match="not close"):
        assert_stock_logprobs(group, model, clip_prompt(), tolerance=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be at least 1"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must be an integer"),
        ({"n": 2**20, "max_new_tokens": 2**20}, "over the limit"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": 1e-44}, "not finite"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"min_p": 1.5}, "min_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, "repetition_penalty must be a positive"),
        ({"max_sequences": 0}, "max_sequences must be at least 1"),
        ({"memory_budget": "2KiB"}, "memory_budget is 2.0KiB, but one sample needs"),
        ({"n": [2, 2]}, "n has 2 entries for 1 prompts"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"stop_tokens": ["</s>"]}, "stop_tokens must hold integers"),
        ({"stop_tokens": [9999]}, "outside the vocabulary"),
        ({"prompt": [{}]}, "sample_groups takes a list"),
        ({"prompt": {"input_ids": torch.ones(2, 3, dtype=torch.long)}}, "holds 2 sequences"),
    ],
)
def test_bad_input_is_refused_by_name(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        vlk.sample_group(**{"model": patched(), "prompt": prompt(), "n": 2, "max_new_tokens": 2} | options)


def test_an_unpatched_model_is_refused():
    with pytest.raises(ValueError, match="sample_group needs a patched model"):
        vlk.sample_group(new_model(), prompt(), 2, 2)
