"""Every entry point builds the same pack from the same samples, and reads a group's prompt once."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vlkernels as vlk
from tests.support.models import completions, mixed_groups, new_model, padded_batch, prompt, video
from vlkernels.backends.transformers.reference import sample_inputs
from vlkernels.integrations import regroup
from vlkernels.layout.mask import Mask, spans_of
from vlkernels.packing import digests
from vlkernels.packing import prompt as prompts_module
from vlkernels.packing.prefix_tree import TokenSequence, share_prefixes
from vlkernels.packing.sample import pack_samples
from vlkernels.runtime.job import Job


def rows_of(prompts, groups):
    """Each sample as a trainer has it: all its ids, a mask of its completion, and the processor's output."""
    pairs = [(asked, ids) for asked, group in zip(prompts, groups, strict=True) for ids in group]
    return [(torch.cat([asked["input_ids"][0], ids]), torch.ones(len(ids)), asked) for asked, ids in pairs]


def test_every_entry_point_builds_the_same_pack(monkeypatch):
    model, requests, build = vlk.patch(new_model()), [], Job.__init__
    monkeypatch.setattr(Job, "__init__", lambda job, asked, *rest: requests.append(asked) or build(job, asked, *rest))
    prompts, groups = mixed_groups()
    (start,) = completions(20, seed=9)  # completions that start alike, and two that are equal
    groups = [[*groups[0], start, torch.cat([start, groups[0][0]]), groups[0][1]], *groups[1:]]
    whole = [sample_inputs(asked, ids) for asked, group in zip(prompts, groups, strict=True) for ids in group]
    masks = [torch.arange(len(ids)) >= len(ids) - len(marks) for ids, marks, _ in rows_of(prompts, groups)]
    store = regroup.SampleStore(model.config)
    joined = [store.read(*row) for row in rows_of(prompts, groups)]
    read = [store.prompt(asked) for asked in prompts]
    apart = [store.sample(one, ids) for one, group in zip(read, groups, strict=True) for ids in group]

    with torch.no_grad():
        vlk.completion_logprobs(model, prompts, groups)
        vlk.trajectory_logprobs(model, whole, masks)
        for samples in (joined, apart):
            (pack,) = regroup.cut_packs(model, samples, [range(len(samples))]).packs
            regroup.score(model, pack)
        model(**padded_batch(prompts, groups))

    first, *others = requests
    assert len(others) == 4
    for other in others:
        assert np.array_equal(other.pack.tokens, first.pack.tokens) and np.array_equal(other.pack.uses, first.pack.uses)
        assert np.array_equal(spans_of(other.pack.mask), spans_of(first.pack.mask))
        assert [clip.fingerprint for clip in other.pack.clips.clips] == [c.fingerprint for c in first.pack.clips.clips]
    for other in others[:-1]:  # the batch asks for logits
        assert np.array_equal(other.rows, first.rows) and np.array_equal(other.targets, first.targets)


@pytest.mark.parametrize("has_copies", [False, True])
def test_a_groups_prompt_is_digested_and_described_once_for_all_passes(has_copies, monkeypatch):
    model, calls = vlk.patch(new_model()), []
    for owner, name in ((digests.Digests, "of"), (prompts_module, "describe_tokens")):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, stock=stock, name=name: calls.append(name) or stock(*args))
    store, samples = regroup.SampleStore(model.config), []
    for index, (ids, mask, asked) in enumerate(rows_of([prompt(video())], [completions(3, 4, 5, 6)])):
        media = {name: value.clone() for name, value in asked.items()} if has_copies else asked
        samples.append(store.read(ids, mask * (index != 2), media, group="uid"))  # one is masked whole
    for _ in range(2):
        regroup.cut_packs(model, samples)
    assert len({sample.prompt for sample in samples}) == 1 and sorted(calls) == ["describe_tokens", "of"]


def test_a_wrong_group_id_changes_nothing():
    config, asked = (
        new_model(device="cpu").config,
        [prompt(video()), prompt(video(seed=1)), prompt(video(), text="Why?")],
    )
    rows, packs = rows_of(asked, [completions(3, 4)] * 3), []
    for group in (None, "one for all"):
        store = regroup.SampleStore(config)
        packs.append(pack_samples([store.read(*row, group=group) for row in rows], store.architecture).pack)
    assert np.array_equal(packs[0].tokens, packs[1].tokens) and len(packs[1].clips.clips) == 2


RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 3, 20])), max_size=3)


@given(st.lists(RUNS.filter(bool), min_size=3, max_size=3), st.lists(st.tuples(st.integers(0, 2), RUNS), max_size=7))
def test_each_token_of_a_prefix_tree_sees_exactly_its_own_past(heads, members):
    def tokens(runs):
        return np.array([[7, value] for value, length in runs for _ in range(length)], dtype=np.int64).reshape(-1, 2)

    heads = [tokens(runs) for runs in heads]
    sequences = [TokenSequence(heads[head], tokens(tail)) for head, tail in [(0, []), *members]]
    wholes = [np.concatenate([one.head, one.tail]) for one in sequences]
    tree, uncut = share_prefixes(sequences), share_prefixes([TokenSequence(one, one[:0]) for one in wholes])
    assert (tree.paths, tree.reaches) == (uncut.paths, uncut.reaches)

    spans, packed = spans_of(Mask([len(s) for s in tree.segments], tree.reaches, True)), np.concatenate(tree.segments)
    visible = np.zeros((tree.tokens, tree.tokens), dtype=bool)
    for k_start, k_stop, _, q_stop, _ in spans:
        for key in range(k_start, k_stop):
            visible[key:q_stop, key] = True
    for whole, path in zip(wholes, tree.paths, strict=True):
        rows = np.concatenate([np.arange(*spans[segment, :2]) for segment in path])
        assert np.array_equal(packed[rows], whole)
        assert all(np.array_equal(np.flatnonzero(visible[row]), rows[: at + 1]) for at, row in enumerate(rows))
    for before, member, common in zip(tree.order, tree.order[1:], tree.common[1:], strict=False):
        equal = [np.array_equal(a, b) for a, b in zip(wholes[before], wholes[member], strict=False)]
        assert common == [*equal, False].index(False)
