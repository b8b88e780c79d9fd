"""Finding code of the user's that a fused kernel or the packed path would bypass."""

import sys
from collections.abc import Iterable

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from vlkernels.ops.module_code import has_global_hooks, is_own_method, method_of, package_of, wrapper_chain

# What the stock forwards call on themselves, and in their Python module, and we do not.
_METHODS = (
    *("forward", "get_image_features", "get_video_features", "get_placeholder_mask", "_deepstack_process"),
    *("get_rope_index", "get_vision_position_ids", "compute_3d_position_ids"),
    *("rot_pos_emb", "get_window_index", "permute_input_for_window_attn"),
)
_FUNCTIONS = (
    *("apply_rotary_pos_emb", "apply_multimodal_rotary_pos_emb", "apply_rotary_pos_emb_vision", "rotate_half"),
    *("eager_attention_forward", "get_vision_window_index"),
)
_EQUIVALENT = ("transformers", "liger_kernel", "kernels")  # the packages whose versions compute what the stock one does
_CALLED = ("__call__", "forward", "_norm", "_conv_forward")  # what a call of a leaf that we fuse runs


def is_plain(module: nn.Module, class_suffix: str | tuple[str, ...]) -> bool:
    """Tell whether a kernel may stand in for the module without skipping an adapter, FSDP unit, hook or patch."""
    if torch.compiler.is_compiling():  # the compiler fuses the module's own code, and notices when that changes
        return False
    kind = type(module)
    stock = kind.__module__.startswith(("torch.nn.modules", "transformers.")) and kind.__name__.endswith(class_suffix)
    return stock and is_unmodified(module)


def is_unmodified(module: nn.Module) -> bool:
    """Tell whether calling it runs only what its class was written with: no hook, and no method that was replaced."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    if hooked or has_global_hooks() or not vars(module).keys().isdisjoint(_CALLED):
        return False
    kind: type = type(module)
    return all(is_own_method(kind, getattr(kind, name)) for name in _CALLED if hasattr(kind, name))


def overridden(modules: Iterable[nn.Module]) -> str | None:
    """Name the first method or function of these modules that is not Transformers' own, whenever it was replaced.

    A `forward` on the instance is not looked at. One from before the patch is refused then, and a later one calls ours.
    """
    one_of_each: dict[type, nn.Module] = {}
    for module in modules:
        one_of_each[type(module)] = module
        if name := next((name for name in _METHODS[1:] if name in vars(module)), None):
            return f"{type(module).__name__}.{name}"
    return next(filter(None, map(_overridden_in_class, one_of_each.values())), None)


def _overridden_in_class(module: nn.Module) -> str | None:
    kind: type = type(module)
    for name in _METHODS:
        if chain := list(wrapper_chain(method_of(kind, name))):
            is_borrowed = package_of(chain[-1]) == "transformers" and not is_own_method(kind, chain[-1])
            if is_borrowed or not is_equivalent(chain[0]):
                return f"{kind.__name__}.{name}"
    home = next((base.__module__ for base in kind.__mro__ if base.__module__.startswith("transformers.models.")), "")
    for name in _FUNCTIONS:
        if not is_equivalent(getattr(sys.modules.get(home), name, None)):
            return f"{home}.{name}"
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", None) or ""
    if "/" not in implementation and not is_equivalent(ALL_ATTENTION_FUNCTIONS.get(implementation)):  # not the Hub's
        return f"the attention function {implementation!r}"
    return None


def is_equivalent(function: object) -> bool:
    """Tell whether the function, and all that it wraps, is the stock one or a library's faster form of it."""
    return all(package_of(part) in _EQUIVALENT for part in wrapper_chain(function))
