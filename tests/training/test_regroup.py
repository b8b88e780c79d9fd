"""The trainers' common core, on the Transformers driver. Megatron's runs under ms-swift, in `trainers`."""

from bisect import bisect_left
from functools import cache
from itertools import chain

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence

import vlkernels as vlk
from tests.support import models
from tests.support.models import assert_same, completions, gradients, new_model, prompt, video
from tests.support.ranks import run_ranks
from vlkernels.backends.selection import backend_of
from vlkernels.backends.transformers.reference import sample_inputs, stock_logprobs
from vlkernels.integrations import regroup

SCATTERED = [[0, 3, 6], [1, 4], [2, 5, 7], [8]]


@cache
def rows():
    """Uneven groups: two videos of one size, text alone, and one row by itself."""
    asked = [prompt(video()), prompt(video(seed=1)), prompt(text="No pixels here, " * 4), prompt(models.image())]
    lengths = [(5, 9, 1), (4, 2, 6), (7, 2), (3,)]
    return [(one, answer) for i, one in enumerate(asked) for answer in completions(*lengths[i], seed=i)]


def read(model, chosen=None):
    store = regroup.SampleStore(model.config)
    return [
        store.read(torch.cat([asked["input_ids"][0], answer]), torch.ones(len(answer)), asked)
        for asked, answer in (rows() if chosen is None else chosen)
    ]


@cache
def patched():
    return vlk.patch(new_model())


def coupled_loss(logprobs):
    """No sum over rows, and it depends on the micro-batch's width."""
    return (logprobs / 4).exp().sum().square() / logprobs.shape[1]


def stock_update(batches, device=models.DEVICE):
    model = new_model(device=device)
    for batch in batches:
        coupled_loss(pad_sequence([stock_logprobs(model, *rows()[row]) for row in batch], batch_first=True)).backward()
    return gradients(model)


def update(model, plan):
    called = []

    def loss(index, scores):
        called.append(index)
        return coupled_loss(scores.padded()[0])

    model.zero_grad()
    regroup.score_ahead(model, plan)
    for pack in plan.packs:
        pack.loss(regroup.score(model, pack), loss).backward()
    assert sorted(called) == list(range(len(plan.micro_batches)))


@settings(max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 7), max_size=40), st.integers(1, 5), st.booleans())
def test_every_row_gets_one_rank(groups, ranks, equal):
    groups = groups[: len(groups) - len(groups) % ranks] if equal else groups
    assigned = regroup.assign_groups(groups, [50] * len(groups), [55 + g for g in groups], ranks, equal)
    assert sorted(chain(*assigned)) == list(range(len(groups))) and len(assigned) == ranks
    assert len(set(map(len, assigned))) == 1 if equal else all(assigned) or len(groups) < ranks


@given(st.lists(st.integers(0, 7), max_size=40), st.integers(1, 5))
def test_long_prompts_run_once_unless_a_rank_would_have_no_row(groups, ranks):
    assigned = regroup.assign_groups(groups, [5000] * len(groups), [5001] * len(groups), ranks)
    pieces = sum(len({groups[row] for row in mine}) for mine in assigned)
    assert pieces == max(len(set(groups)), min(ranks, len(groups)))


def test_ranks_are_balanced_by_what_is_left_after_sharing():
    groups, prompts = torch.tensor([0] * 8 + [1] * 2 + [2] * 2), [100] * 8 + [200] * 2 + [100] * 2
    assigned = regroup.assign_groups(groups, prompts, [length + 1 for length in prompts], 2)
    assert sorted(assigned) == [[*range(8), 10, 11], [8, 9]]


def test_thinned_groups_stay_whole_where_equal_counts_allow():
    groups = [group for group, size in enumerate([3, 3, 2, 2, 2]) for _ in range(size)]
    assert sorted(regroup.assign_groups(groups, [9] * 12, [10] * 12, 2, True)) == [[*range(6)], [*range(6, 12)]]
    with pytest.raises(ValueError, match="12 rows cannot be shared equally by 5"):
        regroup.assign_groups(groups, [9] * 12, [10] * 12, 5, True)


