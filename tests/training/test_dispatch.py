import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from instruments.rank_loads import SCHEDULES, Step
from vlkernels.integrations.regroup import SampleStore
from vlkernels.models.small import small_model, small_processor
from vlkernels.training.balancing import PackLimits
from vlkernels.training.dispatching import RowInfo, assign_groups, dispatch, micro_batches_by_group, slowest_ranks
from vlkernels.training.payloads import MediaPayloads


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 9)), max_size=30), st.integers(1, 25))
def test_a_micro_batch_fits_and_has_whole_groups_or_a_part_of_one(rows, capacity):
    groups, sizes = [group for group, _ in rows], [size for _, size in rows]
    batches = micro_batches_by_group(groups, sizes, capacity)
    assert sorted(row for batch in batches for row in batch) == list(range(len(rows)))
    for batch in batches:
        assert len(batch) == 1 or sum(sizes[row] for row in batch) <= capacity
        present = {groups[row] for row in batch}
        assert len(present) == 1 or len(batch) == sum(map(groups.count, present))


@pytest.mark.parametrize(
    ("groups", "wanted"), [("aaaabbbb", [[0, 1, 2, 3], [4, 5, 6, 7]]), ("ababcc", [[0, 2, 1, 3], [4, 5]])]
)
def test_micro_batches_are_as_full_as_the_groups_allow(groups, wanted):
    assert micro_batches_by_group(groups, [1] * len(groups), 4) == wanted


@given(st.lists(st.integers(0, 3), min_size=24, max_size=24), st.sampled_from([1, 2, 3]), st.booleans())
def test_dispatch_keeps_each_row_in_its_step_and_its_micro_batch(groups, ranks, keeps):
    batch = [RowInfo(row % 2, group, 9, 10, row % 12 if keeps else None) for row, group in enumerate(groups)]
    by_rank = dispatch(batch, ranks, equal_rows=True)
    assert sorted(row for rows in by_rank for row in rows) == list(range(24))
    for rows in by_rank:
        assert [batch[row].step for row in rows] == [0] * (12 // ranks) + [1] * (12 // ranks)
        assert not keeps or all((row + 12) % 24 in rows for row in rows)


def test_a_payload_has_each_distinct_clip_once_and_reads_as_before():
    config = small_model(small_processor(), 64).config
    span = [config.vision_start_token_id, *[config.image_token_id] * 4, config.vision_end_token_id]
    ids, first, store, payloads = (
        torch.tensor([*span, *span, 1]),
        torch.randn(16, 1536),
        SampleStore(config),
        MediaPayloads(),
    )
    media = [
        {"pixel_values": torch.cat([first, torch.randn(16, 1536)]), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
        for _ in range(3)
    ]
    sent = pickle.dumps([payloads.media_of(store.read(ids, [1], one)) for one in media])
    assert 4 * first.nbytes < len(sent) < 4.1 * first.nbytes
    for arrived, one in zip(pickle.loads(sent), media, strict=True):
        clips = SampleStore(config).read(ids, [1], arrived).images
        assert torch.equal(torch.cat([clip.pixels for clip in clips]), one["pixel_values"])


@pytest.mark.parametrize("sums_rows", [True, False])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("prompt", "completion"), [(100, 8000), (2000, 2000)])
def test_the_slowest_rank_has_no_more_tokens_than_under_the_trainers_own_balancing(
    prompt, completion, schedule, sums_rows
):
    assert Step(prompt, completion, 1, schedule, by_tokens=True, sums_rows=sums_rows, ranks=4).ratio() <= 1.02


def test_a_pipeline_of_single_rows_is_no_faster_than_ours():
    assert Step(100, 4000, 1, "pipeline of 4", by_tokens=False, ranks=2).ratio() <= 1.02


@pytest.mark.parametrize("equal_rows", [True, False])
def test_groups_are_split_for_long_completions_and_stay_whole_for_long_prompts(equal_rows):
    def pieces(prompt, completion):
        groups, prompts, lengths = Step(prompt, completion, 1).lengths()
        return sum(len(set(groups[rows])) for rows in assign_groups(groups, prompts, lengths, 8, equal_rows))

    assert pieces(43_000, 124) == 8 < pieces(150, 4000)


def test_a_group_that_needs_several_packs_counts_its_prompt_in_each():
    groups, prompts = [0] * 4 + [1] * 4 + [2] * 4, [900] * 4 + [100] * 8
    batch = [RowInfo(0, group, prompt, prompt + 500) for group, prompt in zip(groups, prompts, strict=True)]
    whole = [[0, 1, 2, 3], [*range(4, 12)]]
    assert slowest_ranks(batch, whole, PackLimits()) == [(4200, 5600)]
    assert slowest_ranks(batch, whole, PackLimits(max_tokens=1400)) == [(5600, 5600)]
    limits = PackLimits(max_tokens=1400)
    assert slowest_ranks(batch, dispatch(batch, 2, limits=limits), limits)[0][0] < 5600
