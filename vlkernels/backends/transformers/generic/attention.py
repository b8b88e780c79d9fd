"""Our functions in Transformers' `AttentionInterface` and `AttentionMaskInterface`.

The model asks for a mask, and gets a `PackMask`, which records what it asked for. That object travels where the mask
would, also into a checkpoint's second run. A model that edits its mask, or builds its own, fails on it or arrives
without it, so it cannot be run with the wrong one.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import RLock
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from vlkernels.backends.protocol import LengthLimit
from vlkernels.backends.transformers.generic.structure import Structure, attention_modules
from vlkernels.backends.transformers.replacement import Replacement

IMPLEMENTATION = "vlkernels"
# Keywords that reach an attention function and do not change its result.
_INERT = {"position_ids", "cache_position", "use_cache", "return_dict", "output_router_logits", "logits_to_keep"}
_INERT |= {"output_attentions", "output_hidden_states", "deterministic"}

Attend = Callable[[Tensor, Tensor, Tensor, float, int], Tensor]  # as `Job.attend`

# A pass switches the model's config and modules for a while, so one thread at a time may be inside a generic model.
ONE_THREAD = RLock()
_current: ContextVar["DecoderPass | None"] = ContextVar("vlkernels_generic_pass", default=None)


@dataclass
class DecoderPass:
    """One run of the model with our attention.

    Args:
        attend: takes q, k and v as [tokens, heads, dim], the scale and the layer's index.
        longest: the most tokens of any one sequence in it.
        checks_mask: whether to evaluate the model's mask function. A decoding step relies on its prefill's check.
    """

    parts: Structure
    attend: Attend | None
    longest: int
    checks_mask: bool = True
    limits: set[LengthLimit] = field(default_factory=set)  # that the model has shown so far
    layer_of: dict[nn.Module, int] = field(init=False)  # by attention module

    def __post_init__(self) -> None:
        layers = enumerate(self.parts.layers)
        self.layer_of = {module: index for index, layer in layers for module in attention_modules(layer)}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make the model's masks `PackMask`s of this pass inside."""
        with ExitStack() as stack:
            stack.callback(_current.reset, _current.set(self))
            for config in (self.parts.lm.config.get_text_config(decoder=True), self.parts.config):
                stack.enter_context(_implemented_by_us(config))
            yield

    def check_window(self, tokens: int | None) -> None:
        if tokens is not None:
            self.limits.add(limit := LengthLimit(tokens, "its attention has a sliding window or chunks"))
            self.parts.check_length(limit, self.longest)


class PackMask:
    """Stands for a plainly causal mask. It is no dataclass, so that wrappers pass it on untouched."""

    def __init__(self, run: DecoderPass, window: int | None, fault: str | None) -> None:
        self.run, self._window, self._fault = run, window, fault

    def check(self) -> None:
        """Refuse a mask that is not causal. This waits for its use, as models also build masks that no layer takes."""
        self.run.check_window(self._window)
        if self._fault:
            raise self.run.parts.refusal(self._fault)


def attention_forward(call: Replacement, *args: object, **kwargs: object) -> Any:
    """Point an attention module at our function while it has a `PackMask`, which it also has when it is run again."""
    if not any(isinstance(value, PackMask) for value in (*args, *kwargs.values())):
        return call.stock(*args, **kwargs)
    with ONE_THREAD, _implemented_by_us(call.module.config):
        return call.stock(*args, **kwargs)


def _implemented_by_us(config: PreTrainedConfig) -> AbstractContextManager[object]:
    """Select our attention in this config alone. The public property would also set the tower's."""
    return mock.patch.object(config, "_attn_implementation_internal", IMPLEMENTATION)


def _mask(
    *,
    mask_function: Callable[..., Tensor],
    kv_length: int,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str | None = None,
    **_: object,
) -> PackMask:
    run, fault = _current.get(), None
    assert run is not None, "our implementation is set only inside a pass"
    length = min(run.longest, kv_length, local_size or kv_length)
    if run.checks_mask and not _is_causal(mask_function, length, device or "cpu"):
        fault = "its attention mask is not plainly causal, as when the tokens of an image all see one another"
    elif use_vmap and kv_length < run.longest:
        fault = "it has a mask function of its own, which cannot be checked on a part of a sequence"
    return PackMask(run, local_size, fault)


def _is_causal(mask_function: Callable[..., Tensor], length: int, device: torch.device | str) -> bool:
    """Evaluate the mask along its edges, on and above its diagonal, and at one scattered key for each query."""
    index = torch.arange(length, device=device)
    first, last = torch.zeros_like(index), torch.full_like(index, length - 1)
    queries = torch.cat([index, first, index, last, index, index[:-1], index])
    keys = torch.cat([first, index, last, index, index, index[1:], index * 7919 % length])
    return bool((mask_function(first[0], first[0], queries, keys) == (keys <= queries)).all())


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: object = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Take q, k and v as [1, heads, tokens, dim], and return [1, tokens, heads, dim]."""
    if not isinstance(attention_mask, PackMask):
        run = _current.get()
        assert run is not None, "our implementation is set only inside a pass, or for a PackMask"
        raise run.parts.refusal(f"its attention does not get the mask that Transformers made ({type(module).__name__})")
    run = attention_mask.run
    attention_mask.check()
    _check_options(run, module, options)
    if run.attend is None or module not in run.layer_of or len(q) != 1 or q.shape[2] != k.shape[2]:
        raise run.parts.refusal("its attention is not that of one layer over the decoder's tokens")

    scale = q.shape[3] ** -0.5 if scaling is None else float(scaling)
    value_size, size = v.shape[3], max(q.shape[3], v.shape[3])
    # Latent attention has values of another size than its keys. Zeros change no product.
    q, k, v = (pad(x, (0, size - x.shape[3])) if x.shape[3] < size else x for x in (q, k, v))
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return run.attend(q, k, v, scale, run.layer_of[module])[None, :, :, :value_size].contiguous(), None


def _check_options(run: DecoderPass, module: nn.Module, options: Mapping[str, Any]) -> None:
    given = {name: value for name, value in options.items() if value is not None and name not in _INERT}
    run.check_window(given.pop("sliding_window", None))
    if given.pop("dropout", 0):
        raise run.parts.refusal("it has attention dropout", "set that to 0 in its config, or call model.eval()")
    if not given.pop("is_causal", getattr(module, "is_causal", True)):
        raise run.parts.refusal("its attention is not causal")
    for name in given:
        meaning = {"softcap": "caps its scores", "s_aux": "has sinks"}.get(name, "takes an unknown argument")
        raise run.parts.refusal(f"its attention {meaning} ({name})")


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
