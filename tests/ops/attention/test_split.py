"""How "auto" divides a call between a library and our kernel on a GPU, and that the parts add up."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import vlkernels as vlk
from instruments.cudnn_plans import count_plans
from instruments.fake_gpu import fake_h100
from tests.support.attention import Case, assert_all_close, cases, dense_results, our_results, random_inputs
from tests.support.fake_gpu import DeviceRules
from vlkernels.layout.mask import spans_of
from vlkernels.layout.partition import spans_between, spans_within
from vlkernels.layout.spans import spans_from_bytes, visible_pairs
from vlkernels.ops import findings
from vlkernels.ops.attention import choice as attention_choice
from vlkernels.ops.attention import library_cudnn, library_torch
from vlkernels.ops.attention.choice import attention_backend
from vlkernels.ops.attention.kernels import launchers
from vlkernels.ops.attention.kernels.launchers import TritonBackend
from vlkernels.ops.attention.library_flash import FlashLibrary
from vlkernels.ops.attention.split import Prices, split_spans
from vlkernels.ops.choice import served
from vlkernels.ops.findings import Cost, Findings

REFERENCE = vlk.Mask.shared_prefix([(42_610, [124] * 16)])
FLASH = FlashLibrary(4, None, None)
DIRECTIONS = pytest.mark.parametrize("direction", ["forward", "backward"])


def ragged_group(generator, size, prompt=None, longest=124):
    prompt = prompt or int(generator.integers(30_000, 50_001))
    return vlk.Mask.shared_prefix([(prompt, generator.integers(1, longest + 1, size).tolist())])


def gpu_inputs(queries, keys=None, dtype=torch.bfloat16, dim=128):
    sizes = (queries, 32), (keys or queries, 8), (keys or queries, 8)
    return tuple(torch.empty(*size, dim, dtype=dtype, device="cuda") for size in sizes)


def chosen(mask, direction="forward", name="auto", **options):
    return attention_backend(name, direction, gpu_inputs(len(mask), **options), spans_of(mask).tobytes(), False)


def slices_in(backend):
    return backend.split.slices if getattr(backend, "split", None) else []


def ring_steps(mask, ranks):
    """Each rank's span table at each step, with its numbers of queries and keys."""
    spans, partition = spans_of(mask), vlk.partition(mask, ranks)
    shards = [np.flatnonzero(partition._owners == rank) for rank in range(ranks)]
    for mine in shards:
        for theirs in shards:
            yield (
                spans_within(spans, mine) if mine is theirs else spans_between(spans, mine, theirs),
                len(mine),
                len(theirs),
            )


def times_seen(spans, slices, queries, keys):
    seen = np.zeros((queries, keys), dtype=int)
    blocks = [(k0, k1, q0, q1, causal) for k0, k1, q0, q1, causal in spans.tolist()]
    for piece in slices:
        for index in range(piece.count):
            k0, q0 = piece.k_start + index * piece.k_length, piece.q_start + index * piece.q_length
            blocks.append((k0, k0 + piece.k_length, q0, q0 + piece.q_length, piece.causal))
    for k0, k1, q0, q1, causal in blocks:
        assert not causal or q1 - q0 >= k1 - k0
        seen[q0:q1, k0:k1] += np.tri(q1 - q0, k1 - k0, k=0 if causal else k1, dtype=int)
    return seen


TREE = vlk.Mask([5, 90, 30, 7, 9, 41, 3, 70], [255, 185, 141, 132, 141, 185, 185, 255], causal=True)
PRICES = st.builds(
    Prices, st.just(1.0), st.sampled_from([0, 9]), st.sampled_from([0, 400]), st.booleans(), st.integers(1, 24),
    st.booleans(),
)  # fmt: skip


