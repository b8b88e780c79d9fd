"""The shared-prompt decode op against a dense float64 softmax, and its plan against the pages themselves."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from triton.runtime.interpreter import InterpreterBuilder

from instruments.counts import decode_bytes
from tests.support.attention import DEVICE, dense_attention
from vlkernels.doctor.cases import decode_case
from vlkernels.ops.decode import decode_attention
from vlkernels.ops.decode.plan import DecodePlanner

PAGE = 16


@dataclass
class Batch:
    table: torch.Tensor
    lengths: torch.Tensor

    @classmethod
    def of(cls, *requests):
        """A request is the (name, pages) runs that it shares, and then its number of own keys."""
        numbers, rows, lengths = {}, [], []
        for index, (*runs, own) in enumerate(requests):
            pages = [(name, page) for name, count in (*runs, (index, -(-own // PAGE))) for page in range(count)]
            rows.append([numbers.setdefault(page, len(numbers)) for page in pages])
            lengths.append(sum(count for _, count in runs) * PAGE + own)
        shuffled = torch.randperm(len(numbers) + 1, generator=torch.Generator().manual_seed(0))
        # The unused entries are equal in all rows, and name a page that does not exist.
        table = pad_sequence([shuffled[[*row, -1]] for row in rows], batch_first=True, padding_value=10**6)
        return cls(table.int().to(DEVICE), torch.tensor(lengths, dtype=torch.int32, device=DEVICE))

    def slots(self, request):
        position = torch.arange(self.lengths[request], device=DEVICE)
        return self.table[request, position // PAGE].long(), position % PAGE

    def inputs(self, heads, kv_heads, dim, dtype=torch.float32):
        """q, k and v. Every slot that no request has written holds NaN."""
        pages = int(self.table[self.table < 10**6].max()) + 1
        cache = torch.full((pages, kv_heads, PAGE, 2 * dim), torch.nan, device=DEVICE).transpose(1, 2)
        for request, length in enumerate(self.lengths.tolist()):
            cache[self.slots(request)] = torch.randn(length, kv_heads, 2 * dim, device=DEVICE)
        q = torch.randn(len(self.lengths), heads + 1, dim, device=DEVICE).to(dtype)[:, :heads]
        return q, *cache.to(dtype).chunk(2, dim=-1)

    def dense(self, q, k, v, dtype=torch.float64):
        def one(request):
            keys, values = (x[self.slots(request)].to(dtype) for x in (k, v))
            return dense_attention(q[request, None].to(dtype), keys, values, torch.ones(1, len(keys), dtype=torch.bool))

        return torch.cat([one(request) for request in range(len(q))])

    def ours(self, q, k, v, backend, members=16):
        plan = DecodePlanner(PAGE, members, splits=5).plan(self.table, self.lengths, backend)
        return decode_attention(q, k, v, plan, q.shape[2] ** -0.5, backend)


SYSTEM, VIDEO, OTHER = ("system", 1), ("video", 37), ("other", 5)
# Two groups in no order, a long and a short request on their own, one with no key of its own, and padding.
MIXED = [
    (SYSTEM, VIDEO, 3), (SYSTEM, OTHER, 17), (SYSTEM, VIDEO, 70), (300,), (SYSTEM, OTHER, 16), (1,),
    (SYSTEM, VIDEO, 0), (0,),
]  # fmt: skip


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "members"), [(8, 2, 128, 16), (5, 1, 72, 2)])
def test_groups_and_unshared_requests_in_one_batch(backend, heads, kv_heads, dim, members):
    batch = Batch.of(*MIXED)
    inputs = batch.inputs(heads, kv_heads, dim)
    torch.testing.assert_close(batch.ours(*inputs, backend, members).double(), batch.dense(*inputs), atol=2e-5, rtol=0)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dim", [128, 256])
def test_bfloat16_is_within_twice_pytorchs_error(backend, dim):
    batch = Batch.of(*[(VIDEO, 9)] * 3)
    inputs = batch.inputs(8, 1, dim, torch.bfloat16)
    exact = batch.dense(*inputs)
    assert (batch.ours(*inputs, backend) - exact).abs().max() <= 2 * (
        batch.dense(*inputs, torch.bfloat16) - exact
    ).abs().max()


def test_more_parts_than_the_merge_takes_at_once():
    batch = Batch.of(*[(("video", 280), 1)] * 2)
    inputs, plan = batch.inputs(2, 1, 16), DecodePlanner(PAGE, 2, splits=20).plan(batch.table, batch.lengths, "triton")
    assert plan.parts[:, 1].tolist() == [19, 19]
    out = decode_attention(*inputs, plan, 0.25, "triton")
    torch.testing.assert_close(out.double(), batch.dense(*inputs), atol=2e-5, rtol=0)


def test_a_samples_own_keys_do_not_reach_its_siblings():
    batch = Batch.of(*[(OTHER, 5)] * 3)
    q, k, v = batch.inputs(4, 1, 32)
    before = batch.ours(q, k, v, "triton")
    v[batch.table[1, 5]] = torch.nan
    after = batch.ours(q, k, v, "triton")
    assert torch.equal(after[::2], before[::2])
    assert after[1].isnan().all()


def test_each_request_shares_its_video_and_not_just_the_system_prompt():
    batch = Batch.of(*MIXED)
    for backend in ("torch", "triton"):
        plan = DecodePlanner(PAGE, 16, 5).plan(batch.table, batch.lengths, backend)
        assert (plan.shared // PAGE).tolist() == [38, 6, 38, 0, 6, 0, 38, 0]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.text("ab", max_size=3), st.integers(0, 600)), min_size=1, max_size=12),
    st.integers(1, 5),
    st.integers(1, 9),
)
def test_any_tree_of_prefixes_has_each_key_read_once_for_each_request(requests, members, splits):
    runs = [
        [(path[: depth + 1], 7 * depth + 1 + 20 * (letter == "b")) for depth, letter in enumerate(path)]
        for path, _ in requests
    ]
    batch = Batch.of(*((*shared, own) for shared, (_, own) in zip(runs, requests, strict=True)))
    plan = DecodePlanner(PAGE, members, splits).plan(batch.table, batch.lengths, "torch")
    table, parts = batch.table.cpu().numpy(), plan.parts.tolist()
    reads, written = [np.zeros(length) for length in batch.lengths.tolist()], Counter()
    for start, stop, part, *tile in (task for task in plan.tasks.tolist() if task[0] < task[1]):
        pages = np.arange(start, stop) // PAGE
        for request in (member for member in tile if member >= 0):
            assert np.array_equal(table[request, pages], table[tile[0], pages])
            assert part < parts[request][1]
            reads[request][start:stop] += 1
            written[parts[request][0] + part] += 1
    assert all((read == 1).all() for read in reads)
    assert written == Counter(range(sum(count for _, count in parts)))
    assert len(written) <= plan.room


def test_the_plan_reads_nothing_back_from_the_device(monkeypatch):
    monkeypatch.setattr("vlkernels.ops.decode.kernel.launch", lambda *_, **__: None)
    table = torch.empty(7, 40, dtype=torch.int32, device="meta")
    assert DecodePlanner(PAGE, 16, 33).plan(table, table[:, 0], "triton").tasks.shape == (47, 19)


def test_a_step_of_the_reference_workload_loads_at_most_a_twelfth_of_the_kv():
    for new_tokens in (1, 124):
        shared, separate, parts = decode_bytes(new_tokens)
        assert 12 * (shared + parts) <= separate


@pytest.mark.skipif(DEVICE == "cuda", reason="the interpreter does the counting")
def test_the_counted_bytes_are_those_that_the_kernel_loads(monkeypatch):
    case, loaded, load = (
        decode_case(70, 3, torch.bfloat16, torch.device("cpu")),
        [],
        InterpreterBuilder.create_masked_load,
    )
    first = case.inputs[1].data_ptr()

    def counting(builder, pointers, mask, *rest, **keywords):
        loaded.append((mask.data & (pointers.data >= first) & (pointers.data < first + case.inputs[1].nbytes)).sum())
        return load(builder, pointers, mask, *rest, **keywords)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counting)
    case.run("triton")
    assert 2 * sum(loaded) == decode_bytes(5, prompt=70, samples=3)[0]


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_another_batchs_plan():
    first, second = Batch.of(*MIXED), Batch.of(*MIXED)
    second.table, second.lengths = second.table.flip(0), second.lengths.flip(0)
    inputs, graph = first.inputs(8, 2, 128), torch.cuda.CUDAGraph()
    first.ours(*inputs, "triton")
    with torch.cuda.graph(graph):
        out = first.ours(*inputs, "triton")
    first.table.copy_(second.table)
    first.lengths.copy_(second.lengths)
    graph.replay()
    torch.testing.assert_close(out.double(), second.dense(*inputs), atol=2e-5, rtol=0)
