"""`ring_attention` on real ranks against a dense float64 softmax."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import vlkernels as vlk
from tests.support.attention import Case, assert_all_close, dense_results, our_results, random_inputs, with_gradients
from tests.support.nccl_rules import Call, check_nccl_rules
from tests.support.ranks import recorder, run_ranks

GROUP = Case("shared_prefix", [(101, [17, 0, 1, 30]), (5, []), (0, [4])])
CASES = [
    GROUP,
    Case("causal", [7, 0, 90, 1]),
    Case("bidirectional", [31, 31, 2]),
    Case("causal", [2]),
    Case("causal", []),
]


def inputs_for(case, **options):
    return random_inputs(len(case.mask), **{"heads": 8, "kv_heads": 2, "dim": 16, "device": "cpu"} | options)


def sharded_results(case, inputs, group=None, wrap=lambda function: function, **options):
    """This rank's rows, and the output and gradients at them."""
    partition = vlk.partition(case.mask, dist.get_world_size(group))
    mine = partition.indices(dist.get_rank(group))
    function = wrap(lambda *qkv: vlk.ring_attention(*qkv, partition, group, **options))
    return mine, with_gradients(function, *(x[mine] for x in inputs))


def assert_exact(case, inputs, **options):
    mine, results = sharded_results(case, inputs, **options)
    assert_all_close(results, [x[mine] for x in dense_results(case, inputs)])


def every_mask_and_strategy(rank, ulysses_sizes):
    for case in CASES:
        for size in (None, *ulysses_sizes):
            assert_exact(case, inputs_for(case), all_to_all=size)


@pytest.mark.parametrize(
    ("world_size", "ulysses_sizes"), [(1, [1]), (2, [1, 2]), (3, [1]), (4, [1, 2, 4]), (8, [1, 2, 4, 8])]
)
def test_matches_float64(world_size, ulysses_sizes):
    run_ranks(world_size, every_mask_and_strategy, ulysses_sizes)


def on_triton(rank, ulysses_size):
    for case, dim in ((GROUP, 16), (Case("causal", [40, 1]), 72), (Case("causal", [2]), 16)):
        assert_exact(case, inputs_for(case, heads=2, kv_heads=1, dim=dim), backend="triton", all_to_all=ulysses_size)


@pytest.mark.parametrize(("world_size", "ulysses_size"), [(3, 1), (4, 2)])
def test_on_the_triton_kernels(world_size, ulysses_size):
    run_ranks(world_size, on_triton, ulysses_size)