@settings(max_examples=150)
@given(
    st.one_of(st.just(TREE), cases(longest=150).map(lambda case: case.mask)), st.integers(1, 3), PRICES, st.booleans()
)
def test_every_pair_is_in_one_slice_or_in_the_rest(mask, ranks, prices, accumulating):
    for spans, queries, keys in ring_steps(mask, ranks):
        split = split_spans(spans.tobytes(), queries, prices, accumulating or ranks > 1)
        parts = times_seen(spans_from_bytes(split.rest), split.slices, queries, keys)
        assert np.array_equal(parts, times_seen(spans, [], queries, keys))


@contextmanager
def splitting_here(rounded=True):
    """As on a GPU, but with PyTorch's kernel for this device as the library, and with slices from 16 rows."""
    with (
        mock.patch.object(attention_choice, "on_gpu", return_value=True),
        mock.patch.object(attention_choice, "_LIBRARIES", ["torch"]),
        mock.patch.object(attention_choice, "prices_of", return_value=Prices(1.0, rounded=rounded, shortest=16)),
        mock.patch.object(attention_choice, "_routes", attention_choice._routes.__wrapped__),
    ):
        served.clear()
        yield


@settings(max_examples=12)
@given(cases(longest=100), st.booleans())
def test_the_split_matches_float64_on_random_masks(case, rounded):
    inputs = random_inputs(len(case.mask), heads=2, kv_heads=1, dim=16)
    with splitting_here(rounded):
        assert_all_close(our_results(case, inputs), dense_results(case, inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@settings(max_examples=3)
@given(
    prompt=st.integers(40, 300),
    lengths=st.lists(st.integers(1, 60), min_size=2, max_size=3),
    dim=st.sampled_from([128, 72]),
)
@pytest.mark.slow
def test_the_split_is_within_twice_pytorchs_error(dtype, prompt, lengths, dim):
    case = Case("shared_prefix", [(prompt, lengths), (3, [2])])
    inputs = random_inputs(len(case.mask), heads=2, kv_heads=1, dim=dim, dtype=dtype)
    with splitting_here():
        results = our_results(case, inputs), dense_results(case, inputs, dtype), dense_results(case, inputs)
    assert served["attention"] == {"torch", "triton", "triton_atomic"}
    for ours, plain, exact in zip(*results, strict=True):
        assert ours.dtype == dtype
        assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max()


def test_a_rectangle_that_is_narrower_than_its_triangle_leaves_the_other_keys_to_the_rest():
    case = Case("shared_prefix", [(91, [9, 20, 5])])
    inputs = random_inputs(len(case.mask), heads=2, kv_heads=1, dim=16)
    with splitting_here():
        backend = attention_backend("auto", "forward", inputs[:3], spans_of(case.mask).tobytes(), False)
        assert [(piece.q_length, piece.k_length) for piece in slices_in(backend)] == [(80, 80), (32, 64)]
        assert_all_close(our_results(case, inputs), dense_results(case, inputs))


def test_the_split_of_a_tree_merges_slices_that_share_queries():
    case = mock.Mock(mask=TREE, visible=torch.from_numpy(times_seen(spans_of(TREE), [], 255, 255)).bool())
    inputs = random_inputs(255, heads=2, kv_heads=1, dim=16)
    with splitting_here():
        assert attention_backend("auto", "forward", inputs[:3], spans_of(TREE).tobytes(), False).split.overlaps
        assert_all_close(our_results(case, inputs), dense_results(case, inputs))


def test_a_nan_in_a_completion_of_a_split_stays_there():
    case = Case("shared_prefix", [(70, [9, 20, 5])])
    clean = random_inputs(len(case.mask), heads=1, kv_heads=1, dim=16)
    poisoned = [x.clone().index_fill_(0, torch.arange(79, 99, device=x.device), torch.nan) for x in clean]
    with splitting_here():
        expected, actual = our_results(case, clean), our_results(case, poisoned)
    siblings = [*range(70, 79), *range(99, 104)]
    assert torch.equal(actual[0][siblings], expected[0][siblings])
    torch.testing.assert_close([x[siblings] for x in actual], [x[siblings] for x in expected])


@DIRECTIONS
@pytest.mark.parametrize("flash", [(), (FLASH,)], ids=["cudnn", "flash"])
@pytest.mark.parametrize(("ranks", "least"), [(1, 0.95), (8, 0.85)])
def test_the_library_gets_the_bulk_of_the_reference_workload(ranks, least, flash, direction):
    pairs, steps = 0, list(ring_steps(REFERENCE, ranks))
    with fake_h100(flash):
        for spans, *sizes in steps:
            backend = attention_backend("auto", direction, gpu_inputs(*sizes), spans.tobytes(), ranks > 1)
            assert backend.library is (FLASH if flash else library_cudnn)
            pairs += sum(piece.pairs for piece in slices_in(backend))
    print(share := pairs / visible_pairs(spans_of(REFERENCE)))
    assert share >= least


@pytest.mark.parametrize(
    ("size", "prompt", "longest"), [(16, None, 124), (64, None, 124), (16, 8000, 8000), (64, 300, 4000)]
)
def test_a_ragged_group_takes_at_most_four_launches(size, prompt, longest, monkeypatch):
    """The CUDA branches run here, on PyTorch's meta kernels."""
    mask, ours = ragged_group(np.random.default_rng(0), size, prompt, longest), mock.MagicMock()
    for name in ("fwd", "dq", "dkv", "delta"):
        monkeypatch.setattr(launchers, f"attention_{name}_kernel", ours)
    monkeypatch.setattr(launchers, "_descriptors", lambda *_: {})
    monkeypatch.setattr(launchers, "_upload", lambda table, _: table)
    monkeypatch.setattr(launchers, "_query_tiles", launchers._query_tiles.__wrapped__)
    monkeypatch.setattr(launchers, "_key_tiles", launchers._key_tiles.__wrapped__)

    def launches(rules):
        return ours.__getitem__.call_count + sum(n for name, n in rules.calls.items() if "attention" in name)

    with fake_h100(), DeviceRules() as rules:
        (q, k, v), table = gpu_inputs(len(mask)), (spans_of(mask).tobytes(), 0.1)
        out, lse = chosen(mask).forward(q, k, v, *table)
        forward = launches(rules)
        grads = chosen(mask, "backward").backward(q, q, k, v, out, lse, *table)
    print(forward, launches(rules) - forward)
    assert 1 <= forward <= 4
    assert 2 <= launches(rules) - forward <= 4
    assert [(x.shape, x.dtype, x.device) for x in (out, *grads)] == [(x.shape, x.dtype, x.device) for x in (q, q, k, v)]


def test_a_thousand_groups_need_at_most_a_hundred_cudnn_plans():
    generator, shapes = np.random.default_rng(0), set()
    with fake_h100():
        for mask in (ragged_group(generator, 16) for _ in range(1000)):
            backend = chosen(mask)
            assert backend.library is library_cudnn
            shapes |= {(piece.q_length, piece.k_length, piece.causal) for piece in slices_in(backend)}
    print(len(shapes))
    assert len(shapes) <= 100


def test_ring_steps_share_their_shapes():
    generator, shapes, calls = np.random.default_rng(0), set(), 0
    with fake_h100():
        qkv = gpu_inputs(5700)
        for mask in (ragged_group(generator, 16, int(generator.integers(42_500, 42_700))) for _ in range(6)):
            for spans, queries, _ in ring_steps(mask, 8):
                slices = slices_in(
                    attention_backend("auto", "forward", (qkv[0][:queries], *qkv[1:]), spans.tobytes(), True)
                )
                shapes, calls = shapes | {(piece.q_length, piece.k_length) for piece in slices}, max(calls, len(slices))
    assert 0 < len(shapes) <= 12
    assert calls <= 2


def test_the_size_of_a_call_decides():
    with fake_h100():
        assert chosen(vlk.Mask.causal([600])) == TritonBackend()
        assert chosen(vlk.Mask.causal([100, 300] * 100), "backward") == TritonBackend(atomic=True)
        assert chosen(REFERENCE, dtype=torch.float32).library is library_torch
        assert len(slices_in(chosen(vlk.Mask.shared_prefix([(20, [9001, 8002, 7003, 9004, 8005])])))) == 5


@pytest.mark.parametrize(
    ("mask", "flash", "shape", "has_rest"),
    [
        (vlk.Mask.causal([8001]), [FLASH], (1, 8001), False),
        (vlk.Mask.causal([8001]), [], (1, 7680), True),
        (vlk.Mask.causal([4096] * 40), [], (40, 4096), False),
        (vlk.Mask.bidirectional([1856] * 90), [], (90, 1856), False),
    ],
)
def test_equal_sequences_are_one_call_unless_each_length_would_cost_a_plan(mask, flash, shape, has_rest):
    with fake_h100(flash):
        backend = chosen(mask)
    assert backend.library is (FLASH if flash else library_cudnn)
    assert [(piece.count, piece.q_length) for piece in slices_in(backend)] == [shape]
    assert (backend.rest is not None) == has_rest


def test_a_run_soon_stops_building_cudnn_plans():
    count = count_plans(longest=512)
    assert count.late_plans <= 10
    assert count.pairs_on_cudnn >= 0.9 * count.pairs


SWITCHES = {
    "sdp": lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
    "enabled": lambda: torch.backends.cudnn.flags(enabled=False),
    "variable": lambda: mock.patch.dict("os.environ", TORCH_CUDNN_SDPA_DEPRIORITIZED="1"),
}


@DIRECTIONS
@pytest.mark.parametrize("switch", SWITCHES)
def test_cudnn_is_not_chosen_while_it_is_switched_off(switch, direction):
    with fake_h100():
        assert chosen(REFERENCE, direction).library is chosen(REFERENCE, direction, "cudnn").library is library_cudnn
        with SWITCHES[switch]():
            assert chosen(REFERENCE, direction).library is library_torch
            with pytest.raises(ValueError, match=r"'cudnn' back end .* is switched off"):
                chosen(REFERENCE, direction, "cudnn")
        assert chosen(REFERENCE, direction).library is library_cudnn


@pytest.mark.parametrize("version", [None, 91_002, 91_500])
def test_cudnn_is_not_chosen_at_a_version_that_pytorch_distrusts(version):
    with fake_h100(cudnn=version):
        assert chosen(REFERENCE).library is library_torch
        with pytest.raises(ValueError, match=r"needs cuDNN 9\.15\.1 or later"):
            chosen(REFERENCE, name="cudnn")
    with fake_h100(cudnn=91_501):
        assert chosen(REFERENCE).library is library_cudnn


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("plan_ms", [0, 150])
@pytest.mark.parametrize("name", ["auto", "cudnn"])
def test_cudnns_backward_never_gets_half_a_tile_of_keys_where_that_gives_nan(name, plan_ms):
    """Lengths are not rounded at all if `doctor` finds that plans cost nothing."""
    tower = vlk.Mask.bidirectional([1856] * 90)
    masks = [tower, vlk.Mask.bidirectional([16_448] * 2), vlk.Mask.causal([8256])]
    masks += [vlk.Mask.shared_prefix([(prompt, [3000, 20_032])]) for prompt in (8256, 42_560)]

    def keys_on_cudnn(mask, direction="backward", **machine):
        with fake_h100(**machine):
            costs = {"bfloat16/128/backward": {"cudnn": Cost(515, 0.08, plan_ms)}}
            findings.save(Findings(costs=costs), torch.device("cuda", 0))
            backend = chosen(mask, direction, name)
        return [piece.k_length for piece in slices_in(backend) if backend.library is library_cudnn]

    lengths = [keys for mask in masks for keys in keys_on_cudnn(mask, cudnn=92_501)]
    assert len(lengths) >= 8 and all(keys % 128 != 64 for keys in lengths)
    assert keys_on_cudnn(tower, cudnn=92_600) == keys_on_cudnn(tower, capability=(10, 0)) == [1856]
    assert keys_on_cudnn(tower, "forward") == [1856]


@DIRECTIONS
def test_head_size_256_goes_to_a_library_that_takes_it(direction):
    def library(dim=256, name="auto", **machine):
        with fake_h100(**machine):
            return chosen(REFERENCE, direction, name, dim=dim).library

    third = FlashLibrary(3, None, None)
    assert library() is library_cudnn
    assert library(192) is library_torch
    assert library(cudnn=92_200) is library(capability=(8, 0)) is library(capability=(10, 0)) is library_torch
    assert library(flash=[FLASH]) is library(flash=[FLASH], capability=(10, 0)) is FLASH
    assert library(192, flash=[FLASH], capability=(10, 0)) is library_torch
    assert library(name="flash", flash=[third]) is third
    with pytest.raises(ValueError, match="at most 128 on this GPU"):
        library(name="cudnn", capability=(8, 0))
    with (
        mock.patch("torch.are_deterministic_algorithms_enabled", return_value=True),
        pytest.raises(ValueError, match="head size 256"),
    ):
        library(name="flash", flash=[third])


def test_the_layers_of_a_step_share_one_choice():
    with fake_h100(), mock.patch.object(attention_choice, "kernels_of", wraps=attention_choice.kernels_of) as asked:
        first, count = chosen(REFERENCE), asked.call_count
        assert chosen(REFERENCE) is first
        assert asked.call_count == count > 0


def test_what_must_repeat_stays_on_the_seven_product_backward():
    with fake_h100():
        assert chosen(REFERENCE, "backward", "triton") == TritonBackend()
        assert chosen(REFERENCE, "backward").library is library_cudnn
        with mock.patch("torch.are_deterministic_algorithms_enabled", return_value=True):
            assert chosen(REFERENCE, "backward") == TritonBackend()


@pytest.mark.usefixtures("first_use")
def test_measured_rates_and_planning_costs_count_apart():
    def library_for(tokens, **costs):
        stored = Findings(
            costs={"bfloat16/128/forward": {"triton": Cost(400, 0, 0), "torch": Cost(450, 0.02, 0)} | costs}
        )
        findings.save(stored, torch.device("cuda", 0))
        return getattr(chosen(vlk.Mask.causal([tokens])), "library", None)

    slow_to_plan = Cost(650, 0.02, 5000)
    with fake_h100():
        assert [library_for(n, cudnn=slow_to_plan) for n in (500, 8000, 64_000)] == [None, library_torch, library_cudnn]
        assert library_for(8000, cudnn=replace(slow_to_plan, plan_ms=50)) is library_cudnn
        assert library_for(64_000, cudnn=replace(slow_to_plan, tflops=420)) is library_torch


@pytest.mark.usefixtures("first_use")
def test_an_order_without_costs_ranks_the_libraries_and_decides_no_length():
    with fake_h100([FLASH]):
        findings.save(Findings({"bfloat16/128/forward": ["future", "cudnn", "flash"]}), torch.device("cuda", 0))
        assert (chosen(REFERENCE).library, chosen(REFERENCE, "backward").library) == (library_cudnn, FLASH)
        assert chosen(vlk.Mask.causal([300])) == TritonBackend()


def test_a_library_that_fails_its_check_gives_way_to_the_next(monkeypatch):
    older, failing = FlashLibrary(3, None, None), []
    monkeypatch.setattr("vlkernels.ops.checks.passes", lambda *check: not any(x in str(check[:2]) for x in failing))
    with fake_h100([FLASH, older]):
        for word, library in {"flash-attn 4": older, "flash-attn 3": library_cudnn, "cudnn": library_torch}.items():
            failing.append(word)
            assert chosen(REFERENCE).library is library
        failing.append("torch")
        assert chosen(REFERENCE) == TritonBackend()
        failing[:] = ["triton"]
        assert (chosen(REFERENCE).library, chosen(REFERENCE).rest) == (library_torch, None)
