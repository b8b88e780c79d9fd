"""What every trainer's reader of rows must do with a vision span that comes without pixels."""

import pytest
import torch

from vlkernels.integrations.regroup import SampleStore
from vlkernels.models.small import small_model, small_processor
from vlkernels.packing.sample import pack_samples


def assert_only_a_sampled_span_is_text(read):
    """`read(store, ids, mask)` makes a sample as the trainer does. The row's first three tokens are its prompt."""
    config = small_model(small_processor(), 64).config
    store = SampleStore(config)
    span = [config.vision_start_token_id, *[config.image_token_id] * 4, config.vision_end_token_id]
    ids = torch.tensor([1, 2, 3, 4, 5, *span, 6, 7])

    def packed(is_sampled):
        mask = torch.tensor([0, 0, 0, 1, 1, *[int(is_sampled)] * len(span), 1, 1])
        return pack_samples([sample := read(store, ids, mask)], store.architecture, 1, noun="row"), sample

    as_text, sample = packed(is_sampled=True)
    assert sample.scored.tolist() == list(range(3, len(ids))) and not as_text.pack.clips.clips
    with pytest.raises(ValueError, match=r"vision span.* without pixels|4 image placeholders, but no image pixels"):
        packed(is_sampled=False)
