"""A generic model's own decoder on the tokens of a pack, with its layers checkpointed as the budget says."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from vlkernels.backends.transformers.generic.attention import DecoderPass
from vlkernels.backends.transformers.generic.structure import Structure
from vlkernels.backends.transformers.replacement import Replacement
from vlkernels.memory.checkpoint_levels import CheckpointedLayers
from vlkernels.ops.module_state import ModuleState
from vlkernels.runtime.offload import Offload, same_storage
from vlkernels.runtime.recompute import recomputed

_checkpoints: ContextVar["_Checkpoints | None"] = ContextVar("vlkernels_generic_checkpoints", default=None)


def run_decoder(
    run: DecoderPass, tokens: Tensor, positions: Tensor, router_logits: bool = False
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return the final hidden states, [tokens, width], and each layer's router logits if they are wanted.

    Args:
        tokens: [tokens] ids, or [tokens, width] embeddings.
        positions: [axes, tokens].
    """
    inputs: dict[str, Any] = {"input_ids" if tokens.ndim == 1 else "inputs_embeds": tokens[None]}
    inputs["position_ids"] = positions if len(positions) == 1 else positions[:, None]
    # Without a padding mask, Transformers would cut the pack into sequences wherever the positions jump.
    inputs["attention_mask"] = torch.ones((1, len(tokens)), dtype=torch.long, device=tokens.device)
    with run.active():
        output = run.parts.decoder(**inputs, **quiet_options(run.parts, router_logits))
    return output[0][0], tuple(getattr(output, "router_logits", None) or ()) if router_logits else ()


def quiet_options(parts: Structure, router_logits: bool = False) -> dict[str, bool]:
    """Return the keywords that keep a config from asking for a cache, or for outputs that nobody reads."""
    options = {"use_cache": False}
    for flag in ("output_hidden_states", "output_attentions", "output_router_logits"):
        if any(getattr(config, flag, False) for config in (parts.config, parts.lm.config)):
            options[flag] = False
    return options | ({"output_router_logits": True} if router_logits else {})


@contextmanager
def checkpointing(parts: Structure, choice: CheckpointedLayers | None, offload: bool) -> Iterator[None]:
    """Inside, the layers are checkpointed as `choice` says. Without one, the model's own checkpointing holds."""
    own = [bool(getattr(layer, "gradient_checkpointing", False) and layer.training) for layer in parts.layers]
    offloaded = choice.offloaded if choice else len(own) * offload
    wanted = [index < choice.recomputed for index in range(len(own))] if choice else own
    plan = _Checkpoints(parts.layers, [on and not parts.checkpoint_wrappers for on in wanted], offloaded)
    with ExitStack() as stack:
        stack.callback(_checkpoints.reset, _checkpoints.set(plan))
        for layer in (layer for layer, on in zip(parts.layers, own, strict=True) if on):
            stack.enter_context(mock.patch.object(layer, "gradient_checkpointing", False))
        yield
    plan.offload.settle()


class _Checkpoints:
    def __init__(self, layers: list[nn.Module], recomputed: list[bool], offloaded: int) -> None:
        self.places = {layer: index for index, layer in enumerate(layers) if recomputed[index]}
        self.offload, self.offloaded = Offload(offloaded), offloaded


def layer_forward(call: Replacement, *args: Tensor, **kwargs: Tensor) -> object:
    """Run a layer, and again in backward if the pass checkpoints it."""
    plan = None if torch.compiler.is_compiling() else _checkpoints.get()
    if plan is None or call.module not in plan.places or not torch.is_grad_enabled():
        return call.stock(*args, **kwargs)
    name = None if args else next(iter(kwargs))  # of the hidden states
    hidden = kwargs.pop(name) if name else args[0]
    others = args[1:]

    def run(hidden: Tensor) -> object:
        return call.stock(**{name: hidden}, **kwargs) if name else call.stock(hidden, *others, **kwargs)

    offloads = plan.offloaded and plan.places[call.module] <= plan.offloaded
    with plan.offload.saving(same_storage(hidden)) if offloads else nullcontext():
        return recomputed(run, hidden, state=ModuleState(call.module))
