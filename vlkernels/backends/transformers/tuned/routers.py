"""A mixture of experts' router logits, for the thread that asks for them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from vlkernels.backends.transformers.replacement import Replacement

_thread = threading.local()


def router_forward(call: Replacement, *args: object, **kwargs: object) -> object:
    output = call.stock(*args, **kwargs)
    if (recorded := getattr(_thread, "recorded", None)) is not None:
        recorded.append(output[0])
    return output


@contextmanager
def recording_routers(wanted: bool) -> Iterator[list[Tensor]]:
    """Yield a list that gets the logits, [tokens, experts], of each router that runs inside, if they are wanted."""
    recorded: list[Tensor] = []
    outer, _thread.recorded = getattr(_thread, "recorded", None), recorded if wanted else None
    try:
        yield recorded
    finally:
        _thread.recorded = outer
