"""At every step of the budget's ladder the gradients are the stock model's, and only what was not kept runs again."""

import re
from contextlib import nullcontext
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import vlkernels as vlk
from instruments.budgets import budget_for_step
from tests.support import models
from tests.support.calls import Calls
from tests.support.fake_gpu import fake_memory
from tests.support.models import assert_same, stock_group_logprobs, values_and_gradients, weighted_sum, with_lora
from tests.support.ranks import run_ranks
from vlkernels.backends.selection import backend_of
from vlkernels.layout import rules
from vlkernels.memory.checkpoint_levels import LayerBytes, PackBytes, read_budget
from vlkernels.runtime import offload
from vlkernels.runtime.checkpoint_policy import Budget

LAYERS, GIB = 4, 2**30
KINDS = {
    "lora": lambda **options: with_lora(models.new_model(**options), r".*language_model.*_proj", lora_alpha=6),
    "moe": partial(models.new_model, moe=True),
    "recurrent": models.new_recurrent_model,
}


def batch():
    return [models.prompt(models.video(4, 64, 64), text="?")], [models.completions(3, 4)]


def build(kind, **options):
    return KINDS[kind](num_hidden_layers=LAYERS, **options).train()


@cache
def expected(kind, **options):
    model = build(kind, **options)
    return values_and_gradients(model, stock_group_logprobs(model, *batch()))


def layers_of(model):
    return next(module for name, module in model.named_modules() if name.endswith("language_model.layers"))


def run_and_count(model):
    """The results; and in backward, the layers and the attentions that ran forward."""
    runs = []
    for layer in layers_of(model):
        layer.input_layernorm.register_forward_pre_hook(lambda *_: runs.append(1))
    logprobs = vlk.completion_logprobs(model, *batch())
    runs.clear()
    with Calls() as calls:
        results = values_and_gradients(model, logprobs)
    return results, (len(runs), calls.attention)


@pytest.mark.parametrize(("step", "again"), [(0, (0, 0)), (3, (3, 0)), (4, (4, 0)), (5, (4, 1)), (12, (4, 4))])
@pytest.mark.parametrize("own", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_each_step_whatever_the_models_own_checkpointing(step, again, own, monkeypatch):
    monkeypatch.setattr(offload, "_BLOCK_BYTES", 1024)
    model = vlk.patch(build("lora"), activation_budget=GIB)
    if own:
        model.gradient_checkpointing_enable(own)
        model.disable_input_require_grads()
    before = [dict(vars(layer)) for layer in layers_of(model)]
    with budget_for_step(step):
        results, counts = run_and_count(model)
    assert_same(results, expected("lora"))
    assert counts == again
    assert [vars(layer) for layer in layers_of(model)] == before


@pytest.mark.parametrize("step", [0, 4, 12])
@pytest.mark.parametrize("kind", ["moe", "recurrent"])
def test_other_models_in_eval_and_in_tiles(kind, step, monkeypatch):
    monkeypatch.setattr(rules, "_MLP_TILE_VALUES", 128 * 32)
    with budget_for_step(step):
        results, (layers, _) = run_and_count(vlk.patch(build(kind).eval(), activation_budget=GIB))
    assert_same(results, expected(kind))
    assert layers == min(step, LAYERS)


def test_pytorchs_wrappers_stay_and_attention_is_kept():
    model = vlk.patch(build("lora"), activation_budget=GIB)
    layers = layers_of(model)
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer)
    results, counts = run_and_count(model)
    assert_same({name.replace("._checkpoint_wrapped_module", ""): x for name, x in results.items()}, expected("lora"))
    assert counts == (LAYERS, 0)


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 6])
def test_compiled_layers(step):
    model = vlk.patch(build("lora"), activation_budget=GIB)
    layers = layers_of(model)
    for index, layer in enumerate(layers):
        layers[index] = torch.compile(layer, backend="aot_eager")
    with budget_for_step(step):
        logprobs = vlk.completion_logprobs(model, *batch())
    results = values_and_gradients(model, logprobs)
    assert_same({name.replace("._orig_mod", ""): x for name, x in results.items()}, expected("lora"))


