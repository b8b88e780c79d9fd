"""Sampling on several real processes: the samples of one rank, with the work shared."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import vlkernels as vlk
from tests.generation.comparing import SOME_STOPS, assert_same_samples, counting_steps, varied_prompts
from tests.support.models import new_model, new_recurrent_model, prompt, video, with_lora
from tests.support.ranks import recorder, run_ranks
from vlkernels.generation.capacity import Capacity
from vlkernels.generation.decoding import Decoder

OPTIONS = {"stop_tokens": SOME_STOPS, "seed": 0}
BUILDS = [new_model, pytest.param(partial(new_recurrent_model, moe=True), marks=pytest.mark.slow)]


def a_prefill_for_each_video():
    return mock.patch("vlkernels.generation.schedule._SHORT_PACK", 0)


def _four_groups(rank):
    prompts = [prompt(video(10, seed=seed)) for seed in range(4)]
    expected = vlk.sample_groups(vlk.patch(new_model(device="cpu")), prompts, 4, 12, **OPTIONS)
    model = vlk.patch(new_model(device="cpu"), dist.group.WORLD)
    with a_prefill_for_each_video(), counting_steps() as steps:
        assert_same_samples(vlk.sample_groups(model, prompts, 4, 12, **OPTIONS), expected)
    return steps, [len(tokens) for group in expected for tokens in group.tokens]


def test_two_ranks_decode_two_groups_each():
    (first, lengths), (second, _) = run_ranks(2, _four_groups)
    assert max(len(first), len(second)) == max(lengths) - 1
    assert max(first + second) <= 8
    assert sum(first + second) == sum(lengths) - len(lengths)


def _context_parallel(rank, build):
    torch.manual_seed(rank)
    alone = vlk.patch(build(device="cpu"))
    model = DistributedDataParallel(vlk.patch(build(device="cpu"), dist.group.WORLD))
    cases = [(varied_prompts(), 3), (varied_prompts()[:1], 4), ([{"input_ids": torch.tensor([[7]])}], 2)]
    for prompts, size in cases:
        with a_prefill_for_each_video():  # and each rank has room for another number of samples
            groups = vlk.sample_groups(model, prompts, size, 6, max_sequences=1 + 2 * rank, **OPTIONS)
        assert_same_samples(groups, vlk.sample_groups(alone, prompts, size, 6, **OPTIONS))
    encoded = vlk.encode_prompt(model.requires_grad_(False), varied_prompts()[0])
    assert_same_samples(
        *(vlk.sample_groups(m, [p], 2, 3, seed=0) for m, p in [(model, encoded), (alone, cases[1][0][0])])
    )

    with pytest.raises(ValueError, match="different options"):
        vlk.sample_group(model, prompt(), 2 + rank, 2)
    with pytest.raises(ValueError, match="different prompts"):
        vlk.sample_groups(model, [prompt()] * rank, 2, 2)
    with pytest.raises(ValueError, match="top_k must be"):
        vlk.sample_group(model, prompt(), 2, 2, top_k=rank)
    return [tokens.tolist() for tokens in vlk.sample_group(model, prompt(), 4, 4).tokens]


@pytest.mark.parametrize("build", BUILDS)
def test_context_parallel_ranks_get_the_samples_of_one_rank(build):
    first, *others = run_ranks(3, _context_parallel, build)
    assert others == [first, first]


def _sharded(rank, build, cp_size, fits, reshard):
    """Returns the number of collectives within decoding steps."""
    replica = rank // cp_size
    alone, model = (with_lora(build(device="cpu")).eval() for _ in range(2))
    vlk.patch(model, dist.new_subgroups(cp_size)[0])
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    lm = model.get_base_model()
    for module in (*lm.model.visual.blocks, *lm.model.language_model.layers, lm.lm_head, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
    shards = [weight.to_local().clone() for weight in model.parameters()]
    in_steps, step = [], Decoder.step

    def counted(*arguments):
        before, logits = len(recorder().calls), step(*arguments)
        in_steps.extend(recorder().calls[before:])
        return logits

    # The weights stay gathered only if they fit on every rank.
    with mock.patch.object(Capacity, "holds_weights", fits or rank > 0), mock.patch.object(Decoder, "step", counted):
        for prompts in ([varied_prompts()[:3], varied_prompts()[4:5]][replica], [[], [prompt()]][replica]):
            options = {"n": 2, "max_new_tokens": 3 + 3 * replica, **OPTIONS}
            with a_prefill_for_each_video():
                groups = vlk.sample_groups(model, prompts, max_sequences=2, **options)
            assert_same_samples(groups, vlk.sample_groups(vlk.patch(alone), prompts, **options))
    if reshard is True:
        assert all(map(torch.equal, shards, (weight.to_local() for weight in model.parameters())))

    for policy in (model, alone):
        vlk.completion_logprobs(policy, [prompt()], [[[1, 2, 3]]]).sum().backward()
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        if expected.requires_grad:
            torch.testing.assert_close(ours.grad.full_tensor(), expected.grad, atol=1e-4, rtol=1e-4)
    return len(in_steps)


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize(
    ("build", "cp_size", "reshard"),
    [
        (new_model, 1, True),
        pytest.param(new_model, 2, 2, marks=pytest.mark.slow),
        pytest.param(new_recurrent_model, 1, False, marks=pytest.mark.slow),
    ],
)
def test_fsdp_ranks_with_different_prompts_gather_no_weights_in_a_step_if_they_fit(build, cp_size, reshard, fits):
    collectives = run_ranks(2 * cp_size, _sharded, build, cp_size, fits, reshard)
    assert any(collectives) == (not fits and reshard is not False)


def _fitting(rank):
    model, mesh = vlk.patch(new_model(device="cpu")), dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model.model.language_model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    weights, counts = sum(weight.numel() * 4 for weight in model.parameters()), []
    for budget in (weights - 1, weights + 2**20):
        before = len(recorder().calls)
        vlk.sample_group(model, prompt(), 2, 9, stop_tokens=[], memory_budget=budget)
        counts.append(sum("_allgather_base" in call.name for call in recorder().calls[before:]))
    return counts


def test_the_weights_stay_gathered_only_within_the_budget():
    assert run_ranks(2, _fitting) == [[1 + 4 * 9, 1 + 4]] * 2
