"""How groups are cut where the activation budget is too small for a prompt, or barely holds one."""

from functools import cache

import pytest
import torch

import vlkernels as vlk
from tests.support.models import new_text_model
from vlkernels.backends.transformers.backend import TransformersBackend
from vlkernels.integrations import regroup

PROMPT, GROUP = 2000, 8


@cache
def model(budget="auto"):
    return vlk.patch(new_text_model(), activation_budget=budget)


def group(completion, token=1):
    store = regroup.SampleStore(model().config)
    rows = [torch.tensor([token] * PROMPT + [10 + index] * completion) for index in range(GROUP)]
    return [store.read(ids, torch.ones(completion), {}) for ids in rows]


@pytest.fixture
def cut(monkeypatch):
    def packs(tokens, samples, batches=None, budget="auto", **options):
        monkeypatch.setattr(TransformersBackend, "max_tokens", lambda _: tokens)
        return [sorted(pack.rows) for pack in regroup.cut_packs(model(budget), samples, batches, **options).packs]

    return packs


@pytest.mark.parametrize("options", [{}, {"same_cuts": True}, {"rescore": True}])
@pytest.mark.parametrize("tokens", [1, PROMPT - 1, PROMPT + 11, PROMPT + 50])
def test_the_default_keeps_a_group_whole_where_cuts_would_save_little(tokens, options, cut):
    assert cut(tokens, group(10) + group(10, token=2), **options) == [[*range(8)], [*range(8, 16)]]


@pytest.mark.parametrize("same_cuts", [False, True])
def test_long_completions_are_still_cut_since_that_saves_memory(same_cuts, cut):
    assert [len(rows) for rows in cut(PROMPT - 1, group(300), same_cuts=same_cuts)] == [2] * 4
    assert [len(rows) for rows in cut(PROMPT - 1, group(2000), same_cuts=same_cuts)] == [1] * 8


def test_micro_batches_that_mix_two_prompts_are_taken_apart_by_prompt(cut):
    samples, mixed = group(10) + group(10, token=2), [[row, row + 8] for row in range(8)]
    assert sorted(cut(PROMPT - 1, samples, mixed, rescore=True)) == [[*range(8)], [*range(8, 16)]]
    assert cut(PROMPT - 1, samples, mixed) == [[*range(16)]]


def test_limits_that_the_user_set_hold_wherever_they_can(cut):
    assert len(cut(PROMPT + 11, group(10), budget="1GiB")) == GROUP
    assert len(cut(None, group(10), most_rows=PROMPT - 1)) == GROUP
    assert len(cut(PROMPT - 1, group(10), most_samples=4)) == 2
    assert len(cut(None, group(10), most_rows=PROMPT - 1)) == GROUP
    assert len(cut(None, group(10), most_samples=4)) == 2


def test_a_given_budget_below_the_prompt_is_refused_with_what_the_whole_group_needs():
    small = vlk.patch(new_text_model(), activation_budget="1MiB")
    (pack,) = regroup.cut_packs(small, group(10)).packs
    with pytest.raises(ValueError, match="this pack needs") as refusal:
        regroup.score(small, pack)
    vlk.patch(small, activation_budget=str(refusal.value).partition("needs ")[2].split()[0])
    assert regroup.score(small, pack).shape[0] == GROUP
