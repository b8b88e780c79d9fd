"""The generic path under context parallelism, DDP and FSDP2, on real processes."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import vlkernels as vlk
from instruments.generic_models import generic_model, generic_prompt
from tests.backends.transformers.generic.comparing import NAMED, assert_same_gradients, mixed_groups
from tests.support.models import mean_over_ranks, record_rows, stock_group_logprobs, values_and_gradients
from tests.support.ranks import run_ranks
from vlkernels.backends.transformers.call_checks import check_model
from vlkernels.backends.transformers.generic import UnsupportedModel


def stock(name, prompts, groups):
    model = generic_model(name)
    return values_and_gradients(model, stock_group_logprobs(model, prompts, groups))


def spread_over_all(rank, names):
    results = []
    for name in names:
        model, (prompts, groups) = vlk.patch(generic_model(name), dist.group.WORLD), mixed_groups(name)
        check_model(model)
        rows = record_rows(model.get_decoder().layers[0].mlp)
        found = values_and_gradients(model, vlk.completion_logprobs(model, prompts, groups))
        tokens = vlk.sample_group(model, prompts[0], 2, 5, temperature=0, stop_tokens=[]).tokens[0]
        results.append((found, rows[0], tokens.tolist()))
    return results


@pytest.mark.parametrize("names", [("llama", "glm4v"), pytest.param(NAMED, marks=pytest.mark.slow)])
def test_three_context_parallel_ranks_run_each_token_once(names):
    for name, *ranks in zip(names, *run_ranks(3, spread_over_all, names), strict=True):
        (prompts, groups), (found, rows, tokens) = mixed_groups(name), zip(*ranks, strict=True)
        assert_same_gradients(mean_over_ranks(found), stock(name, prompts, groups))
        assert sum(rows) == sum(p["input_ids"].numel() for p in prompts) + sum(len(c) for g in groups for c in g)
        greedy = generic_model(name).generate(**prompts[0], max_new_tokens=5, do_sample=False, eos_token_id=None)
        assert list(tokens) == [greedy[0, -5:].tolist()] * 3


def own_part(replica):
    """The first has three videos, and the second only text."""
    prompts, groups = mixed_groups("smolvlm")
    return (prompts[:3], groups[:3]) if replica == 0 else (prompts[3:], groups[3:])


def shard(model):
    for unit in (*model.model.vision_model.encoder.layers, *model.get_decoder().layers):
        fully_shard(unit)
    for unit in (model.get_input_embeddings(), model.lm_head, model):
        fully_shard(unit)
    return model


def replicas(rank, wrapper, cp_size):
    model = vlk.patch(generic_model("smolvlm"), dist.new_subgroups(cp_size)[0]).train()
    if wrapper == "fsdp2":
        layers = model.get_decoder().layers
        layers[0].self_attn = checkpoint_wrapper(layers[0].self_attn)
    model = shard(model) if wrapper == "fsdp2" else DistributedDataParallel(model)
    prompts, groups = own_part(rank // cp_size)
    samples = vlk.sample_group(model, prompts[0], 2, 2 + rank // cp_size, stop_tokens=[])
    assert len(samples.tokens[0]) == 2 + rank // cp_size
    found = values_and_gradients(model, vlk.completion_logprobs(model, prompts, groups))
    return {
        name.removeprefix("module.").replace("_checkpoint_wrapped_module.", ""): value.full_tensor()
        if hasattr(value, "full_tensor")
        else value
        for name, value in found.items()
    }


@pytest.mark.parametrize(("wrapper", "cp_size"), [("ddp", 1), ("fsdp2", 1), ("fsdp2", 2)])
def test_replicas_with_unequal_media_stay_in_step(wrapper, cp_size):
    found, expected = (
        run_ranks(2 * cp_size, replicas, wrapper, cp_size),
        [stock("smolvlm", *own_part(n)) for n in (0, 1)],
    )
    values = [one.pop("values") for one in expected]
    for rank, theirs in enumerate(found):
        assert_same_gradients(theirs, mean_over_ranks(expected) | {"values": values[rank // cp_size]})


def encoded_and_refused(rank):
    model, (prompts, groups) = generic_model("smolvlm"), own_part(rank)
    expected = stock_group_logprobs(model, prompts[:1], groups[:1])
    model.requires_grad_(False).get_decoder().requires_grad_(True)
    shard(vlk.patch(model))
    check_model(model)
    assert all(hasattr(parameter, "full_tensor") for parameter in model.parameters()), "an optimizer may come next"
    encoded = vlk.encode_prompt(model, prompts[0])
    torch.testing.assert_close(vlk.completion_logprobs(model, [encoded], groups[:1]), expected)

    model = generic_model("smolvlm")
    fully_shard(model.model)
    with pytest.raises(UnsupportedModel, match="is an FSDP unit"):
        vlk.patch(fully_shard(model))

    model = generic_model("llama")
    model.config.rope_parameters, model.config.max_position_embeddings = {"rope_type": "dynamic"}, 40
    with pytest.raises(ValueError, match="dynamic rotary"):  # on both, though only the second is too long
        vlk.completion_logprobs(fully_shard(vlk.patch(model)), [generic_prompt("llama", words=30 * rank)], groups[:1])


def test_encoded_prompts_and_refusals_under_fsdp2():
    run_ranks(2, encoded_and_refused)
