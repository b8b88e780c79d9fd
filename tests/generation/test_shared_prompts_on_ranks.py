"""Kept prompts and waves on real processes, against the stock model on one sample at a time."""

import pickle
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import _disable_current_modes

import vlkernels as vlk
from instruments.generic_models import generic_model
from tests.backends.transformers.generic import comparing as generic
from tests.generation.comparing import assert_same_samples
from tests.generation.kept import a_pass_for_each_video, expected_results, kept_results, mixed_case, weights_for
from tests.support.models import (
    assert_same,
    completions,
    gradients,
    mean_over_ranks,
    new_model,
    new_recurrent_model,
    prompt,
    stock_group_logprobs,
    video,
    with_lora,
)
from tests.support.ranks import run_ranks
from vlkernels.backends.transformers.parts import find_lm, parts_of
from vlkernels.runtime.checkpoint_policy import Budget

BUILDS = {
    "all weights": partial(new_model, device="cpu"),
    "LoRA": lambda: with_lora(new_model(device="cpu")),
    "Qwen3.5": partial(new_recurrent_model, device="cpu"),
    "generic": partial(generic_model, "qwen2_vl"),
}
SAMPLING = {"n": 2, "max_new_tokens": 3, "stop_tokens": [], "seed": 0}


def _share(name, replica):
    """The replicas have different numbers of passes and waves. The second has no advantage on one video."""
    prompts, groups = generic.mixed_groups("qwen2_vl") if name == "generic" else mixed_case()
    chosen = [[0, 3, -1], [1, 2]][replica][: 2 if name == "generic" else 3]
    prompts, groups = [prompts[index] for index in chosen], [groups[index] for index in chosen]
    return prompts, groups, [bool(replica) and not place for place, group in enumerate(groups) for _ in group]


def _expected(name):
    found = []
    for replica in range(2):
        model, (prompts, groups, skip) = BUILDS[name](), _share(name, replica)
        logprobs = stock_group_logprobs(model, prompts, groups) * ~torch.tensor(skip)[:, None]
        (logprobs * weights_for(groups)).sum().backward()
        samples = vlk.sample_groups(vlk.patch(model), prompts, **SAMPLING)
        found.append((logprobs.detach(), gradients(model), samples))
    return pickle.dumps(found)  # as tensors, each would take a file descriptor


def _shard(model, **options):
    parts, mesh = parts_of(find_lm(model)), dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*find_lm(model).model.visual.blocks, *parts.layers, find_lm(model).lm_head, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def _whole(results):
    return {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in results.items()}


def _iterations(rank, name, wrapper, cp_size, expected):
    replica, model = (
        rank // cp_size,
        vlk.patch(BUILDS[name](), dist.new_subgroups(cp_size)[0], activation_budget="8GiB"),
    )
    model = DistributedDataParallel(model) if wrapper == "DDP" else _shard(model)
    prompts, groups, skip = _share(name, replica)
    expected = pickle.loads(expected)
    values, _, samples = expected[replica]
    wanted = {"values": values} | mean_over_ranks([found for _, found, _ in expected])

    def sample(kept):
        assert_same_samples(vlk.sample_groups(model, kept, **SAMPLING), samples)

    for level, before in ((0, sample), (6, None)):  # DDP rebuilds its buckets for the second
        with a_pass_for_each_video(), mock.patch.object(Budget, "level_for", return_value=level):
            found = _whole(kept_results(model, prompts, groups, before=before, skip=skip))
        generic.assert_same_gradients({key.removeprefix("module."): one for key, one in found.items()}, wanted)


@pytest.mark.parametrize(
    ("name", "wrapper", "cp_size"),
    [
        ("LoRA", "DDP", 1),
        ("LoRA", "FSDP2", 1),
        pytest.param("all weights", "DDP", 2, marks=pytest.mark.slow),
        pytest.param("all weights", "FSDP2", 2, marks=pytest.mark.slow),
        pytest.param("Qwen3.5", "FSDP2", 2, marks=pytest.mark.slow),
        pytest.param("generic", "DDP", 2, marks=pytest.mark.slow),
        pytest.param("generic", "FSDP2", 1, marks=pytest.mark.slow),
    ],
)
def test_two_replicas_with_uneven_work_get_the_stock_gradients(name, wrapper, cp_size):
    run_ranks(2 * cp_size, _iterations, name, wrapper, cp_size, _expected(name))


