"""Kept prompts and waves, against the stock model on one sample at a time."""

import gc
import weakref
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch

import vlkernels as vlk
from instruments.generic_models import generic_model
from tests.backends.transformers.generic import comparing as generic
from tests.generation.comparing import SOME_STOPS, assert_same_samples
from tests.generation.kept import (
    a_pass_for_each_video,
    expected_results,
    kept_results,
    mixed_case,
    weights_for,
)
from tests.support.attention import DEVICE
from tests.support.models import (
    assert_same,
    completions,
    gradients,
    new_model,
    new_recurrent_model,
    new_text_model,
    prompt,
    stock_group_logprobs,
    video,
    with_lora,
)
from vlkernels.backends.transformers.kept.budget import KeptBudget
from vlkernels.runtime.checkpoint_policy import Budget

QUESTIONS = ["What happens?", "Why?", "What happens next?", "Who is there?"]


def _only(model, part):
    model.requires_grad_(False).get_submodule(part).requires_grad_(True)
    return model


def _reentrant(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model.train()


BUILDS = {
    "all weights": new_model,
    "LoRA": lambda: with_lora(new_model()),
    "LoRA on values": lambda: with_lora(new_model(), ["v_proj"]),
    "the tower alone": lambda: _only(new_model(), "model.visual"),
    "the head alone": lambda: _only(new_model(), "lm_head"),
    "MoE": partial(new_model, moe=True),
    "Qwen3.5": new_recurrent_model,
    "Qwen3.5's tower alone": lambda: _only(new_recurrent_model(), "model.visual"),
}


@pytest.mark.parametrize("name", BUILDS)
def test_waves_give_the_stock_gradients(name):
    model, (prompts, groups) = BUILDS[name](), mixed_case()
    expected = expected_results(model, prompts, groups)
    assert_same(kept_results(vlk.patch(model), prompts, groups, max_tokens=None), expected)
    with a_pass_for_each_video():
        assert_same(kept_results(model, prompts, groups), expected)


@pytest.mark.parametrize("build", [new_model, new_recurrent_model])
def test_every_checkpoint_level(build):
    model, (prompts, groups) = build(), mixed_case()
    expected, layers = expected_results(model, prompts, groups), len(model.model.language_model.layers)
    vlk.patch(model, activation_budget="8GiB")
    for level in (1, layers, 2 * layers, 3 * layers):
        with mock.patch.object(Budget, "level_for", return_value=level):
            assert_same(kept_results(model, prompts, groups, max_tokens=20), expected)


@pytest.mark.parametrize("name", ["all weights", "Qwen3.5's tower alone"])
def test_the_models_own_reentrant_checkpoints_with_offload(name):
    model, (prompts, groups) = BUILDS[name](), mixed_case()
    expected = expected_results(model, prompts, groups)
    vlk.patch(_reentrant(model), activation_budget="off", offload=True).disable_input_require_grads()
    assert_same(kept_results(model, prompts, groups, max_tokens=20), expected)


def test_a_prompt_that_another_goes_on_from_and_a_repeated_one():
    model, ids = new_text_model(), torch.arange(40)[None]
    prompts = [{"input_ids": one} for one in (ids, ids[:, :30], ids[:, :1], ids, ids.flip(1))]
    groups = [completions(3, 1, seed=seed) for seed in range(5)]
    expected = expected_results(model, prompts, groups)
    assert_same(kept_results(vlk.patch(model), prompts, groups, max_tokens=None), expected)


def test_temperature_and_entropy():
    model, (prompts, groups) = vlk.patch(new_model()), mixed_case()

    def run(given):
        logprobs, entropy = vlk.completion_logprobs(model, given, groups, 0.7, return_entropy=True)
        ((logprobs + entropy.square()) * weights_for(groups).to(DEVICE)).sum().backward()
        return {"logprobs": logprobs.detach(), "entropy": entropy.detach()}

    found = run(prompts) | gradients(model)
    model.zero_grad()
    with vlk.shared_prompts(model, prompts) as kept:
        values = run(kept)
    assert_same(values | gradients(model), found)


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_within_twice_stocks_error(autocast):
    model, (prompts, groups) = new_model(), mixed_case()
    exact = expected_results(model.bfloat16().double(), prompts, groups)
    model.to(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        stock = expected_results(model, prompts, groups)
        ours = kept_results(vlk.patch(model), prompts, groups)
    errors = {name: [(one[name].to(want) - want).norm() for one in (ours, stock)] for name, want in exact.items()}
    assert [name for name, (error, theirs) in errors.items() if not error <= 2 * theirs] == []


@pytest.mark.parametrize("build", [new_model, new_recurrent_model])
def test_sampling_reads_the_kept_prompts_and_leaves_the_gradients_right(build):
    model, (prompts, _) = build(), mixed_case()
    options = {"n": 2, "max_new_tokens": 5, "stop_tokens": SOME_STOPS, "seed": 0}
    fresh = vlk.sample_groups(vlk.patch(model), prompts, **options)
    groups = [[tokens.cpu() % 256 for tokens in group.tokens] for group in fresh]
    expected = expected_results(vlk.unpatch(model), prompts, groups)

    def sample(kept):
        assert_same_samples(vlk.sample_groups(model, kept, **options), fresh)

    with a_pass_for_each_video():
        assert_same(kept_results(vlk.patch(model), prompts, groups, before=sample), expected)


def _count_tokens(model):
    """Count the tokens that pass the first layer's values in each direction, and the tower's patches."""
    counts = Counter()

    def forward(name, _, inputs, output):
        counts[name] += (tokens := inputs[0].shape[:-1].numel())
        if output.requires_grad:
            output.register_hook(lambda _: counts.update({f"{name} backward": tokens}))

    model.model.language_model.layers[0].self_attn.v_proj.register_forward_hook(partial(forward, "decoder"))
    model.model.visual.blocks[0].mlp.register_forward_hook(partial(forward, "tower"))
    return counts


def test_a_video_with_four_questions_runs_once_in_each_direction_and_one_without_advantage_only_forward():
    model, clips = vlk.patch(new_model()), [video(16), video(16, seed=1)]
    prompts = [prompt(clip, text=text) for text in QUESTIONS for clip in clips]
    counts, patches, length = _count_tokens(model), 8 * 4 * 6, prompts[0]["input_ids"].shape[1]
    with a_pass_for_each_video(), vlk.shared_prompts(model, prompts) as kept:
        one_video = counts["decoder"] // 2
        groups = [group.tokens for group in vlk.sample_groups(model, kept, 2, 3, stop_tokens=[])]
        for wave in kept.waves(groups, skip=[False, False, True, True] * 4, max_tokens=6):
            vlk.completion_logprobs(model, kept, wave.completions).sum().backward()
    assert length < one_video < 1.6 * length
    assert counts["decoder"] == 2 * one_video + 16 * 2 + 8 * 3
    assert counts["decoder backward"] == one_video + 8 * 3
    assert (counts["tower"], counts["tower backward"]) == (2 * patches, patches)


def test_no_advantage_at_all_gives_zeros_without_a_backward_pass():
    counts = _count_tokens(model := vlk.patch(new_model()))
    with vlk.shared_prompts(model, [prompt(video())]) as kept:
        assert kept.waves([completions(3, 4)], skip=torch.zeros(2) == 0) == []
    assert not counts["decoder backward"]
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


def test_waves_follow_the_budget():
    model, groups = vlk.patch(new_model()), [completions(5, 5, 20, 5)]
    with (
        mock.patch.object(KeptBudget, "max_wave_tokens", return_value=12),
        vlk.shared_prompts(model, [prompt()]) as kept,
    ):
        assert [wave.indexes for wave in kept.waves(groups)] == [[0, 1], [2], [3]]
        with pytest.raises(ValueError, match="one bool for each of the 4"):
            kept.waves(groups, skip=torch.zeros(4))


def test_a_real_budget_decides_on_keeping_and_on_the_checkpoints():
    model, prompts, found = new_model(), [prompt(video(40))], []
    for megabytes in (1, 32, 4096):
        kept = vlk.shared_prompts(vlk.patch(model, vision_chunk=64, activation_budget=megabytes * 2**20), prompts)
        found.append(kept.open(if_they_fit_on=[]) and (kept.passes[0].checkpoint_policy.level, kept.max_wave_tokens()))
        kept.release()
    refused, (_, few), (level, many) = found
    assert refused is False and level == 0 and 0 < few < many
    with pytest.raises(ValueError, match=r"activation_budget is 1\.0MiB"):
        vlk.shared_prompts(vlk.patch(model, activation_budget=2**20), prompts).open()


def test_what_makes_the_prompts_stale_raises():
    model, groups = vlk.patch(with_lora(new_model())), [completions(3)]
    weight = next(parameter for parameter in model.parameters() if parameter.requires_grad)

    def assert_stale(reason, used=model):
        with pytest.raises(RuntimeError, match=f"stale: .*{reason}"):
            vlk.completion_logprobs(used, kept, groups)
        with pytest.raises(RuntimeError, match=f"stale: .*{reason}"):
            vlk.sample_group(used, kept, 1, 1)

    with pytest.raises(RuntimeError, match="was modified between forward and backward"):  # noqa: SIM117
        with vlk.shared_prompts(model, [prompt(video())]) as kept:
            assert_stale("another model", vlk.patch(new_model()))
            with model.disable_adapter():
                assert_stale("adapters")
            with torch.autocast(DEVICE, torch.bfloat16):
                assert_stale("autocast")
            weight.requires_grad_(False)
            with pytest.raises(RuntimeError, match="other parameters are trained"):
                vlk.completion_logprobs(model, kept, groups)
            weight.requires_grad_(True)
            vlk.completion_logprobs(model, kept, groups).sum().backward()
            weight.data += 1
            assert_stale("was modified")


def test_a_gradient_that_would_be_incomplete_raises():
    model, groups = vlk.patch(new_model()), [completions(3)]
    kept = vlk.shared_prompts(model, [prompt(video())])
    with pytest.raises(RuntimeError, match="have not run yet"):
        vlk.completion_logprobs(model, kept, groups)
    with kept:
        late = vlk.completion_logprobs(model, kept, groups)
        with pytest.raises(RuntimeError, match=r"torch\.autograd\.grad"):
            torch.autograd.grad(late.sum(), [model.lm_head.weight], retain_graph=True)
        with pytest.raises(ValueError, match="return_aux_loss does not support"):
            vlk.completion_logprobs(model, kept, groups, return_aux_loss=True)
    with pytest.raises(RuntimeError, match="inside the shared_prompts block"):
        late.sum().backward()
    with pytest.raises(RuntimeError, match="have been freed"):
        vlk.sample_groups(model, kept)
    with pytest.raises(RuntimeError, match="have run before"):
        kept.open()

    with torch.no_grad(), vlk.shared_prompts(model, [prompt(video())]) as kept:
        torch.testing.assert_close(vlk.completion_logprobs(model, kept, groups), late.detach())
        with torch.enable_grad(), pytest.raises(RuntimeError, match="ran without gradients"):
            vlk.completion_logprobs(model, kept, groups)


def test_with_dropout_sampling_prefills_again():
    model, prompts, groups = vlk.patch(with_lora(new_model(), lora_dropout=0.5)), [prompt(video())], [completions(3)]
    expected = vlk.sample_groups(model.eval(), prompts, 2, 4, seed=0)
    with vlk.shared_prompts(model.train(), prompts) as kept:
        assert_same_samples(vlk.sample_groups(model.eval(), kept, 2, 4, seed=0), expected)
        with pytest.raises(RuntimeError, match="dropout has been turned on or off"):
            vlk.completion_logprobs(model, kept, groups)
        logprobs = vlk.completion_logprobs(model.train(), kept, groups)
    assert not torch.allclose(logprobs, stock_group_logprobs(vlk.unpatch(model).eval(), prompts, groups))


@pytest.mark.parametrize("fails", [False, True])
def test_the_blocks_end_frees_the_keys_without_the_garbage_collector(fails):
    model = vlk.patch(new_model(), activation_budget="8GiB")
    gc.disable()
    try:
        with mock.patch.object(Budget, "level_for", return_value=2), vlk.shared_prompts(model, [prompt()]) as kept:
            keys = weakref.ref(kept.passes[0].keys[0].tensors[0])
            (logprobs := vlk.completion_logprobs(model, kept, [completions(3)])).sum().backward()
            if fails:
                raise KeyError
    except KeyError:
        pass
    finally:
        gc.enable()
    assert logprobs.requires_grad and keys() is None


@pytest.mark.parametrize("name", generic.NAMED)
def test_generic_models(name):
    model, (prompts, groups) = generic_model(name), generic.mixed_groups(name)
    prompts, groups = prompts[::-1], groups[::-1]  # text first, whose positions have fewer axes than a video's
    expected, options = expected_results(model, prompts, groups), {"n": 2, "max_new_tokens": 3, "seed": 0}
    fresh = vlk.sample_groups(vlk.patch(model), prompts, **options)

    def sample(kept):
        assert_same_samples(vlk.sample_groups(model, kept, **options), fresh)
        assert_same_samples(vlk.sample_groups(model, prompts, max_sequences=1, **options), fresh)

    with a_pass_for_each_video(), mock.patch.object(Budget, "level_for", return_value=3):
        generic.assert_same_gradients(kept_results(model, prompts, groups, 14, before=sample), expected)


def _fail_in_backward(model, wave):
    def out_of_memory(_):
        raise torch.OutOfMemoryError

    with model.lm_head.weight.register_hook(out_of_memory), pytest.raises(torch.OutOfMemoryError):
        wave().backward()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model, _: model.zero_grad(), "zeroed"),
        (lambda model, wave: (model.zero_grad(set_to_none=False), wave().backward()), "zeroed"),
        (lambda model, _: model.lm_head.weight.grad.data.mul_(0.99), "scaled"),
        (
            lambda model, _: (model.zero_grad(), vlk.completion_logprobs(model, [prompt()], [[[1]]]).sum().backward()),
            "zeroed",
        ),
        (lambda model, _: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3), "clipped"),
        (
            lambda model, _: (
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3),
                vlk.completion_logprobs(model, [prompt()], [[[1]]]).sum().backward(),
            ),
            "clipped",
        ),
        (lambda model, _: model.requires_grad_(False), "frozen"),
        (_fail_in_backward, "has failed"),
    ],
)
def test_touching_gradients_that_lack_the_prompts_part_raises(spoil, message):
    model = vlk.patch(new_model(num_hidden_layers=1))

    def wave():
        return vlk.completion_logprobs(model, kept, [completions(3)]).sum()

    with pytest.raises(RuntimeError, match=message), vlk.shared_prompts(model, [prompt()]) as kept:
        wave().backward()
        spoil(model, wave)


def test_other_backward_passes_may_come_between_the_waves():
    model, prompts, groups = vlk.patch(new_model(num_hidden_layers=1)), [prompt()], [completions(3)]

    def loss(of):
        return vlk.completion_logprobs(model, of, groups).sum()

    (5 * loss(prompts)).backward()
    expected = gradients(model)
    with vlk.shared_prompts(model, prompts) as kept:
        model.zero_grad()
        loss(kept).backward()
        loss(prompts).backward()
        (loss(kept) + loss(kept) + loss(prompts)).backward()
    torch.testing.assert_close(gradients(model), expected, atol=1e-4, rtol=1e-4)