@pytest.mark.parametrize("step", [4, 12])
def test_two_packs_alive_and_backward_twice(step):
    model = vlk.patch(build("lora"), activation_budget=GIB)
    with budget_for_step(step):
        logprobs = vlk.completion_logprobs(model, *batch())
        other = vlk.completion_logprobs(model, batch()[0], [models.completions(3, 4, seed=1)])
    weighted_sum(logprobs).backward(retain_graph=True)
    other.sum().backward()
    assert_same(values_and_gradients(model, logprobs), expected("lora"))


def test_a_checkpoint_of_the_callers_leaves_nothing_to_choose():
    model, steps = vlk.patch(build("lora"), activation_budget=GIB), iter([0, 12])

    def score():
        with budget_for_step(next(steps)):
            return vlk.completion_logprobs(model, *batch())

    assert_same(values_and_gradients(model, checkpoint(score, use_reentrant=False)), expected("lora"))


@pytest.mark.parametrize(("setting", "again"), [("", (0, 0)), (" Auto", (0, 0)), ("off", (4, 4)), ("1 GB", (0, 0))])
def test_the_default_and_the_variable(setting, again, monkeypatch):
    monkeypatch.setenv("VLKERNELS_ACTIVATION_BUDGET", setting)
    model = vlk.patch(build("lora"))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    results, counts = run_and_count(model)
    assert_same(results, expected("lora"))
    assert counts == again


def test_a_budget_that_cannot_be_met_is_refused_with_the_least_that_can():
    model = vlk.patch(build("lora"), activation_budget="2KiB")
    with pytest.raises(ValueError, match=r"activation_budget is 2\.0KiB, but this pack needs") as refusal:
        vlk.completion_logprobs(model, *batch())
    least = re.search(r"needs (\S+)", str(refusal.value))[1]
    assert_same(run_and_count(vlk.patch(model, activation_budget=least))[0], expected("lora"))
    with pytest.raises(ValueError, match="this pack needs"):
        vlk.completion_logprobs(vlk.patch(model, activation_budget=read_budget(least) - 2**17), *batch())


def test_most_rows_is_where_refusals_begin():
    model = vlk.patch(models.new_text_model(), activation_budget="4MiB")
    rows = backend_of(model).max_tokens()
    ids = torch.ones(1, 2 * rows, dtype=torch.int64, device=model.device)
    model(input_ids=ids[:, :rows], labels=ids[:, :rows]).loss.backward()
    model.zero_grad()
    with pytest.raises(ValueError, match="this pack needs"):
        model(input_ids=ids[:, : rows + 2], labels=ids[:, : rows + 2])
    assert backend_of(vlk.patch(model, activation_budget="off")).max_tokens() is None


@pytest.mark.parametrize("value", [36 * GIB, 36.0 * GIB, "36GiB", " 36 gb ", "36G", "36,864 MiB", "38_654_705_664"])
def test_budgets_as_people_write_them(value):
    assert read_budget(value) == 36 * GIB


@pytest.mark.parametrize(
    ("value", "message"),
    [(36, "write '36GiB'"), ("36", "write '36GiB'"), ("1,024GB", "could mean"), (True, "must be"), (-1, "must be")]
    + [(value, "must be") for value in ("a lot", float("nan"), [1])],
)
def test_a_bad_budget_changes_nothing(value, message):
    model = models.new_text_model()
    with pytest.raises((TypeError, ValueError), match=message):
        vlk.patch(model, activation_budget=value)
    assert "forward" not in vars(model)


SIZES = PackBytes([LayerBytes(GIB, GIB, 9 * GIB)] * 10, working=5 * GIB, working_uncheckpointed=2 * GIB)


def test_no_step_needs_more_than_the_one_before():
    for offloads in (False, True):
        peaks = [SIZES.peak(step, offloads) / GIB for step in range(SIZES.max_level + 1)]
        assert peaks == sorted(peaks, reverse=True)
    assert [SIZES.peak(step) / GIB for step in (0, 10, 20, 30)] == [95, 25, 15, 7]


