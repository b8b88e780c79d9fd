"""Noticing that gradients were touched while a part of them is still to come."""

from weakref import ref

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle


class GradientWatch:
    """From the first `before_backward` on, only backward passes may change the trained parameters' gradients.

    FSDP2 adds to its shards' gradients without a hook, so of those it sees only that they were set to None.
    """

    def __init__(self, model: nn.Module) -> None:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._trained = [parameter for parameter in trained if isinstance(parameter, DTensor)] or trained
        self._seen: list[tuple[nn.Parameter, ref[Tensor], int]] = []  # each with its gradient, and that one's version
        self._hooks: list[RemovableHandle] | None = None
        self._running: int | None = None  # the id of a backward pass that has begun and not ended

    def before_backward(self) -> None:
        """Call this within a backward pass whose gradient is to be completed later."""
        if self._running != torch._C._current_graph_task_id():
            self._check_gradients()
        if self._hooks is None:
            plain = (one for one in self._trained if one.requires_grad and not isinstance(one, DTensor))
            self._hooks = [one.register_post_accumulate_grad_hook(self._follow) for one in plain]
        self._follow()

    def check(self) -> None:
        """Raise unless the rest of the gradient can be added now."""
        self._check_gradients()
        if self._hooks is not None and not all(parameter.requires_grad for parameter in self._trained):
            raise _incomplete("trained parameters have been frozen, as by a switch of adapters,")

    def stop(self) -> None:
        for hook in self._hooks or ():
            hook.remove()
        self._seen, self._hooks, self._running = [], None, None

    def _check_gradients(self) -> None:
        if self._running is not None:
            raise _incomplete("a backward pass has failed")
        for parameter, seen, version in self._seen:
            now = parameter.grad
            if now is None or (not isinstance(now, DTensor) and (now is not seen() or now._version != version)):
                raise _incomplete("gradients have been zeroed, clipped or scaled")

    def _follow(self, *_: Tensor) -> None:
        """Note the gradients when this backward pass has ended, after the callbacks in which DDP and FSDP set them."""
        if self._running is None:
            self._running, queue = torch._C._current_graph_task_id(), torch.autograd.Variable._execution_engine
            queue.queue_callback(lambda: queue.queue_callback(self._note))

    def _note(self) -> None:
        self._seen = [(one, ref(one.grad), one.grad._version) for one in self._trained if one.grad is not None]
        self._running = None


def _incomplete(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} inside a shared_prompts block, where the gradient through the prompts is still to come, so the sum "
        "would be wrong; do that after the block, and to retry a wave zero the gradients and start a new block"
    )
