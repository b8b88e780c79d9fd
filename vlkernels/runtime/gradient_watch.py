"""Noticing that gradients were touched while a part of them is still to come."""

from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from vlkernels.layout.transfers import has_values
from vlkernels.runtime.stored_weights import fsdp_parameters


class GradientWatch:
    """From the first `before_backward` on, only backward passes may change the trained parameters' gradients.

    Version counters miss a write through `.data` and the foreach ops on FSDP2's shards, so norms are compared too.
    """

    def __init__(self, model: nn.Module) -> None:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        sharded = fsdp_parameters()
        units = {id(unit.unsharded_param): unit for unit in sharded.values() if hasattr(unit, "_unsharded_param")}
        # A weight that FSDP2 has gathered now gets its gradient in its shard.
        self._trained = [units[id(one)].sharded_param if id(one) in units else one for one in trained]
        self._seen: list[tuple[nn.Parameter, ref[Tensor], int]] = []  # each with its gradient, and that one's version
        self._norms: Tensor | None = None  # of those gradients
        self._was_touched = False  # whether a later backward pass found them changed
        self._hooks: list[RemovableHandle] | None = None
        self._running: int | None = None  # the id of a backward pass that has begun and not ended

    def before_backward(self) -> None:
        """Call this within a backward pass whose gradient is to be completed later."""
        if self._running != torch._C._current_graph_task_id():
            self._check_gradients()
        if self._hooks is None:
            trained = (one for one in self._trained if one.requires_grad)  # FSDP2 calls these hooks of its shards too
            self._hooks = [one.register_post_accumulate_grad_hook(self._after_accumulation) for one in trained]
        self._follow()

    def check(self) -> None:
        """Raise unless the rest of the gradient can be added now."""
        self._check_gradients()
        if self._hooks is not None and not all(parameter.requires_grad for parameter in self._trained):
            raise _incomplete("trained parameters have been frozen, as by a switch of adapters,")

    def stop(self) -> None:
        for hook in self._hooks or ():
            hook.remove()
        self._seen, self._norms, self._hooks, self._running = [], None, None, None

    def _check_gradients(self) -> None:
        if self._running is not None:
            raise _incomplete("a backward pass has failed")
        if self._was_touched or not self._are_as_noted():
            raise _incomplete("gradients have been zeroed, clipped or scaled")

    def _are_as_noted(self, but: Tensor | None = None) -> bool:
        for parameter, seen, version in (entry for entry in self._seen if entry[0] is not but):
            if (now := parameter.grad) is None or now is not seen() or now._version != version:
                return False
        noted, norms = self._norms, self._current_norms()
        if noted is None or norms is None:
            return True
        if noted.shape != norms.shape:
            return False
        changed = int((~torch.isclose(noted, norms, 0, 0, equal_nan=True)).sum())
        return changed <= (but is not None)

    def _current_norms(self) -> Tensor | None:
        gradients = [one.grad for one, _, _ in self._seen if one.grad is not None]
        values = [getattr(gradient, "_local_tensor", gradient) for gradient in gradients]
        if not (values := [one for one in values if has_values(one) and not one.is_sparse]):
            return None
        dtype = torch.float64 if any(one.dtype == torch.float64 for one in values) else torch.float32
        return torch.stack([norm.to(values[0].device) for norm in torch._foreach_norm(values, 2, dtype=dtype)])

    def _after_accumulation(self, parameter: Tensor) -> None:
        """An ordinary backward pass shows itself with its first gradient, when the others must still be as noted."""
        if self._running is None and not self._are_as_noted(but=parameter):
            self._was_touched = True
        self._follow()

    def _follow(self) -> None:
        """Note the gradients when this backward pass has ended, after the callbacks in which DDP and FSDP set them."""
        if self._running is None:
            self._running, queue = torch._C._current_graph_task_id(), torch.autograd.Variable._execution_engine
            queue.queue_callback(lambda: queue.queue_callback(self._note))

    def _note(self) -> None:
        self._was_touched |= any(one.grad is not seen() for one, seen, _ in self._seen)
        self._seen = [(one, ref(one.grad), one.grad._version) for one in self._trained if one.grad is not None]
        self._norms, self._running = self._current_norms(), None


def _incomplete(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} inside a shared_prompts block, where the gradient through the prompts is still to come, so the sum "
        "would be wrong; do that after the block, and to retry a wave zero the gradients and start a new block"
    )
