"""Context-parallel attention on a ragged pack, both directions: two single-threaded CPU ranks, or every GPU."""

from contextlib import ExitStack
from functools import partial
from itertools import accumulate

import torch
import torch.distributed as dist

import vlkernels as vlk
from benchmarks.timing.peers import Unavailable, require
from benchmarks.timing.rank_pool import rank_pool


def _results(attend, qkv):
    qkv = [x.detach().requires_grad_() for x in qkv]
    out = attend(*qkv)
    return out.detach(), *torch.autograd.grad(out, qkv, qkv[0].detach())


def attention_work(name, lengths, heads, kv_heads, device):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    partition = vlk.partition(vlk.Mask.causal(lengths), ranks)
    mine, dtype = partition.indices(rank), torch.bfloat16 if device.type == "cuda" else torch.float32
    generator = torch.Generator().manual_seed(0)
    whole = [
        torch.randn(sum(lengths), n, 128, generator=generator).to(device, dtype) for n in (heads, kv_heads, kv_heads)
    ]
    attend = partial(vlk.ring_attention, partition=partition, all_to_all=ranks if name == "vlkernels all-to-all" else 1)
    if name == "ring-flash-attention":
        function = require("ring_flash_attn", torch.empty(0, device=device)).zigzag_ring_flash_attn_varlen_func
        local = [2 * -(-length // (2 * ranks)) for length in lengths]  # it needs lengths padded to twice the ranks
        bounds = torch.tensor([0, *accumulate(local)], dtype=torch.int32, device=device)
        tokens, attend = sum(local), partial(function, cu_seqlens=bounds, max_seqlen=max(local), causal=True)
        qkv = [x.new_empty(tokens, *x.shape[1:]).normal_() for x in whole]
    else:
        qkv = [x[mine] for x in whole]
        expected = _results(partial(vlk.attention, mask=partition.mask, backend="torch"), whole)
        for ours, theirs in zip(_results(attend, qkv), expected, strict=True):
            assert (ours - theirs[mine]).norm() <= (2e-2 if device.type == "cuda" else 1e-5) * theirs[mine].norm()
    return partial(_results, attend, qkv)


def test_ring(compare, sized):
    lengths = sized(smoke=[301, 7], cpu=[9001, 4503, 2002, 701, 31], gpu=[42_610, 21_305, 7608, 124])
    heads = sized(smoke=(4, 2), cpu=(4, 2), gpu=(32, 8))
    ranks = 2 ** (min(torch.cuda.device_count(), 8).bit_length() - 1) if torch.cuda.is_available() else 2

    with ExitStack() as stack:

        def prepare(name):
            if ranks == 1:
                raise Unavailable("needs several GPUs")
            pool = rank_pool(1 if name == "one rank" else ranks, partial(attention_work, name, lengths, *heads))
            return stack.enter_context(pool)

        names = ["vlkernels ring", "vlkernels all-to-all", "ring-flash-attention", "one rank"]
        entries = {name: partial(prepare, name) for name in names}
        compare(f"ring, {sum(lengths):,} tokens, {ranks} ranks", entries, "one rank", rounds=15)
