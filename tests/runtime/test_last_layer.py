"""In the last layer only the rows that are read go on from their keys and values."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import vlkernels as vlk
from tests.support import models
from tests.support.attention import assert_all_close, cases, dense_attention, random_inputs, with_gradients
from tests.support.models import assert_same, record_rows, stock_group_logprobs, values_and_gradients
from tests.support.ranks import run_ranks
from vlkernels.distributed.attention import LocalAttention


@pytest.mark.parametrize(("backend", "examples"), [("torch", 60), pytest.param("triton", 8, marks=pytest.mark.slow)])
def test_attention_of_any_rows(backend, examples):
    @given(cases(40).filter(lambda case: len(case.mask)), st.integers(0, 99), st.sampled_from([1, 5, 30]))
    @settings(max_examples=examples)
    def check(case, seed, run):
        tokens = len(case.mask)
        rows = np.union1d(np.flatnonzero(np.random.default_rng(seed).random(tokens).repeat(run)[:tokens] < 0.5), [0])
        q, k, v, dout = random_inputs(tokens, 2, 1)
        inputs, attend = (q[rows], k, v, dout[rows]), LocalAttention(case.mask, rows)
        exact = with_gradients(lambda *qkv: dense_attention(*qkv, case.visible[rows]), *(x.double() for x in inputs))
        assert_all_close(with_gradients(lambda *qkv: attend(*qkv, 32**-0.5, backend), *inputs), exact)

    check()


def batch():
    return [models.prompt(models.video(8))], [models.completions(3, 5)]


def last_layer_rows(model):
    layer = model.model.language_model.layers[-1]
    return [record_rows(module) for module in (layer.self_attn.k_proj, layer.self_attn.q_proj, layer.mlp.down_proj)]


def test_the_prompt_gives_only_keys_and_values():
    model = models.new_model(num_hidden_layers=4)
    expected = values_and_gradients(model, stock_group_logprobs(model, *batch()))
    seen, tokens = last_layer_rows(model), batch()[0][0]["input_ids"].numel() + 8
    assert_same(values_and_gradients(model, vlk.completion_logprobs(vlk.patch(model), *batch())), expected)
    assert seen == [[tokens], [9], [9]]


def narrowed_on_ranks(rank, all_to_all, hooked_rank):
    model = vlk.patch(models.new_model(device="cpu", num_hidden_layers=4), dist.group.WORLD, all_to_all=all_to_all)
    if rank == hooked_rank:
        model.model.language_model.layers[-1].register_forward_hook(lambda _, inputs, out: out + 0 * inputs[0])
    keys, queries, _ = last_layer_rows(model)
    return values_and_gradients(model, vlk.completion_logprobs(model, *batch())), keys[0], queries[0]


@pytest.mark.parametrize(("ranks", "all_to_all", "hooked_rank"), [(3, 1, None), (4, 4, None), (2, 2, 1)])
def test_on_ranks_unless_a_hook_on_any_of_them_sees_the_layers_output(ranks, all_to_all, hooked_rank):
    results, keys, queries = zip(*run_ranks(ranks, narrowed_on_ranks, all_to_all, hooked_rank), strict=True)
    model = models.new_model(device="cpu", num_hidden_layers=4)
    assert_same(models.mean_over_ranks(results), values_and_gradients(model, stock_group_logprobs(model, *batch())))
    assert queries == keys if hooked_rank else 9 <= sum(queries) < 9 + ranks
    assert not torch.tensor(queries).eq(0).any()
