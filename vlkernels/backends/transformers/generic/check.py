"""The check on first use: a few tokens through the stock forward and through a pack, which must agree.

Agreement on a short sequence with today's weights is not enough. So the check also looks for the two things that could
make a longer pack, or later weights, differ: tokens that mix outside attention, and any use of a token's index.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import _disable_current_modes

from vlkernels.backends.transformers.generic.attention import DecoderPass
from vlkernels.backends.transformers.generic.decoder import quiet_options, run_decoder
from vlkernels.backends.transformers.generic.index_watch import IndexWatch
from vlkernels.backends.transformers.generic.media import text_ids
from vlkernels.backends.transformers.generic.refusal import UnsupportedModel
from vlkernels.backends.transformers.generic.stock import head_output, logits_of
from vlkernels.backends.transformers.generic.structure import Observed, Structure, interface_forward
from vlkernels.backends.transformers.wrappers import compute_device
from vlkernels.distributed.parallelism import Parallelism
from vlkernels.layout.mask import Mask
from vlkernels.layout.transfers import to_device
from vlkernels.ops.attention import attention
from vlkernels.packing.clips import ClipSet
from vlkernels.packing.pack import Pack
from vlkernels.packing.shard import Shard
from vlkernels.packing.tokens import ID, POSITION, text_tokens
from vlkernels.runtime.balance_loss import balance_loss

# The pack is a prompt, a sibling and twice the same completion. Its 23 tokens are a size that nothing in a model has.
_PROMPT, _SIBLING, _TWIN = 7, 6, 5


def check_model(model: nn.Module, parts: Structure) -> None:
    """Raise, or leave what was observed in the model's state. The ranks that FSDP keeps in step all make this call."""
    parts.check_structure()
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    entry = next((unit for unit in units if any(inner is parts.lm for inner in unit.modules())), parts.lm)
    try:
        with torch.inference_mode(False), torch.no_grad(), _undisturbed(parts.lm, compute_device(parts.decoder)):
            entry(vlk_job=(check := _Check(parts)))
    finally:
        for unit in units:  # or an optimizer that is built next would be given gathered copies
            unit.reshard()
    if check.refusal:
        raise check.refusal


