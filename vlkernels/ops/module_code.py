"""Whose code a module's call runs: its class's own `forward`, one that was put in its place, and hooks."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import FunctionType, MethodType

from torch.nn.modules import module as all_modules

Hook = Callable[..., object]

GLOBAL_FORWARD_HOOKS: tuple[dict[int, Hook], ...] = (
    all_modules._global_forward_pre_hooks,
    all_modules._global_forward_hooks,
)
GLOBAL_HOOKS = (*GLOBAL_FORWARD_HOOKS, all_modules._global_backward_pre_hooks, all_modules._global_backward_hooks)
_TRACKERS = ("torch.utils.module_tracker", "torch.distributed._tools.mod_tracker")


def global_hooks() -> list[dict[int, Hook]]:
    """Return a copy of each of `GLOBAL_HOOKS`, without PyTorch's trackers."""
    return [{key: hook for key, hook in hooks.items() if not is_tracker(hook)} for hooks in GLOBAL_HOOKS]


def has_global_hooks() -> bool:
    return any(GLOBAL_HOOKS) and any(global_hooks())


def is_tracker(hook: Hook) -> bool:
    """Whether this is a hook by which PyTorch's FLOP counter or memory tracker learns the current module's name."""
    return home_of(hook) in _TRACKERS


def bare(function: object) -> object:
    """Return the function inside any bound methods and partials."""
    while type(function) in (MethodType, partial):
        function = function.func if isinstance(function, partial) else function.__func__  # type: ignore[attr-defined]
    return function


def home_of(function: object) -> str:
    """Name the Python module in which a callable was written. `functools.wraps` forges `__module__`, but not this."""
    function = bare(function)
    return function.__globals__.get("__name__", "") if type(function) is FunctionType else type(function).__module__


def package_of(function: object) -> str:
    return home_of(function).partition(".")[0]


def wrapper_chain(function: object) -> Iterator[object]:
    """Yield a function, and then each that it declares to wrap."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None) if type(function) is FunctionType else None


def method_of(kind: type, name: str) -> object:
    """Return what the class or its nearest base holds under this name, unbound, or None."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


@lru_cache(maxsize=512)
def is_own_method(kind: type, method: object) -> bool:
    """Whether this very function was written in the body of the class or of a base. A decorator's was not."""
    if type(method) is not FunctionType:
        return False
    place = home_of(method), method.__code__.co_qualname.rpartition(".")[0]
    return any(place == (base.__module__, base.__qualname__) for base in kind.__mro__)
