"""What a tuned family of models says about itself. Classes and modules go by name, so that nothing imports torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vlkernels.models.sizes import Published
from vlkernels.packing.architecture import Architecture

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class TowerSpec:
    """A family's vision tower in Transformers."""

    attribute: str  # of the base model
    classes: tuple[str, ...]
    code: str  # the module that runs it in chunks, with the functions of `models.towers.TowerCode`
    has_deepstack: bool


@dataclass(frozen=True)
class MegatronSpec:
    """The import paths of a family's own classes in the libraries that build Megatron models."""

    bridge_providers: tuple[str, ...] = ()  # Megatron-Bridge's, unless it is the plain `GPTModelProvider`
    bridge_hooks: tuple[str, ...] = ()  # the methods that are replaced there
    mcore_bridge_hooks: tuple[str, ...] = ()
    bridge_whole_tower: str | None = None  # the attribute at which Bridge's model holds Transformers' own tower
    # Adds what the family reads from its tower's config to what a provider says, since that has no whole config.
    with_vision: Callable[[Architecture, "PreTrainedConfig"], Architecture] = lambda architecture, vision: architecture


@dataclass(frozen=True)
class Family:
    """A family, in the terms of Transformers, whose config every backend has."""

    name: str
    classes: dict[str, str]  # the language model's class for each `model_type`
    architecture: Callable[["PreTrainedConfig"], Architecture]
    published: Published  # the released models' sizes, for the planner
    routers: tuple[str, ...]  # the classes whose first output is a mixture of experts' router logits
    zero_centered_norms: tuple[str, ...] = ()  # the RMSNorm classes that scale by 1 + weight
    has_recurrent_layers: bool = False
    # Whether a config is one that only the generic path runs, and with that path's checks on each call.
    needs_generic_path: Callable[["PreTrainedConfig"], bool] = lambda config: False
    is_generic_if_modified: bool = False  # such a model, with code of its user's, is otherwise refused
    needs_token_types: bool = False  # without `mm_token_type_ids`, the stock model places images and videos as text
    loss_options_since: tuple[int, ...] = ()  # the first Transformers whose model hands its keywords to the loss
    decoder: str | None = None  # its attribute on the base model, unless it is the base model
    tower: TowerSpec | None = None
    processing: str | None = None  # the module that builds prompts for its processor
    megatron: MegatronSpec | None = None

    @property
    def runs_on_megatron(self) -> bool:
        return self.megatron is not None
