"""What modules were like in forward, so that work redone in backward is the same work."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from vlkernels.ops.module_code import GLOBAL_HOOKS, Hook, global_hooks, is_tracker, method_of

_SCALARS = {bool, int, float, str}
_HOOKS = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
_CONTAINERS = {*_HOOKS, "_backward_hooks", "_backward_pre_hooks", "_active_adapter", "scaling"}  # the last two: PEFT's


class ModuleState:
    """Switches can be put back: the mode, adapters, hooks, what is trained, any number or string on a module.

    Weights cannot be, without a copy, so a change to them raises, as it does in autograd. A write through
    `.data` is left to `runtime.weight_guard`.
    """

    def __init__(self, *roots: nn.Module) -> None:
        modules: list[Any] = [m for root in roots for m in root.modules()] if torch.is_grad_enabled() else []
        self._modules = [(module, _switches(module), _parts(module)) for module in modules]
        self._weights, self._global_hooks = weights_of(modules), global_hooks()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """During backward, the modules are inside as they were when this was made. In forward it does nothing."""
        if torch._C._current_graph_task_id() == -1:
            yield
            return
        with ExitStack() as undo:
            if (hooks := global_hooks()) != self._global_hooks:
                undo.callback(_set_global_hooks, hooks)
                _set_global_hooks(self._global_hooks)
            for weight in self._weights:
                if weight.has_changed():
                    raise changed_error(f"{weight} was modified or replaced")
                if weight.tensor.requires_grad != weight.trained:
                    undo.callback(weight.tensor.requires_grad_, not weight.trained)
                    weight.tensor.requires_grad_(weight.trained)
            for module, switches, parts in self._modules:
                now = _parts(module)
                for name, part in parts.items():
                    if now.get(name) != part:
                        raise changed_error(f"{type(module).__name__}.{name} was changed")
                attributes = vars(module)
                for name, value in switches.items():
                    if (current := attributes.get(name, value)) is not value and not _equal(current, value):
                        undo.callback(attributes.__setitem__, name, current)
                        attributes[name] = value if type(value) in _SCALARS else value.copy()
            yield


class Weight:
    """A parameter as autograd knows it: its identity, its version and its storage."""

    def __init__(self, module: nn.Module, name: str, tensor: Tensor, watch_version: bool) -> None:
        self.module, self.name, self.tensor, self.trained = module, name, tensor, tensor.requires_grad
        self._version = tensor._version if watch_version and not tensor.is_inference() else None
        self._storage = ref(tensor.untyped_storage()) if type(tensor) is nn.Parameter else None

    def __str__(self) -> str:
        return f"{type(self.module).__name__}.{self.name}"

    def has_changed(self) -> bool:
        current = self.module._parameters.get(self.name)
        # FSDP puts a parameter's shard and its gathered copy in each other's place.
        swapped = isinstance(current, DTensor) or isinstance(self.tensor, DTensor)
        return (
            (current is not self.tensor and not swapped)
            or (self._version is not None and self._version != self.tensor._version)
            or (self._storage is not None and self._storage() is not self.tensor.untyped_storage())
        )


def weights_of(modules: Sequence[Any]) -> list[Weight]:
    # PEFT's LoRA on a bare parameter parametrizes it anew in each call, which counts as a write.
    rewritten = {id(module.get_param()) for module in modules if hasattr(type(module), "get_param")}
    return [
        Weight(module, name, tensor, watch_version=id(tensor) not in rewritten)
        for module in modules
        for name, tensor in module._parameters.items()
        if tensor is not None
    ]


def _set_global_hooks(wanted: list[dict[int, Hook]]) -> None:
    for hooks, others in zip(GLOBAL_HOOKS, wanted, strict=True):
        trackers = {key: hook for key, hook in hooks.items() if is_tracker(hook)}
        hooks.clear()
        hooks.update(trackers | others)


def _switches(module: nn.Module) -> dict[str, Any]:
    return {
        name: value if type(value) in _SCALARS else value.copy()
        for name, value in vars(module).items()
        if type(value) in _SCALARS or (name in _CONTAINERS and isinstance(value, list | dict))
    }


def _parts(module: nn.Module) -> dict[str, Any]:
    attributes = vars(module)
    merged = tuple(attributes.get("merged_adapters", ()))  # PEFT merges through `.data`
    forwards = attributes.get("forward"), method_of(type(module), "forward")
    return {**module._modules, "forward": forwards, "merged_adapters": merged}


def _equal(current: Any, value: Any) -> bool:
    return type(current) is type(value) and current == value


def changed_error(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} between forward and backward, which runs that module again or reads its weights, and would give a "
        "wrong gradient; call backward before you step the optimizer, load or merge weights, replace a forward, or "
        "patch or unpatch the model"
    )
