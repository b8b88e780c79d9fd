import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vlkernels.integrations.regroup import SampleStore
from vlkernels.models.small import small_model, small_processor
from vlkernels.training.dispatching import RowInfo, dispatch, micro_batches_by_group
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