class _Check:
    """Run as a job is, from inside the model's forward, where FSDP has gathered the outermost weights."""

    def __init__(self, parts: Structure) -> None:
        self._parts, self.device = parts, compute_device(parts.decoder)
        self.refusal: UnsupportedModel | None = None
        prompt, sibling, twin = np.split(text_ids(parts.architecture.vocabulary, 18), [_PROMPT, _PROMPT + _SIBLING])
        tokens = np.concatenate([text_tokens(prompt, 0), *(text_tokens(ids, _PROMPT) for ids in (sibling, twin, twin))])
        mask = Mask.shared_prefix([(_PROMPT, [_SIBLING, _TWIN, _TWIN])])  # `pack_samples` would merge the twins
        self._pack = Pack(tokens, mask, ClipSet(None), np.ones(len(tokens), dtype=np.int64))
        self._ids = to_device(self._pack.tokens[:, ID], self.device)
        self._positions = to_device(self._pack.tokens[:, POSITION].T[:1], self.device)
        rows = torch.arange(len(self._ids), device=self.device).split([_PROMPT, _SIBLING, _TWIN, _TWIN])
        self._prompt, self._sibling, self._first_twin, self._last_twin = rows
        self._calls: list[tuple[int, Tensor, Tensor, float]] = []  # each layer's index, q, k and scale

    def run(self, lm: nn.Module) -> dict[str, Any]:
        sequence, failure = torch.cat([self._prompt, self._last_twin]), "its own forward does not run on text alone"
        try:
            stock, failure = self._stock_logits(self._ids[sequence]), "its layers do not run on a pack"
            self._parts.state.observed = self._examine(stock, sequence)
        except UnsupportedModel as refusal:
            self.refusal = refusal
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = f"{failure} ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
            self.refusal = self._parts.refusal(reason)
            self.refusal.__cause__ = error
        return {}

    def _stock_logits(self, ids: Tensor) -> Tensor:
        parts, inputs = self._parts, {"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None]}
        forward = parts.stock_forward
        if parts.tower is not None and "token_type_ids" in inspect.signature(forward).parameters:
            inputs["token_type_ids"] = torch.zeros_like(ids)[None]  # as its processor marks a prompt of text
        return forward(**inputs, **quiet_options(parts)).logits[0]

    def _examine(self, stock: Tensor, sequence: Tensor) -> Observed:
        parts = self._parts
        run, is_sparse = DecoderPass(parts, self._attend, _PROMPT + _SIBLING), parts.architecture.experts_per_token > 0
        with IndexWatch(len(self._ids)) as watch:
            hidden, router_logits = self._decode(run, is_sparse)
        layers = [layer for layer, *_ in self._calls]
        if not layers or len(set(layers)) < len(layers):
            raise parts.refusal("its layers do not call attention once each")
        if len(shapes := {(q.shape[1], k.shape[1]) for _, q, k, _ in self._calls}) > 1:
            raise parts.refusal("its layers have different numbers of heads")
        tolerance = _tolerance(self._calls[0][1])
        self._check_isolation(tolerance)
        if watch.use:
            raise parts.refusal(f"it computes with each token's index in the batch ({watch.use}), not its position")
        self._check_eager_attention(run)
        logits = logits_of(parts, hidden[sequence])
        if logits.shape != stock.shape or not (error := _error(logits[_PROMPT:], stock[_PROMPT:])) <= tolerance:
            by = f" by {error:.1g}" if logits.shape == stock.shape else " in shape"
            raise parts.refusal(f"a pack's logits differ{by} from those of its own forward")
        ((heads, kv_heads),), size = shapes, max(q.shape[2] for _, q, _, _ in self._calls)
        return Observed(heads, kv_heads, size, frozenset(run.limits), self._has_balance_loss(hidden, router_logits))

    def _decode(self, run: DecoderPass, router_logits: bool = False) -> tuple[Tensor, tuple[Tensor, ...]]:
        tokens = self._ids if self._parts.tower is None else self._parts.embedding(self._ids[None])[0]
        return run_decoder(run, tokens, self._positions, router_logits)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: int) -> Tensor:
        self._calls.append((layer, q, k, scale))
        with _disable_current_modes():
            return attention(q, k, v, self._pack.mask, scale, backend="torch")

    def _check_isolation(self, tolerance: float) -> None:
        """Check that, with attention that mixes nothing, a NaN stays in its completion and twins stay equal.

        A NaN also passes through weights that are still zero, and through any rounding.
        """
        keys: list[Tensor] = []

        def alone(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
            keys.extend([q, k])
            return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)

        def poison(_: nn.Module, __: object, embeddings: Tensor) -> Tensor:
            return embeddings.index_fill(1, self._sibling, torch.nan)

        with self._parts.embedding.register_forward_hook(poison):
            hidden, _ = self._decode(DecoderPass(self._parts, alone, _PROMPT + _SIBLING))
        if not hidden[self._sibling].isnan().any():
            raise self._parts.refusal("its decoder does not read the embeddings that get_input_embeddings() gives")
        if hidden[torch.cat([self._prompt, self._first_twin, self._last_twin])].isnan().any():
            raise self._parts.refusal("its tokens also mix outside attention, as in a recurrent layer")
        if not all(_error(x[self._last_twin], x[self._first_twin]) <= tolerance for x in (*keys, hidden)):
            raise self._parts.refusal("it places each token by its index in the batch, and not by position_ids")

    def _check_eager_attention(self, run: DecoderPass) -> None:
        """Check that the model's own attention does no more than its arguments say, which 16-bit logits would hide."""
        if self._parts.config._attn_implementation not in ("eager", None):
            return
        generator = torch.Generator().manual_seed(0)
        mask = torch.full((1, 1, _TWIN, _TWIN), -torch.inf, device=self.device).triu(1)
        calls = {call[0]: call[1:] for call in self._calls}
        for module, layer in run.layer_of.items():
            eager = interface_forward(module).__globals__.get("eager_attention_forward")
            if eager is None or layer not in calls:
                continue
            q, k, scale = calls[layer]
            shapes = [(1, x.shape[1], _TWIN, x.shape[2]) for x in (q, k, k)]
            # The scores are large, so that a cap on them shows.
            q, k, v = (3 * torch.randn(shape, generator=generator, device="cpu").to(self.device) for shape in shapes)
            plain = nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
            own = eager(module, q, k, v, mask, scaling=scale, dropout=0.0)[0].transpose(1, 2)
            if not (own - plain).norm() <= _tolerance(q) * plain.norm():
                raise self._parts.refusal("its eager attention is not a plain softmax over the keys")

    def _has_balance_loss(self, hidden: Tensor, router_logits: tuple[Tensor, ...]) -> bool:
        """Tell whether the model's own loss of made-up, uneven router logits is ours."""
        if not router_logits or any(getattr(x, "shape", ())[:-1] != (len(hidden),) for x in router_logits):
            return False
        generator = torch.Generator().manual_seed(0)
        sizes = [x.shape for x in router_logits]
        made_up = [
            torch.randn(size, generator=generator) + 2 * torch.randn(size[1], generator=generator) for size in sizes
        ]
        made_up = [x.to(self.device) for x in made_up]
        own = getattr(head_output(self._parts, hidden, made_up), "aux_loss", None)
        shard = Shard(self._pack, Parallelism(), self.device, "torch")
        ours = balance_loss(made_up, self._parts.architecture.experts_per_token, shard)
        return isinstance(own, Tensor) and bool((own - ours).abs() <= 1e-4 * ours)


def _error(ours: Tensor, expected: Tensor) -> float:
    """Return the median of the tokens' relative errors, since rounding may send a token or two to other experts."""
    ours, expected = ours.flatten(1).float(), expected.flatten(1).float()
    is_masked = expected <= torch.finfo(torch.float16).min  # some heads rule tokens out
    difference = (ours - expected).masked_fill(is_masked & (ours == expected), 0).norm(dim=1)
    return float((difference / expected.masked_fill(is_masked, 0).norm(dim=1).clamp(min=1e-30)).quantile(0.5))


def _tolerance(like: Tensor) -> float:
    """Return the relative error allowed. On a GPU, fp32 products may be rounded to TF32, which has fp16's precision."""
    if like.element_size() > 2 and not like.is_cuda:
        return 1e-4
    return 16 * torch.finfo(like.dtype if like.element_size() == 2 else torch.float16).eps


@contextmanager
def _undisturbed(lm: nn.Module, device: torch.device) -> Iterator[None]:
    """Turn dropout and autocast off inside, and afterwards restore the modes and the random state."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        for module in lm.modules():
            stack.enter_context(mock.patch.object(module, "training", False))
        yield
    torch.clear_autocast_cache()  # Accelerate's forward turns autocast on again
