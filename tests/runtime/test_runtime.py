"""The runtime's seam under tensor, sequence and context parallelism, through a driver of a few lines."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.models import assert_same, completions, mixed_groups, new_model, weighted_sum
from tests.support.ranks import run_ranks
from vlkernels.distributed.communicator import Communicator, gather_for_one_loss, gather_rows
from vlkernels.distributed.parallelism import Parallelism
from vlkernels.integrations.hf import chunked_tower
from vlkernels.models import architecture_of
from vlkernels.packing.clips import read_media
from vlkernels.packing.prompt import Prompt
from vlkernels.packing.sample import Sample, pack_samples
from vlkernels.runtime.job import Job, Request
from vlkernels.runtime.planning import plan_job
from vlkernels.runtime.settings import Settings


def samples_of(architecture):
    for prompt, group in zip(*mixed_groups(), strict=True):
        shared = Prompt(prompt["input_ids"][0].numpy(), None, *read_media(prompt, architecture.geometry))
        yield from (Sample.of_completion(shared, tail.numpy()) for tail in group)


def drive(parallelism):
    """An embedding, one attention whose heads are the hidden states, DeepStack and a head, split as Megatron would."""
    model, settings = new_model(device="cpu"), Settings(vision_chunk=48)
    architecture = replace(architecture_of(model.config), heads=4, kv_heads=4)
    visual, table, weight = model.model.visual, model.get_input_embeddings(), model.lm_head.weight
    tp, size, rank, sliced = parallelism.tp, parallelism.tp_size, parallelism.tp_rank, parallelism.sequence_parallel

    def build():
        packed = pack_samples(
            list(samples_of(architecture)), architecture, parallelism.size, parallelism.token_multiple
        )
        request = Request(packed.pack, packed.predictors, packed.targets, 0.7, entropy=True)
        return Job(request, architecture, parallelism, settings, torch.device("cpu"), visual)

    def enter(rows):
        """Whole rows in, for work that the ranks split."""
        if sliced:
            return gather_rows(rows, [len(rows)] * size, tp)
        return gather_rows(rows[: len(rows) * (rank == 0)], [len(rows)] + [0] * (size - 1), tp) if tp else rows

    def leave(heads):
        """[rows, this rank's heads] -> [held, all heads]"""
        if tp is None:
            return heads
        whole = (gather_rows if sliced else gather_for_one_loss)(heads.T, [heads.shape[1]] * size, tp).T
        return whole.chunk(size)[rank] if sliced else whole

    def everywhere(rows):
        """Without sequence parallelism, rows that all ranks hold get their whole gradient on each."""
        if tp and not sliced:
            rows = rows.view_as(rows)
            rows.register_hook(lambda grad: gather_for_one_loss(grad[None], [1] * size, tp).sum(0))
        return rows

    job = plan_job(build, parallelism)
    features = job.encode(chunked_tower(visual, settings))
    hidden = job.embed(lambda ids: table(ids[0].chunk(size)[rank] if sliced else ids[0]), features)
    x = enter(everywhere(hidden)).chunk(size, 1)[rank].unflatten(1, (-1, 16))
    q = x * job.positions.sum(0).cos()[:, None, None]
    hidden = job.add_deepstack(hidden + leave(job.attend(q, x, x, 0.25, 0).flatten(1)), features[1])
    head = partial(nn.functional.linear, weight=weight.chunk(size)[rank])
    scores = job.score(lambda rows: head(enter(everywhere(rows))), job.select(hidden), model.lm_head)
    weighted_sum(scores).backward()
    gradients = {"tower": visual.patch_embed.proj.weight.grad, "head": weight.grad}
    return scores.detach(), gradients | {"embedding": table.weight.grad / (1 if sliced else size)}


def _on_a_rank(rank, sequence_parallel):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "tp"))
    groups = Communicator(mesh["cp"]), Communicator(mesh["tp"]), Communicator(None)
    return drive(Parallelism(*groups, sequence_parallel, summed_gradients=True))


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_two_by_two_ranks_give_one_ranks_scores_and_gradients(sequence_parallel):
    scores, gradients = drive(Parallelism())
    ranks = run_ranks(4, _on_a_rank, sequence_parallel)
    for theirs, _ in ranks:
        assert_same({"scores": theirs}, {"scores": scores})
    assert_same({name: sum(theirs[name] for _, theirs in ranks) for name in gradients}, gradients)


def test_a_pack_knows_each_segments_parent():
    root, branch, first, second, third, other = (ids.numpy() for ids in completions(20, 18, 3, 4, 5, 6))
    paths = [root, branch, first], [root, third], [root, branch, second], [other]
    samples = [Sample(Prompt(np.concatenate(path))) for path in paths]
    pack = pack_samples(samples, architecture_of(new_model(device="cpu").config)).pack
    assert np.diff(pack.segments).ravel().tolist() == [20, 18, 3, 4, 5, 6]
    assert pack.parents.tolist() == [-1, 0, 1, 1, 0, -1]
