"""The plans that cuDNN would build over a run on an H100, counted from the real choice of kernels."""

from dataclasses import dataclass, field

import numpy as np
import torch

import vlkernels as vlk
from instruments.fake_gpu import fake_h100
from vlkernels.layout.mask import spans_of
from vlkernels.layout.partition import owners_of, spans_between, spans_within
from vlkernels.layout.queries import spans_for_queries
from vlkernels.layout.spans import Ints, visible_pairs
from vlkernels.ops.attention import library_cudnn
from vlkernels.ops.attention.choice import attention_backend
from vlkernels.ops.attention.slices import Slice

STEPS, LAST_STEPS, GROUP = 200, 50, 16
_Call = tuple[Ints, int]  # a span table, and its number of queries


@dataclass
class PlanCount:
    new_plans: list[int] = field(default_factory=list)  # in each step
    pairs: int = 0  # visible in the updates
    pairs_on_cudnn: int = 0

    @property
    def late_plans(self) -> int:
        return sum(self.new_plans[-LAST_STEPS:])


def count_plans(longest: int | None, seed: int = 0, ranks: int = 1) -> PlanCount:
    """Counts the plans of the first rank of a ring, over steps of a prefill and an update.

    Prompts have 8,000 to 43,000 tokens, and completions from 1 to `longest`. With None, each step has its own limit,
    from 128 to 4,096. PyTorch keeps a plan for each direction and shape in each thread, so attention that runs again
    on autograd's thread is planned again.
    """
    generator, count = np.random.default_rng(seed), PlanCount()
    plans: set[tuple[str, int, int, int, bool]] = set()
    with fake_h100():
        for _ in range(STEPS):
            prompt, limit = int(generator.integers(8000, 43_001)), longest or int(2 ** generator.uniform(7, 12))
            group = vlk.Mask.shared_prefix([(prompt, generator.integers(1, limit + 1, GROUP).tolist())])
            prefill, layer = _calls(vlk.Mask.causal([prompt]), ranks), _calls(group, ranks)
            last_layer, known = _calls(group, ranks, first_query=prompt - 1), len(plans)
            forward = _on_cudnn("forward", layer + last_layer, ranks)
            passes = {
                "forward": forward + _on_cudnn("forward", prefill, ranks),
                "forward again": forward,
                "backward": _on_cudnn("backward", layer + last_layer, ranks),
            }
            for name, slices in passes.items():
                plans.update((name, piece.count, piece.q_length, piece.k_length, piece.causal) for piece in slices)
            count.new_plans.append(len(plans) - known)
            count.pairs += sum(visible_pairs(spans) for spans, _ in layer)
            count.pairs_on_cudnn += sum(piece.pairs for piece in _on_cudnn("forward", layer, ranks))
    return count


def _calls(mask: vlk.Mask, ranks: int, first_query: int = 0) -> list[_Call]:
    """One layer's calls on the first rank. In the last layer, only the tokens from `first_query` on attend."""
    spans, owners = spans_of(mask), owners_of(vlk.partition(mask, ranks))
    mine, *others = (np.flatnonzero(owners == rank) for rank in range(ranks))
    queries = mine[mine >= first_query]
    if not len(queries):
        return []
    own = spans_for_queries(spans, queries, mine) if first_query else spans if ranks == 1 else spans_within(spans, mine)
    return [(table, len(queries)) for table in (own, *(spans_between(spans, queries, theirs) for theirs in others))]


def _on_cudnn(direction: str, calls: list[_Call], ranks: int) -> list[Slice]:
    slices = []
    for spans, queries in calls:
        q = torch.empty(queries, 32, 128, dtype=torch.bfloat16, device="cuda")
        backend = attention_backend("auto", direction, (q, q, q), spans.tobytes(), ranks > 1)
        slices += backend.split.slices if getattr(backend, "library", None) is library_cudnn else []
    return slices
