"""Packs of even size under FSDP2, where whole groups would keep the other rank waiting."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import vlkernels as vlk
from instruments.rank_loads import in_threads
from tests.support.models import assert_same, gradients, new_text_model
from tests.support.ranks import run_ranks
from vlkernels.integrations import regroup
from vlkernels.training.capacity import Capacity
from vlkernels.training.joining import join_in_lockstep
from vlkernels.training.prefixes import Prefixes
from vlkernels.training.schedule import RankPacks, Schedule

PROMPT, COMPLETION = 24, 120
GROUPS = [[1] * 6, [2, 3, 3, 4, 4, 5]]  # by rank
WAYS = {  # the micro-batches, and the options
    "joined": ([[row] for row in range(6)], {}),
    "sums_rows": ([[0], [1, 2], [3, 4], [5]], {"sums_rows": True}),
    "cached": ([[*range(6)]], {"rescore": True}),
}


def sequences(rank, prompt=PROMPT):
    random = torch.Generator().manual_seed(rank)
    return [
        torch.cat([torch.full((prompt,), group), torch.randint(10, 200, (COMPLETION,), generator=random)])
        for group in GROUPS[rank]
    ]


def read(model, rank, prompt=PROMPT):
    store = regroup.SampleStore(model.config)
    return [store.read(ids, torch.ones(COMPLETION)) for ids in sequences(rank, prompt)]


def loss_of(logprobs, way):
    sums = (torch.stack(logprobs) / 4).exp().mean(1)
    return sums.square().sum() if way == "sums_rows" else sums.sum().square()


def _updates(rank):
    model = vlk.patch(new_text_model(device="cpu"))
    for unit in (*model.model.layers, model):
        fully_shard(unit)
    found, lines = {}, []
    for way, (batches, options) in WAYS.items():
        model.zero_grad()
        plan = regroup.cut_packs(model, read(model, rank), batches, most_rows=450, **options)
        regroup.score_ahead(model, plan)
        for pack in plan.packs:
            pack.loss(regroup.score(model, pack), lambda _, scores, way=way: loss_of(scores.logprobs, way)).backward()
        whole = {name: 2 * parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
        found[way] = whole, [len(pack.rows) for pack in plan.packs]
    regroup.SharingLog("a test", "", lines.append, lines.append).note(plan)
    for_long_prompts = regroup.cut_packs(model, read(model, rank, 4000), most_rows=5000)
    return found, lines, [len(pack.rows) for pack in for_long_prompts.packs]


@pytest.mark.slow
def test_even_packs_give_the_stock_gradient():
    results = run_ranks(2, _updates)
    for way, (batches, _) in WAYS.items():
        model = new_text_model(device="cpu")
        for rank in range(2):
            ids = torch.stack(sequences(rank))
            logprobs = model(ids).logits[:, PROMPT - 1 : -1].log_softmax(-1).gather(2, ids[:, PROMPT:, None])[..., 0]
            sum(loss_of([logprobs[row] for row in batch], way) for batch in batches).backward()
        assert_same(results[0][0][way][0], gradients(model))
        assert [found[way][1] for found, _, _ in results] in ([[3, 3]] * 2, [[2, 2, 2]] * 2), way
    assert results[0][1][0].endswith("the slowest rank runs 816 tokens, where an even share without sharing is 864")
    assert results[0][2] == [6, 0, 0, 0]


@pytest.mark.parametrize(("prompt", "stages", "packs"), [(PROMPT, 1, 1), (PROMPT, 4, 6), (4000, 4, 1)])
def test_a_pipeline_gets_more_packs_of_a_loss_that_communicates_only_if_prompts_are_short(prompt, stages, packs):
    model = new_text_model()
    prefixes = Prefixes(read(model, 0, prompt), regroup.SampleStore(model.config).architecture, None)
    capacity, batches = Capacity(prefixes, 10_000, None, True, False), [[row] for row in range(6)]
    cuts = in_threads(2, lambda _, gather: join_in_lockstep(batches, capacity, Schedule(gather, stages=stages)))
    assert cuts[0] == cuts[1] and len(cuts[0]) == packs


def test_a_step_waits_for_its_slowest_rank_in_each_pack_or_in_all():
    everyone = [RankPacks([9, 1], [3]), RankPacks([2, 6])]
    assert Schedule(list).duration(everyone) == 10 + 1
    assert Schedule(list, in_step=True).duration(everyone) == 15 + 1
    assert Schedule(list, stages=2).duration(everyone) == 19 + 2
