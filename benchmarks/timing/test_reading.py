"""Reading and packing one group of the reference workload, by each entry point. No model runs."""

from functools import partial
from warnings import warn

import numpy as np
import pytest
import torch

from instruments.reference_workload import config_8b, reference_group
from vlkernels.integrations.regroup import SampleStore
from vlkernels.models import architecture_of
from vlkernels.packing.arguments import read_completions
from vlkernels.packing.frames import Frames
from vlkernels.packing.sample import pack_samples
from vlkernels.training.prefixes import Prefixes


@pytest.mark.parametrize("pixels", ["uint8 frames", "no pixels"])
def test_read_and_pack(pixels, compare, sized):
    """The digest of the frames is most of the time, so the second case shows the work on the ids alone."""
    frames, architecture = sized(smoke=2, cpu=180, gpu=180), architecture_of(config_8b())
    group = reference_group(frames, "meta")
    prompt, completions = dict(group.prompt), [ids.cpu() for ids in group.completions]
    if pixels == "uint8 frames":
        video = torch.randint(256, (frames, 3, 512, 928), dtype=torch.uint8)
        prompt["pixel_values_videos"] = Frames.of(video, [0.5] * 3, [0.5] * 3)
    rows = [(torch.cat([prompt["input_ids"][0], ids]), torch.ones_like(ids)) for ids in completions]

    def by_completion_logprobs():
        return pack_samples(read_completions([prompt], [completions], architecture, warn), architecture)

    def by_a_trainer(read):
        samples = read(SampleStore(architecture))
        Prefixes(samples, architecture, None)  # as `cut_packs` does, to decide on the packs
        return pack_samples(samples, architecture)

    def joined(store):
        return [store.read(ids, mask, prompt, group=0) for ids, mask in rows]

    def apart(store):
        shared = store.prompt(prompt)
        return [store.sample(shared, ids) for ids in completions]

    def checked(work):
        assert np.array_equal(work().pack.tokens, by_completion_logprobs().pack.tokens)
        return work

    entries = {
        "a trainer's whole sequences": partial(checked, partial(by_a_trainer, joined)),
        "a trainer's prompt and completions": partial(checked, partial(by_a_trainer, apart)),
        "completion_logprobs": lambda: by_completion_logprobs,
    }
    case = f"read and pack {len(rows)} samples of a {prompt['input_ids'].numel():,}-token prompt, {pixels}"
    compare(case, entries, "completion_logprobs", rounds=15)
