"""One layer's attention in a decoding step of the 8B or Qwen3.5-9B, on vLLM's layout. A CPU runs a shorter prompt."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.timing.peers import require
from benchmarks.timing.results import DEVICE
from vlkernels.memory.sampling import PAGE_SIZE
from vlkernels.ops.decode import decode_attention
from vlkernels.ops.decode.plan import DecodePlanner, group_table

NEW_TOKENS, LAYERS = 62, 36
HEADS = {128: (32, 8), 256: (16, 4)}  # by head size, with the KV heads


class Step:
    def __init__(self, groups, samples, prompt, dim=128):
        self.heads, self.scale = HEADS[dim], dim**-0.5
        one = group_table(prompt, samples, NEW_TOKENS, PAGE_SIZE, DEVICE)
        pages, dtype = int(one.max()) + 1, torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
        self.table, self.length = torch.cat([one + group * pages for group in range(groups)]), prompt + NEW_TOKENS
        self.lengths = self.table.new_full((len(self.table),), self.length)
        self.q = torch.randn(len(self.table), self.heads[0], dim, dtype=dtype, device=DEVICE)
        cache = torch.randn(groups * pages, PAGE_SIZE, self.heads[1], 2 * dim, dtype=dtype, device=DEVICE)
        self.k, self.v = cache.chunk(2, dim=-1)

    def planning(self):
        return partial(DecodePlanner.of(*self.heads, PAGE_SIZE, DEVICE).plan, self.table, self.lengths, "auto")

    def ours(self):
        return partial(decode_attention, self.q, self.k, self.v, self.planning()(), self.scale, "auto")

    def sdpa(self):
        """As Transformers decodes, with a copy of the prompt's KV for each sample."""
        k, v = (x[self.table].flatten(1, 2)[:, : self.length].transpose(1, 2).contiguous() for x in (self.k, self.v))
        return lambda: scaled_dot_product_attention(self.q[:, :, None], k, v, enable_gqa=True)[:, :, 0]

    def vllm(self):
        """The call that vLLM's FLASH_ATTN back end makes, in the version that it picks for this GPU."""
        library = require("vllm.v1.attention.backends.fa_utils", self.q)
        return partial(
            library.flash_attn_varlen_func,
            q=self.q,
            k=self.k,
            v=self.v,
            cu_seqlens_q=torch.arange(len(self.q) + 1, dtype=torch.int32, device=DEVICE),
            max_seqlen_q=1,
            seqused_k=self.lengths,
            max_seqlen_k=self.length,
            softmax_scale=self.scale,
            causal=True,
            block_table=self.table,
            fa_version=library.get_flash_attn_version(),
        )


def as_an_engine_runs_it(call, expected):
    """On a GPU, all the layers' calls in one CUDA graph, since a launch from Python takes longer than the kernel."""
    torch.testing.assert_close(call(), expected, atol=0.03 * expected.abs().max().item(), rtol=0)
    if DEVICE.type != "cuda":
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(LAYERS):
            call()
    return lambda call=call: graph.replay()  # the graph holds only addresses, and `call` the tensors that are there


@pytest.mark.parametrize(("groups", "samples", "dim"), [(1, 16, 128), (2, 16, 128), (16, 1, 128), (1, 16, 256)])
def test_decode(groups, samples, dim, compare, sized):
    prompt = sized(smoke=40, cpu=2000, gpu=42_610)
    step = Step(groups, samples, prompt, dim)
    expected = step.ours()()
    entries = {
        name: lambda prepare=prepare: as_an_engine_runs_it(prepare(), expected)
        for name, prepare in (("vlkernels", step.ours), ("vLLM FLASH_ATTN", step.vllm), ("SDPA", step.sdpa))
    }
    layers = LAYERS if DEVICE.type == "cuda" else 1
    case = f"decode, {groups} x {samples} samples, {prompt:,} prompt tokens, head size {dim}, {layers} layers"
    compare(case, entries, "vLLM FLASH_ATTN" if layers > 1 else "SDPA")


def test_plan(compare, sized):
    prompt = sized(smoke=40, cpu=2000, gpu=42_610)
    compare(
        f"decode plan, once a step, 2 x 16 samples, {prompt:,} prompt tokens",
        {"vlkernels": Step(2, 16, prompt).planning},
    )