def checkpointed_in_subgroups(rank):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    for reentrant in (False, True):
        for size in (1, 2):
            case = CASES[rank % 2]
            inputs, partition = inputs_for(case), vlk.partition(case.mask, 2)
            mine = partition.indices(rank // 2)
            qkv = [x[mine].requires_grad_() for x in inputs[:3]]
            attend = lambda *x, p=partition, s=size: vlk.ring_attention(*x, p, groups[rank % 2], all_to_all=s)  # noqa: E731
            out = checkpoint(attend, *qkv, use_reentrant=reentrant)
            out.backward(inputs[3][mine])
            assert_all_close([out, *(x.grad for x in qkv)], [x[mine] for x in dense_results(case, inputs)])


def test_subgroups_under_checkpointing():
    run_ranks(4, checkpointed_in_subgroups)


LONG = Case("shared_prefix", [(900, [40] * 4)])


def in_bfloat16(rank, ulysses_size):
    return sharded_results(LONG, inputs_for(LONG, dim=64, dtype=torch.bfloat16), all_to_all=ulysses_size)


@pytest.mark.parametrize("ulysses_size", [1, 4])
def test_bfloat16_error_does_not_grow_with_the_ring(ulysses_size):
    inputs = inputs_for(LONG, dim=64, dtype=torch.bfloat16)
    rows, shards = zip(*run_ranks(8, in_bfloat16, ulysses_size), strict=True)
    for index, (exact, alone) in enumerate(zip(dense_results(LONG, inputs), our_results(LONG, inputs), strict=True)):
        spread = torch.cat([shard[index] for shard in shards]) - exact[torch.cat(rows)]
        assert spread.norm() <= 1.5 * (alone - exact).norm()


def traffic(rank):
    case = Case("causal", [60])
    sharded_results(case, inputs_for(case, dtype=torch.bfloat16), all_to_all=1)
    sent = [message[2:4] for call in recorder().calls for message in call.messages if message[0] == rank]
    order = list(recorder().order)
    recorder().order.clear()
    apart = Case("causal", [1] * 9)
    sharded_results(apart, inputs_for(apart), all_to_all=1)
    return sent, order, recorder().order.count("compute")


def test_only_kv_heads_travel_and_ahead_of_the_compute():
    block, gradient = (2 * 20 * 2 * 16, "torch.bfloat16"), (2 * 20 * 2 * 16, "torch.float32")
    for sent, order, computed_when_nothing_is_shared in run_ranks(3, traffic):
        assert sent == [block, block, block, gradient, block, gradient, gradient]
        assert " ".join(order) == "post compute post compute compute post compute post post compute post compute post"
        assert computed_when_nothing_is_shared == 2


def across_two_nodes(rank):
    os.environ["GROUP_RANK"] = str(rank // 2)
    assert_exact(GROUP, inputs_for(GROUP, heads=4, kv_heads=4))
    return {message[1] for call in recorder().calls for message in call.messages if message[0] == rank}


def test_default_keeps_all_to_all_inside_a_node():
    assert run_ranks(4, across_two_nodes) == [{1, 2}, {0, 3}, {3, 0}, {2, 1}]


def one_rank_goes_wrong(rank):
    partition = vlk.partition(GROUP.mask, 3)
    q, k, v, _ = (x[partition.indices(rank)] for x in inputs_for(GROUP))
    good = {"q": q, "k": k, "v": v, "partition": partition}
    for mistake, message in [
        ({"q": q[1:], "k": k[1:], "v": v[1:]}, r"partition.indices\(1\)"),
        ({"partition": vlk.partition(GROUP.mask, 2)}, "over 2 ranks, but the group has 3"),
        ({"partition": vlk.partition(vlk.Mask.causal([len(GROUP.mask)]), 3)}, "different masks"),
        ({"v": v.half()}, "one dtype"),
        ({"q": q[:, :4]}, "different heads"),
        ({"q": q.clone().requires_grad_()}, "different needs for gradients"),
        ({"all_to_all": 3}, r"use one of \[1\]"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            vlk.ring_attention(**good | (mistake if rank == 1 else {}))
    assert_exact(GROUP, inputs_for(GROUP))


def test_a_mistake_on_one_rank_raises_on_all_and_the_group_lives_on():
    run_ranks(3, one_rank_goes_wrong)


def killed_before_backward(rank):
    partition = vlk.partition(GROUP.mask, 4)
    out = vlk.ring_attention(
        *(x[partition.indices(rank)].requires_grad_() for x in inputs_for(GROUP)[:3]), partition, all_to_all=1
    )
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        out.sum().backward()
    return "raised"


def test_the_others_raise_when_a_rank_is_killed():
    assert run_ranks(4, killed_before_backward, check=False) == ["raised", "raised", None, "raised"]


def test_one_process_needs_no_group():
    inputs, partition = inputs_for(GROUP), vlk.partition(GROUP.mask, 1)
    assert_all_close(
        with_gradients(lambda *qkv: vlk.ring_attention(*qkv, partition), *inputs), dense_results(GROUP, inputs)
    )
    with pytest.raises(ValueError, match="torchrun"):
        vlk.ring_attention(*inputs[:3], vlk.partition(GROUP.mask, 2))


def planted(rank, fault):
    """gloo completes each of these."""
    dist.barrier()
    peer, tensor = 1 - rank, torch.zeros(4)

    def batch(*operations):
        return dist.batch_isend_irecv([dist.P2POp(op, x, peer, tag=7 * (fault == "tag")) for op, x in operations])

    if fault == "outside a batch":
        requests = [dist.isend(tensor, peer), dist.irecv(tensor.clone(), peer)]
    elif fault == "hang":
        requests = batch((dist.isend, tensor)) + batch((dist.irecv, tensor.clone()))
    else:
        requests = batch((dist.isend, tensor), (dist.irecv, tensor.int() if fault == "differs" else tensor.clone()))
    for request in requests:
        request.wait()


@pytest.mark.parametrize("fault", ["outside a batch", "hang", "differs", "tag"])
def test_the_rule_check_catches_planted_faults(fault):
    with pytest.raises(AssertionError, match=f"(NCCL would|rank 0 .*|a message) {fault}"):
        run_ranks(2, planted, fault)


def test_the_rule_check_catches_reordered_empty_and_first_calls():
    gather, reduce = Call((0, 1), "allgather_", [(4, "f")]), Call((0, 1), "allreduce_", [(4, "f")])
    with pytest.raises(AssertionError, match="hang"):
        check_nccl_rules([[gather, reduce], [reduce, gather]])
    with pytest.raises(AssertionError, match="empty"):
        check_nccl_rules([[Call((0, 1), "batch", messages=[(0, 1, 0, "f", 0)])]] * 2)
    pair = Call((0, 1, 2), "batch", messages=[(0, 1, 4, "f", 0)])
    with pytest.raises(AssertionError, match="hang"):
        check_nccl_rules([[pair], [pair], []])