def _three_ranks(rank, name, prompts, groups):
    model = vlk.patch(BUILDS[name](), dist.group.WORLD)
    with pytest.raises(ValueError, match="different"), vlk.shared_prompts(model, prompts) as kept:
        vlk.completion_logprobs(model, kept, [completions(3, seed=rank), []])
    return kept_results(model, prompts, groups, max_tokens=7)


@pytest.mark.parametrize("name", ["all weights", pytest.param("Qwen3.5", marks=pytest.mark.slow)])
def test_three_context_parallel_ranks_with_waves_shorter_than_that(name):
    prompts, groups = [prompt(video()), {"input_ids": torch.tensor([[7]])}], [completions(1, 13, 2), completions(4, 7)]
    found = run_ranks(3, _three_ranks, name, prompts, groups)
    assert_same(mean_over_ranks(found), expected_results(BUILDS[name](), prompts, groups))


def _accumulating(rank):
    model, alone = DistributedDataParallel(vlk.patch(BUILDS["LoRA"]())), BUILDS["LoRA"]()
    prompts, groups = [prompt(video(seed=rank))], [completions(3, 4, seed=rank)]
    with model.no_sync(), vlk.shared_prompts(model, prompts) as kept:
        vlk.completion_logprobs(model, kept, groups).sum().backward()
    stock_group_logprobs(alone, prompts, groups).sum().backward()
    assert_same(gradients(model.module), gradients(alone))
    with vlk.shared_prompts(model, prompts[:rank]):
        pass
    with pytest.raises(ValueError, match="static_graph"):
        vlk.shared_prompts(DistributedDataParallel(vlk.patch(alone), static_graph=True), prompts).open()
    return gradients(model.module), gradients(alone)


def test_ddp_reduces_at_the_blocks_end_unless_that_is_within_no_sync():
    (first, own), (second, others) = run_ranks(2, _accumulating)
    assert_same(first, mean_over_ranks([own, others]))
    assert_same(second, first, 0)


def _in_bfloat16(rank):
    """Steps move the shards between iterations, and the first iteration has nothing to train on."""
    policy, found = MixedPrecisionPolicy(torch.bfloat16, torch.float32), []
    prompts, groups = [prompt(video(seed=rank))], [completions(5, 4, seed=rank)]
    with _disable_current_modes():
        for is_kept in (True, False):
            model = _shard(vlk.patch(BUILDS["all weights"]()), mp_policy=policy)
            parameters = list(model.parameters())
            if is_kept:
                kept_results(model, prompts, groups, skip=[True, True])
                assert not any(parameter.grad.to_local().any() for parameter in parameters)
            with torch.no_grad():
                for parameter in parameters:
                    parameter.mul_(0.5)
            if is_kept:
                kept_results(model, prompts, groups, max_tokens=5)
            else:
                (vlk.completion_logprobs(model, prompts, groups) * weights_for(groups)).sum().backward()
            found.append(torch.cat([one.ravel() for one in _whole(gradients(model)).values()]))
    return float((found[0] - found[1]).norm() / found[1].norm())


@pytest.mark.slow
def test_fsdps_mixed_precision_and_a_step_after_an_iteration_without_advantage():
    assert max(run_ranks(2, _in_bfloat16, check=False)) < 4 * torch.finfo(torch.bfloat16).eps


def _touching_shards(rank):
    model, prompts, groups = _shard(vlk.patch(BUILDS["all weights"]())), [prompt(text=str(rank))], [completions(3)]
    parameters = list(model.parameters())

    def iterate(between):
        with torch.no_grad():  # this leaves the root's weights gathered as the block begins
            vlk.completion_logprobs(model, prompts, groups)
        with vlk.shared_prompts(model, prompts) as kept:
            vlk.completion_logprobs(model, kept, groups).sum().backward()
            between()

    for spoil in (
        partial(torch.nn.utils.clip_grad_norm_, parameters, 1e-3, foreach=True),
        partial(model.zero_grad, set_to_none=False),
        model.zero_grad,
        lambda: (
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3, foreach=True),
            vlk.completion_logprobs(model, prompts, groups).sum().backward(),
        ),
    ):
        with pytest.raises(RuntimeError, match="zeroed, clipped or scaled"):
            iterate(spoil)
    iterate(lambda: vlk.completion_logprobs(model, prompts, groups).sum().backward())


def test_touching_fsdps_gradients_inside_the_block_raises_and_another_backward_pass_does_not():
    run_ranks(2, _touching_shards)
