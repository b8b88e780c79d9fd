"""Dense references for attention, built from lengths alone and never from the product's tables."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

import vlkernels as vlk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HERE = torch.device("cuda:0" if DEVICE == "cuda" else "cpu")


@dataclass
class Case:
    kind: str
    spec: list

    @property
    def mask(self):
        return getattr(vlk.Mask, self.kind)(self.spec)

    @property
    def visible(self):
        """[queries, keys]"""
        blocks = [torch.zeros(0, 0)]
        for item in self.spec:
            if self.kind == "shared_prefix":
                prompt, completions = item
                block = torch.block_diag(*(torch.ones(n, n) for n in (prompt, *completions)))
                block[:, :prompt] = 1
            else:
                block = torch.ones(item, item)
            blocks.append(block if self.kind == "bidirectional" else block.tril())
        return torch.block_diag(*blocks).bool()


def cases(longest):
    lengths = st.lists(st.integers(0, longest), max_size=4)
    groups = st.lists(
        st.tuples(st.integers(0, longest), st.lists(st.integers(0, longest // 2), max_size=3)), max_size=2
    )
    return st.one_of(
        st.builds(Case, st.just("shared_prefix"), groups),
        st.builds(Case, st.sampled_from(["causal", "bidirectional"]), lengths),
    )


def random_inputs(tokens, heads=4, kv_heads=2, dim=32, dtype=torch.float32, device=DEVICE):
    """q, k, v and the output's gradient."""
    generator = torch.Generator().manual_seed(tokens)
    sizes = (heads, kv_heads, kv_heads, heads)
    return [torch.randn(tokens, size, dim, generator=generator).to(device, dtype) for size in sizes]


def dense_attention(q, k, v, visible, scale=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    weights = scores.masked_fill(~visible.to(q.device), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v)


def with_gradients(function, q, k, v, dout):
    """The output, dq, dk and dv."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    out = function(q, k, v)
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), dout)]


def dense_results(case, inputs, dtype=torch.float64, scale=None):
    return with_gradients(lambda *qkv: dense_attention(*qkv, case.visible, scale), *(x.to(dtype) for x in inputs))


def our_results(case, inputs, **options):
    return with_gradients(lambda *qkv: vlk.attention(*qkv, case.mask, **options), *inputs)


def assert_all_close(actual, expected, tolerance=2e-5):
    for name, got, want in zip(("out", "dq", "dk", "dv"), actual, expected, strict=True):
        torch.testing.assert_close(got.double(), want, atol=tolerance, rtol=0, msg=lambda text, n=name: f"{n}: {text}")
