"""The modules of a generic model, found by Transformers' own conventions, and what its structure rules out."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, cast

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.fsdp import FSDPModule
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from transformers import PreTrainedModel

from vlkernels.backends.protocol import LengthLimit
from vlkernels.backends.transformers.generic.refusal import UnsupportedModel
from vlkernels.backends.transformers.replacement import Replacement, settings_of
from vlkernels.models import generic
from vlkernels.packing.architecture import Architecture


@dataclass(frozen=True)
class Observed:
    """What the check on first use saw of the model."""

    heads: int
    kv_heads: int
    head_size: int
    limits: frozenset[LengthLimit]
    has_balance_loss: bool  # whether its balance loss is the one that `runtime.balance` computes


@dataclass
class GenericState:
    """What a patched generic model keeps between calls."""

    media_modules: "MediaModules"
    forward: Replacement | None = None  # the language model's; None until it is patched
    observed: Observed | None = None  # None until its first use


class Structure:
    """The modules of a language model that belongs to no tuned family.

    Its `trunk` is the chain of modules from the language model down to the decoder's parent.
    """

    def __init__(self, lm: PreTrainedModel) -> None:
        self.lm, self.name = lm, lm.config.model_type or type(lm).__name__
        self.state: GenericState = getattr(settings_of(lm), "generic", None) or GenericState(MediaModules(lm))
        self.decoder, self.trunk = _decoder_and_trunk(lm)
        self.config = getattr(self.decoder, "config", lm.config)
        self._described = generic.architecture(lm.config)
        self.tower: Any = self.state.media_modules if self._described.has_media else None

    @property
    def architecture(self) -> Architecture:
        """The heads are those that reach attention, which a config does not always tell."""
        found = self.state.observed
        return replace(self._described, heads=found.heads, kv_heads=found.kv_heads) if found else self._described

    @property
    def observed(self) -> Observed:
        assert self.state.observed is not None, "the model is checked before its first job is planned"
        return self.state.observed

    @property
    def stock_forward(self) -> Callable[..., Any]:
        """The language model's own forward, which embeds prompts and makes logits."""
        assert self.state.forward is not None, "the model is patched before it is run"
        return self.state.forward.stock

    @property
    def embedding(self) -> nn.Embedding:
        return self.lm.get_input_embeddings()

    @cached_property
    def head(self) -> nn.ModuleList:
        """The modules that may run between the decoder and the logits."""
        beside = _beside(self.trunk, self.decoder)
        return nn.ModuleList(beside if self.tower is None else [one for one in beside if _holds_head(one, self.lm)])

    @cached_property
    def bodies(self) -> list[nn.Module]:
        """The modules of which any may be the one that the language model's forward asks for hidden states."""
        return [*(module for module in self.trunk if not _holds_head(module, self.lm)), self.decoder]

    @cached_property
    def layers(self) -> list[Any]:
        """The decoder's layers, inside any wrapper for checkpointing or compilation."""
        lists = (one for one in self.decoder.modules() if isinstance(one, nn.ModuleList) and attention_modules(one))
        return [_unwrapped(layer) for layer in next(lists, ())]

    @cached_property
    def checkpoint_wrappers(self) -> int:
        """How many of PyTorch's checkpoint wrappers a layer has, rounded up."""
        return -(-sum(isinstance(module, CheckpointWrapper) for module in self.decoder.modules()) // len(self.layers))

    def refusal(self, reason: str, *fix: str) -> UnsupportedModel:
        return UnsupportedModel(self.name, reason, *fix)

    def check_structure(self) -> None:
        """Refuse what shows without running the model."""
        if self.lm.config.is_encoder_decoder:
            raise self.refusal("it is an encoder-decoder, whose prompt is not the start of the sequence")
        if not self.trunk:
            raise self.refusal("it has no decoder that holds its embeddings and not its head")
        for module in self.decoder.modules():
            kind = type(module).__name__
            if isinstance(module, _ConvNd | _BatchNorm):
                raise self.refusal(f"its decoder has a {kind}, which mixes tokens outside attention")
            for name, value in vars(module).items():
                if "capacity" in name and isinstance(value, int | float) and value > 0:
                    raise self.refusal(f"{kind}.{name} drops tokens by what else is in the batch")
        if not self.layers:
            raise self.refusal("its attention does not go through Transformers' AttentionInterface")
        self.check_wrappers()

    def check_wrappers(self) -> None:
        if units := [module for module in self.trunk[1:] if isinstance(module, FSDPModule)]:
            raise self.refusal(
                f"{type(units[0]).__name__} is an FSDP unit, and its forward is left halfway for each prompt",
                "apply fully_shard to the layers, the tower and the whole model, but not to that module",
            )

    def length_limit(self) -> LengthLimit | None:
        return min([*self.observed.limits, *self._rotary_limits()], default=None)

    def check_length(self, limit: LengthLimit | None, longest: int) -> None:
        if limit and (reason := limit.reason(longest)):
            raise self.refusal(reason, "shorten the prompts or completions, or train it without vlkernels")

    def _rotary_limits(self) -> Iterator[LengthLimit]:
        """Yield a limit for each rotary embedding that switches its frequencies by the batch's longest sequence."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
            kind = each.get("rope_type") or ""
            if "dynamic" in kind or kind == "longrope":
                longest = each.get("original_max_position_embeddings") if kind == "longrope" else None
                # At the limit itself, a dynamic one keeps the frequencies of a longer call before it.
                tokens = longest or self.config.max_position_embeddings - 1
                yield LengthLimit(tokens, f"its {kind} rotary embedding depends on the length of the padded batch")


class MediaModules(nn.Module):
    """All that a model has for its media: every module beside its decoder and its head, and the trunk's own weights.

    It is a view, which owns nothing. It answers `modules`, `parameters` and `requires_grad_`.
    """

    def __init__(self, lm: nn.Module) -> None:
        super().__init__()
        self._lm = (lm,)

    def named_modules(self, *_: object, **__: object) -> Iterator[tuple[str, nn.Module]]:
        (lm,) = self._lm
        decoder, trunk = _decoder_and_trunk(lm)
        parts = [part for part in _beside(trunk, decoder) if not _holds_head(part, lm)]
        members = {*trunk, *(module for part in parts for module in part.modules())}
        return ((name, module) for name, module in lm.named_modules() if module in members)


def attention_modules(root: nn.Module) -> list[Any]:
    return [module for module in root.modules() if interface_forward(module)]


def interface_forward(module: nn.Module) -> Any:
    """Return the `forward` of its class, or of a base class, that looks its attention function up by name."""
    return _interface_forward(cast(type, type(module)))


@cache
def _interface_forward(kind: type) -> Any:
    forwards = (inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base))
    names = ((forward, getattr(getattr(forward, "__code__", None), "co_names", ())) for forward in forwards)
    return next((forward for forward, used in names if "ALL_ATTENTION_FUNCTIONS" in used), None)


def _decoder_and_trunk(lm: PreTrainedModel) -> tuple[Any, list[nn.Module]]:
    """Find the decoder as the innermost model with the embedding table, since `get_decoder` may give a head."""
    embedding = lm.get_input_embeddings()
    steps = next(name for name, module in lm.named_modules() if module is embedding).split(".")
    chain = [lm.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]
    depth = max(depth for depth, module in enumerate(chain) if hasattr(module, "get_decoder"))
    return chain[depth], chain[:depth]


def _beside(trunk: list[nn.Module], decoder: nn.Module) -> list[nn.Module]:
    return [child for module in trunk for child in module.children() if child is not decoder and child not in trunk]


def _holds_head(module: nn.Module, lm: PreTrainedModel) -> bool:
    head = lm.get_output_embeddings()
    return any(inner is head for inner in module.modules())


def _unwrapped(layer: nn.Module) -> nn.Module:
    inner = layer._modules.get("_checkpoint_wrapped_module") or layer._modules.get("_orig_mod")
    return layer if inner is None else _unwrapped(inner)