def test_the_store_holds_a_clip_once_and_reads_padded_rows():
    store, (asked, answer) = regroup.SampleStore(patched().config), rows()[0]
    whole = sample_inputs(asked, answer)
    ids, length = whole["input_ids"][0], whole["input_ids"].shape[1]
    plain = store.read(ids, torch.arange(length) >= length - len(answer), whole)
    copied = {name: value.clone() for name, value in asked.items()}
    pad = torch.nn.functional.pad
    padded = store.read(pad(ids, (3, 2)), [1] * 5 + [0] * 2, copied, attention_mask=pad(torch.ones(length), (3, 2)))
    assert padded.videos[0] is plain.videos[0]
    assert padded.prompt is plain.prompt and (padded.ids == plain.ids).all() and (padded.scored == plain.scored).all()
    media = {name: value for name, value in asked.items() if name != "mm_token_type_ids"}
    echo = store.read(torch.cat([ids[:-5], ids[:-5]]), torch.ones(length - 5), media)
    assert echo.prompt is plain.prompt and (echo.continuation == plain.prompt.ids).all()
    with pytest.raises(ValueError, match=r"loss_masks.* has shape"):
        store.read(ids, torch.ones(length + 1), whole)


def test_group_keys_go_by_the_prompt_and_its_pixels():
    store = regroup.SampleStore(patched().config)
    keys = [store.group_key(sample) for sample in read(patched())]
    assert [keys.index(key) for key in keys] == [0, 0, 0, 3, 3, 3, 6, 6, 8]


def test_a_group_is_one_pack_at_micro_batch_one_in_any_order():
    samples = read(patched(), [rows()[row] for row in chain(*SCATTERED)])
    assert [pack.rows for pack in regroup.cut_packs(patched(), samples).packs] == [[0, 3, 5], [1, 4, 6], [2, 7], [8]]


@pytest.mark.parametrize("same_cuts", [False, True])
def test_no_pack_of_several_micro_batches_is_over_the_bound(same_cuts):
    samples = read(patched())
    for bound in range(40, 260, 7):
        plan = regroup.cut_packs(patched(), samples, most_rows=bound, same_cuts=same_cuts)
        assert all(pack.packed.pack.mask.tokens <= bound or len(pack.rows) == 1 for pack in plan.packs)
        assert sorted(row for pack in plan.packs for row in pack.rows) == list(range(9))
    assert len(plan.packs) == 4


