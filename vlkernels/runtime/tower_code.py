"""Whether a tower gives the same features each time, so that they may be kept.

That cannot be known of code that we have not seen, which may read a flag, a counter or random numbers. A hook that
only looks, such as one that counts calls, is told from the others by watching it while the tower runs.
"""

import dis
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from types import CodeType

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from vlkernels.ops.module_code import GLOBAL_FORWARD_HOOKS, Hook, bare, method_of, package_of, wrapper_chain

# The packages whose modules and hooks depend on nothing but weights, adapters' switches and dropout.
LIBRARIES = {
    *("vlkernels", "torch", "transformers", "peft", "accelerate", "liger_kernel", "bitsandbytes", "torchao"),
    *("megatron", "transformer_engine", "apex", "mcore_bridge", "swift"),
}
_DROPOUT_RATES = ("p", "dropout", "attention_dropout", "hidden_dropout", "drop_prob")

_only_looks: dict[CodeType, bool] = {}  # for each hook that has been watched


def why_unrepeatable(tower: nn.Module, trust_new_hooks: bool = False) -> str | None:
    """Name what may make the tower's next features differ from its last, other than its weights.

    A hook that has not been watched yet is such a thing, unless `trust_new_hooks` is set.
    """
    for module in tower.modules():
        name, attributes = type(module).__name__, vars(module)
        for forward in (method_of(type(module), "forward"), None if _is_entered(module) else attributes.get("forward")):
            if any(package_of(function) not in LIBRARIES for function in wrapper_chain(forward)):
                return f"{name} has a custom forward"
        rates = [attributes.get(rate) for rate in _DROPOUT_RATES]
        if module.training and any(isinstance(rate, float) and rate > 0 for rate in rates):
            return f"{name} applies dropout in training mode"
        if module.training and attributes.get("track_running_stats"):
            return f"{name} uses the batch's statistics in training mode"
    for hooks, key in _custom_hooks(tower):
        if (code := _code_of(hooks[key])) is None or not _only_looks.get(code, trust_new_hooks):
            return f"the hook {getattr(hooks[key], '__qualname__', hooks[key])} may change its results"
    return None


@contextmanager
def watching_hooks(tower: nn.Module) -> Iterator[None]:
    """Learn which of the hooks that run inside leave their module's inputs and outputs as they are."""
    watched = [(hooks, key, hooks[key]) for hooks, key in _custom_hooks(tower) if _code_of(hooks[key])]
    for hooks, key, hook in watched:
        hooks[key] = partial(_run_watched, hook)
    try:
        yield
    finally:
        for hooks, key, hook in watched:
            if key in hooks:  # a hook may remove itself
                hooks[key] = hook


def _run_watched(hook: Hook, module: nn.Module, *values: object) -> object:
    before = _state_of(values)
    result = hook(module, *values)
    if before is not None and (code := _code_of(hook)):
        is_idle = before == _state_of(values) and (result is None or result is values[-1])
        _only_looks[code] = _only_looks.get(code, True) and is_idle and not _chooses_its_result(code)
    return result


def _state_of(values: object) -> list[tuple[int, int]] | None:
    """Identify the tensors and their versions, or return None in inference mode, where a write leaves no trace."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return None if any(x.is_inference() for x in tensors) else [(id(x), x._version) for x in tensors]


@cache
def _chooses_its_result(code: CodeType) -> bool:
    """Tell whether it has a branch and can return a value, as a hook that is switched off for now does."""
    steps = list(dis.get_instructions(code))
    returns_value = any(
        step.opname == "RETURN_VALUE" and (step.is_jump_target or (last.opname, last.argval) != ("LOAD_CONST", None))
        for last, step in pairwise(steps)
    )
    return returns_value and any(step.is_jump_target for step in steps)


def _is_entered(module: nn.Module) -> bool:
    """Tell whether it is the patched model, which a generic tower includes. Its wrappers and hooks see no features."""
    return "_vlkernels" in vars(module)


def _code_of(hook: Hook) -> CodeType | None:
    return getattr(bare(hook), "__code__", None)


def _custom_hooks(tower: nn.Module) -> list[tuple[dict[int, Hook], int]]:
    modules = [module for module in tower.modules() if not _is_entered(module)]
    tables = [hooks for module in modules for hooks in (module._forward_pre_hooks, module._forward_hooks)]
    return [
        (hooks, key)
        for hooks in (*GLOBAL_FORWARD_HOOKS, *tables)
        for key, hook in hooks.items()
        if package_of(hook) not in LIBRARIES
    ]
