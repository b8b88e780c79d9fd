"""Context parallelism on a single device, so that one GPU reaches the ring's kernels and NCCL."""

import pytest
import torch

import vlkernels as vlk
from tests.support.attention import DEVICE, Case, dense_results, random_inputs, with_gradients
from tests.support.one_device import play_ranks
from tests.support.processes import run_python
from vlkernels.distributed.attention import ShardedAttention

ON_GPU = DEVICE == "cuda"
GROUP = Case("shared_prefix", [(9001, [124, 97, 1, 37]) if ON_GPU else (70, [9, 1, 5])])


@pytest.mark.parametrize("backend", ["auto", "triton", "cudnn"] if ON_GPU else ["auto", "triton"])
@pytest.mark.parametrize(("ranks", "team_size"), [(3, 1), (4, 2), (2, 2)], ids=["ring", "hybrid", "all-to-all"])
def test_all_ranks_in_turn(ranks, team_size, backend):
    inputs, partition = random_inputs(len(GROUP.mask), 2, 1, 128, torch.bfloat16), vlk.partition(GROUP.mask, ranks)

    def rank(peers):
        attend, mine = ShardedAttention(partition, peers, team_size, inputs[0].device), partition.indices(peers.rank)
        return with_gradients(lambda *qkv: attend(*qkv, 128**-0.5, backend), *(x[mine] for x in inputs))

    order = torch.cat([partition.indices(rank) for rank in range(ranks)]).argsort()
    joined = [torch.cat(shards)[order] for shards in zip(*play_ranks(ranks, rank), strict=True)]
    for ours, plain, exact in zip(
        joined, dense_results(GROUP, inputs, torch.bfloat16), dense_results(GROUP, inputs), strict=True
    ):
        assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max()


@pytest.mark.slow
def test_one_rank_of_a_device_mesh_under_fsdp2():
    """As the docs start a run. On a GPU this is NCCL, in a group that names no backend."""
    output = run_python(
        """
        import torch, torch.distributed as dist, vlkernels as vlk
        from torch.distributed.fsdp import fully_shard
        from tests.support.attention import DEVICE, random_inputs
        from tests.support.models import completions, new_model, prompt, stock_group_logprobs, video

        torch.backends.cudnn.allow_tf32 = False
        mesh = dist.device_mesh.init_device_mesh(DEVICE, (1,))
        mask, (q, k, v, _) = vlk.Mask.causal([40]), random_inputs(40)
        ringed = vlk.ring_attention(q, k, v, vlk.partition(mask, 1), mesh)
        torch.testing.assert_close(ringed, vlk.attention(q, k, v, mask))
        batch = [prompt(video(2))], [completions(3, 4)]
        model = vlk.patch(new_model(), mesh)
        for module in (*model.model.language_model.layers, model):
            fully_shard(module, mesh=mesh)
        logprobs = vlk.completion_logprobs(model, *batch)
        logprobs.sum().backward()
        print((logprobs - stock_group_logprobs(new_model(), *batch)).abs().max().item())
        dist.destroy_process_group()
        """,
        RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0", NCCL_SOCKET_IFNAME="lo",
    )  # fmt: skip
    assert float(output.split()[-1]) < 1e-4
