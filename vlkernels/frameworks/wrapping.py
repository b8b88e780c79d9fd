"""Wrapping a framework's function, for the places where it offers no hook."""

from collections.abc import Callable
from functools import wraps
from typing import Any

Function = Callable[..., Any]


def around(owner: object, name: str) -> Callable[[Function], Function]:
    """Make a decorator that installs a function as `owner.name`. It is given the stock one as its first argument."""

    def install(wrapper: Function) -> Function:
        stock = getattr(owner, name)

        @wraps(stock)
        def wrapped(*args: object, **kwargs: object) -> Any:
            return wrapper(stock, *args, **kwargs)

        setattr(owner, name, wrapped)
        return wrapped

    return install