@pytest.mark.parametrize(
    ("group", "micro_batch", "most", "sizes"),
    [(4, 1, None, [4] * 3), (3, 2, None, [6] * 2), (4, 1, 3, [3, 1] * 3), (6, 2, 5, [4, 2] * 2), (2, 4, 1, [4] * 3)],
)
def test_packs_in_lockstep_end_with_a_group_or_where_they_are_full(group, micro_batch, most, sizes):
    samples, rows = read(patched())[6:8] * 6, torch.arange(12)
    options = {"groups": (rows // group).tolist(), "most_samples": most, "same_cuts": True}
    plan = regroup.cut_packs(patched(), samples, rows.view(-1, micro_batch), **options)
    assert [pack.rows for pack in plan.packs] == [part.tolist() for part in rows.split(sizes)]


@pytest.mark.parametrize("options", [{}, {"same_cuts": True, "most_samples": 5}, {"rescore": True, "most_samples": 3}])
def test_scattered_micro_batches_keep_their_own_losses(options):
    plan = regroup.cut_packs(patched(), read(patched()), SCATTERED, **options)
    assert bool(plan.ahead) == ("rescore" in options)
    update(patched(), plan)
    assert_same(gradients(patched()), stock_update(SCATTERED))


def test_long_completions_are_cut_to_the_activation_budget():
    model = vlk.patch(new_model(), activation_budget="1GiB")
    samples = read(model, [(rows()[6][0], answer) for answer in completions(*[300] * 6)])
    assert len(regroup.cut_packs(model, samples).packs) == 1

    def holds(size):
        return backend_of(vlk.patch(model, activation_budget=size)).max_tokens() >= 800

    sizes = range(2**20, 2**30, 2**12)
    vlk.patch(model, activation_budget=sizes[bisect_left(sizes, True, key=holds)])
    with torch.no_grad():  # as for a reference pass, whose plan the update then uses
        plan = regroup.cut_packs(model, samples)
    assert [len(pack.rows) for pack in plan.packs] == [2, 2, 2]
    update(model, plan)
    with pytest.raises(ValueError, match="activation_budget is"):
        update(model, regroup.cut_packs(model, samples, [range(6)]))


def test_scores_are_laid_out_as_a_multi_turn_mask():
    (asked, answer), mask = rows()[1], torch.tensor([[1, 1, 0, 0, 1, 0, 1, 1, 1, 0]])
    sample = regroup.SampleStore(patched().config).read(torch.cat([asked["input_ids"][0], answer]), mask[0, :9], asked)
    scores = regroup.score_rows(patched(), [sample], 0.7, entropy=True)
    logprobs, entropy = (part.cpu() for part in scores.laid_out(mask))
    expected = stock_logprobs(new_model(), asked, answer, 0.7).detach().cpu()
    torch.testing.assert_close(logprobs[0, :9], expected * mask[0, :9], atol=1e-4, rtol=0)
    assert torch.equal(entropy > 0, mask.bool())
    with pytest.raises(ValueError, match="pass the mask that the rows were read with"):
        scores.laid_out(torch.ones(1, 9))


def test_each_micro_batch_has_its_own_balance_loss():
    model = vlk.patch(new_model(moe=True))
    (pack,) = regroup.cut_packs(model, read(model, rows()[:3]), [[0, 2], [1]]).packs
    regroup.score(model, pack, aux_loss=True)
    for index, batch in enumerate([[0, 2], [1]]):
        alone = vlk.completion_logprobs(
            model, [rows()[0][0]], [[rows()[row][1] for row in batch]], return_aux_loss=True
        )
        torch.testing.assert_close(pack.balance_losses[index], alone[1])


def test_the_log_speaks_once():
    lines, warnings, samples = [], [], read(patched())
    log = regroup.SharingLog("a test", "keep them together", lines.append, warnings.append)
    log.note(regroup.cut_packs(patched(), samples), 3)
    saved = sum(count * rows()[row][0]["input_ids"].shape[1] for row, count in ((0, 2), (3, 2), (6, 1)))
    assert f"9 rows run as 4 packs, and sharing saved {saved} of" in lines[0] and not warnings
    for _ in range(2):
        log.note(regroup.cut_packs(patched(), samples[::3]), 3)
    assert len(lines) == len(warnings) == 1 and warnings[0].endswith("arrive split; keep them together")


def _sharded_update(rank):
    model = vlk.patch(new_model(device="cpu"), cp_group=init_device_mesh("cpu", (2, 2)).get_group(1))
    mesh = init_device_mesh("cpu", (4,))
    for unit in (*model.model.visual.blocks, *model.model.language_model.layers, model):
        fully_shard(unit, mesh=mesh)
    samples = read(model)
    plan = regroup.cut_packs(model, samples, SCATTERED[:3] if rank < 2 else SCATTERED[3:], most_samples=3, rescore=True)
    update(model, plan)
    common = regroup.cut_packs(
        model, samples, [[0], [1], [3], [4]] if rank < 2 else [[0], [3], [6], [7]], same_cuts=True
    )
    with pytest.raises(ValueError, match="no index twice"):
        regroup.cut_packs(model, samples, [[0, rank]])
    dist.barrier()
    whole = {name: 2 * parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
    return whole, [len(pack.rows) for pack in plan.packs], [pack.micro_batches for pack in common.packs]


@pytest.mark.slow
def test_ranks_with_unequal_packs_stay_in_step_under_fsdp2():
    results = run_ranks(4, _sharded_update)
    assert_same(results[0][0], stock_update(SCATTERED, "cpu"))
    assert results[3][1] == [1, 0, 0] and all(result[2] == [[0, 1], [2, 3]] for result in results)