@pytest.mark.parametrize(
    ("free", "cached", "cpu", "step"), [(30, 10, 99, 9), (20, 0, 99, 20), (9, 0, 99, 30), (9, 0, 8, 24)]
)
def test_the_default_on_a_gpu_leaves_a_margin_and_refuses_nothing(free, cached, cpu, step, monkeypatch):
    fake_memory(monkeypatch, free=free, reserved=16 + cached, allocated=16, cpu=cpu)
    is_over = SIZES.peak(step) > (budget := gpu_budget()).device_bytes
    assert is_over == (free == 9)
    with pytest.warns(UserWarning, match="It runs all the same") if is_over else nullcontext():
        assert budget.level_for(SIZES) == step
    assert budget.level_for(SIZES) == step  # a second warning would raise


def gpu_budget(setting="auto"):
    return Budget.of(setting, torch.ones(1), torch.device("cuda"))


@pytest.mark.parametrize("share", [0, 0.3, 0.5, 0.7, 0.8, 0.9])
def test_an_engine_that_sleeps_takes_nothing_from_the_default(share, monkeypatch):
    """Its memory is free on the device, but PyTorch still counts it as reserved and allocated."""
    fake_memory(monkeypatch, free=62, reserved=17 + 80 * share, allocated=17 + 80 * share)
    assert gpu_budget().device_bytes == pytest.approx((62 * 0.85 - 2) * GIB)


def test_the_default_stays_within_a_memory_fraction(monkeypatch):
    fake_memory(monkeypatch, free=62, reserved=17, allocated=16, fraction=0.5)
    assert gpu_budget().device_bytes == pytest.approx((24 * 0.85 - 2) * GIB)


@pytest.mark.parametrize(("setting", "offloads"), [(7 * GIB, False), ("auto", True)])
def test_offloading_more_than_cpu_memory_holds_is_refused(setting, offloads, monkeypatch):
    fake_memory(monkeypatch, free=30, cpu=10)
    assert SIZES.offloaded(gpu_budget(setting).level_for(SIZES, offloads), offloads) == 10 * GIB
    fake_memory(monkeypatch, free=30, cpu=9)
    with pytest.raises(ValueError, match=r"would offload 10\.0GiB, but only 9\.0GiB of CPU memory"):
        gpu_budget(setting).level_for(SIZES, offloads)


@pytest.mark.parametrize(
    ("local", "world", "gpus", "ranks"), [("", "", 8, 1), ("4", "4", 0, 4), ("1", "16", 8, 8), ("", "2", 8, 2)]
)
def test_the_ranks_of_a_node_share_its_cpu_memory_also_under_ray(local, world, gpus, ranks, monkeypatch):
    fake_memory(monkeypatch, cpu=64)
    monkeypatch.setattr("vlkernels.runtime.checkpoint_policy.glob", lambda _: [f"/dev/nvidia{n}" for n in range(gpus)])
    monkeypatch.setenv("LOCAL_WORLD_SIZE", local)
    monkeypatch.setenv("WORLD_SIZE", world)
    assert Budget.of(GIB, torch.ones(1), torch.device("cpu")).cpu_bytes == 32 * GIB / ranks


def on_ranks(rank, steps, all_to_all, sharded):
    model = vlk.patch(build("lora", device="cpu"), dist.group.WORLD, all_to_all=all_to_all, activation_budget=GIB)
    for module in [*layers_of(model), model] if sharded else ():
        fully_shard(module)
    with budget_for_step(steps[rank]):
        results, counts = run_and_count(model)
    whole = {name: getattr(x, "full_tensor", x.clone)() for name, x in results.items()}
    return whole, counts


@pytest.mark.parametrize(
    ("steps", "all_to_all", "sharded", "layers"),
    [((0, 3, 1), 1, False, 3), ((4, 0, 0, 0), 2, True, 4), ((2, 2), 2, False, 2)],
)
def test_ranks_take_the_lowest_step_of_any_and_the_ring_runs_once(steps, all_to_all, sharded, layers):
    results, counts = zip(*run_ranks(len(steps), on_ranks, steps, all_to_all, sharded), strict=True)
    assert_same(models.mean_over_ranks(results), expected("lora", device="cpu"))
    assert set(counts) == {(layers, 0)}


def one_rank_without(rank):
    model = vlk.patch(build("lora", device="cpu"), dist.group.WORLD, activation_budget=GIB if rank else "off")
    with pytest.raises(ValueError, match="different activation budgets"):
        vlk.completion_logprobs(model, *batch())


def test_a_budget_that_is_off_on_one_rank_is_refused_on_all():
    run_ranks(2, one_rank_without)
