"""The two ends of a generic model's own forward: up to its decoder, and from there to the logits."""

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from vlkernels.backends.transformers.generic.attention import ONE_THREAD, DecoderPass, PackMask
from vlkernels.backends.transformers.generic.decoder import quiet_options
from vlkernels.backends.transformers.generic.structure import Structure

_READ = ("inputs_embeds", "position_ids", "attention_mask", "cache_position", "logits_to_keep")


class _ReachedDecoder(Exception):
    """Ends the forward there."""


class _Hidden(BaseModelOutputWithPast):
    """A base model's output, in which every field of another model's own class is empty."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def decoder_inputs(parts: Structure, inputs: Mapping[str, Tensor], length: int) -> tuple[Tensor, Tensor | None]:
    """Return the embeddings, [tokens, width], and positions, [axes, tokens], that the model gives its decoder.

    The positions are None where the decoder would count them itself. The mask is checked on the first `length` tokens.
    """
    found: dict[str, Any] = {}

    def stop(*args: object, **kwargs: object) -> NoReturn:
        found.update(zip(inspect.signature(parts.decoder.forward).parameters, args, strict=False), **kwargs)
        now = _attributes(parts.decoder)
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            raise parts.refusal("its forward changes its decoder's modules for a prompt with media", _TEXT_ONLY)
        raise _ReachedDecoder

    with DecoderPass(parts, None, length).active(), _standing_in([parts.decoder], stop), suppress(_ReachedDecoder):
        before = _attributes(parts.decoder)
        parts.stock_forward(**inputs, **quiet_options(parts))

    embeddings, positions = found.get("inputs_embeds"), found.get("position_ids")
    if embeddings is None or embeddings.shape[:-1] != inputs["input_ids"].shape:
        raise parts.refusal("its decoder does not get one embedding for each token of a prompt with media", _TEXT_ONLY)
    _check_mask(parts, found.get("attention_mask"))
    taken = {name for module in parts.decoder.modules() for name in _parameter_names(type(module).forward)}
    for name, value in found.items():
        is_passed_through = name not in taken and value is inputs.get(name)  # on to attention, which ignores it
        if not (name in _READ or value is None or isinstance(value, bool) or is_passed_through):
            raise parts.refusal(f"its decoder takes {name} beside the embeddings of a prompt with media", _TEXT_ONLY)
    return embeddings[0], None if positions is None else positions.reshape(-1, embeddings.shape[1])


def head_output(parts: Structure, hidden: Tensor, router_logits: Sequence[Tensor] = ()) -> Any:
    """Return what the model's forward does if its decoder gives these [tokens, width] hidden states.

    So whatever the model does to its logits, such as a scale or a cap, is done.
    """
    output = _Hidden(last_hidden_state=hidden[None])
    output.router_logits = tuple(router_logits) or None
    ids = torch.zeros((1, len(hidden)), dtype=torch.long, device=hidden.device)
    with ONE_THREAD, _standing_in(parts.bodies, lambda *_, **__: output):
        return parts.stock_forward(input_ids=ids, **quiet_options(parts, bool(router_logits)))


def logits_of(parts: Structure, hidden: Tensor) -> Tensor:
    """Take [tokens, width] to [tokens, vocabulary]. A context-parallel rank may have no tokens."""
    if len(hidden):
        return head_output(parts, hidden).logits[0]
    return head_output(parts, torch.cat([hidden, hidden.new_zeros((1, hidden.shape[1]))])).logits[0, :0]


_TEXT_ONLY = "give it prompts of text only, or train it without vlkernels"


def _check_mask(parts: Structure, mask: object) -> None:
    for each in mask.values() if isinstance(mask, Mapping) else [mask]:
        if isinstance(each, PackMask):
            each.check()
        elif each is not None and not (isinstance(each, Tensor) and each.ndim == 2 and each.all()):
            raise parts.refusal("it builds an attention mask of its own for a prompt with media", _TEXT_ONLY)


def _attributes(decoder: nn.Module) -> list[object]:
    """List what a forward could change to hand the layers its media, or to switch an adapter on for them."""
    tables = ((vars(module), module._forward_pre_hooks, module._forward_hooks) for module in decoder.modules())
    return [value for each in tables for table in each for value in table.values()]


@cache
def _parameter_names(forward: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


@contextmanager
def _standing_in(modules: Sequence[nn.Module], function: Callable[..., object]) -> Iterator[None]:
    """Send calls of the modules to the function. Their hooks do not run, so FSDP gathers nothing for them."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(mock.patch.object(module, "_compiled_call_impl", function))
        yield
