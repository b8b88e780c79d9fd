"""Adding up the gradients of packs inside a Transformers `Trainer`, under DDP, FSDP2 or DeepSpeed ZeRO-1 and 2.

The trainer expects one backward pass for each micro-batch, and reduces across ranks in the last one of a step. Packs
have backward passes of their own, as many as each rank needs, and the trainer's then reach no weight.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from vlkernels.ops.derivatives import first_order

if TYPE_CHECKING:
    from transformers import Trainer


class Accumulation:
    """The backward passes of packs on one device, under DDP or under FSDP2."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    @property
    def model(self) -> nn.Module:
        """The module to call for a pass with gradients."""
        return self._trainer.model_wrapped

    def pack(self, is_last: bool) -> AbstractContextManager[object]:
        """Enclose a pack's passes. DDP reduces after the last pack, and FSDP after every one.

        The trainer has turned the reduction off until its last micro-batch. FSDP would hold whole gradients meanwhile.
        A sum that is averaged again stays as it is.
        """
        if isinstance(self.model, FSDPModule):
            self.model.set_requires_gradient_sync(True)
        ddp = getattr(self.model, "_orig_mod", self.model)  # inside torch.compile's wrapper
        is_ddp = isinstance(ddp, nn.parallel.DistributedDataParallel)
        return mock.patch.object(ddp, "require_backward_grad_sync", is_last) if is_ddp else nullcontext()

    def backward(self, loss: Tensor) -> None:
        self._trainer.accelerator.backward(loss)

    def training_step(self) -> AbstractContextManager[object]:
        """Enclose the trainer's own step on a micro-batch."""
        return nullcontext()


class ZeroAccumulation(Accumulation):
    """The same under DeepSpeed, which gets a step's summed gradients in one backward pass.

    ZeRO reduces from a hook on each parameter, and needs all ranks to reach the same ones, once each and in one order.
    Waves, a chunked tower and a rank without pixels all break that. So the packs run inside the engine with those hooks
    off. Until the step ends a rank holds whole gradients, under ZeRO-2 as under ZeRO-1.
    """

    @property
    def model(self) -> nn.Module:
        return without_engine(self._engine)

    @property
    def _engine(self) -> Any:
        return self._trainer.model_wrapped

    @contextmanager
    def pack(self, is_last: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for hooks in filter(None, (weight._post_accumulate_grad_hooks for weight in self.model.parameters())):
                stack.enter_context(mock.patch.dict(hooks, clear=True))
            yield

    def backward(self, loss: Tensor) -> None:
        self._engine.scale(loss).backward()  # by fp16's loss scale

    def training_step(self) -> AbstractContextManager[object]:
        accelerator = self._trainer.accelerator
        backward_and_step = accelerator.deepspeed_engine_wrapped.backward

        def at_end_of_step(_: Tensor, sync_gradients: bool, **options: object) -> None:
            if sync_gradients:
                # Through the engine's call, whose output has the hook that starts its backward pass.
                backward_and_step(self._engine(vlk_job=_HandOverJob(self.model))["zero"], sync_gradients, **options)

        return mock.patch.object(accelerator.deepspeed_engine_wrapped, "backward", at_end_of_step)


class _HandOverJob:
    """Runs in a patched model as a pack's job does."""

    def __init__(self, model: nn.Module) -> None:
        self._trained = [weight for weight in model.parameters() if weight.requires_grad]

    def run(self, lm: nn.Module) -> dict[str, Tensor]:
        return {"zero": _HandOver.apply(*self._trained)}


class _HandOver(torch.autograd.Function):
    """Takes the weights' gradients away, and returns a zero whose backward pass gives them back unscaled."""

    @staticmethod
    def forward(ctx: Any, *weights: nn.Parameter) -> Tensor:
        ctx.gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None
        return torch.zeros((), device=weights[0].device)

    @staticmethod
    @first_order
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(vars(ctx).pop("gradients"))  # with no other reference to them, autograd makes no copy


def accumulation_for(trainer: "Trainer") -> Accumulation:
    return (ZeroAccumulation if trainer.is_deepspeed_enabled else Accumulation)(trainer)


def without_engine(model: nn.Module) -> nn.Module:
    """Return the module inside a DeepSpeed engine, and any other model as it is."""
    return model.get_submodule("module") if type(model).__module__.startswith("deepspeed.") else model


def unsupported_deepspeed(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each setting of a DeepSpeed config that `ZeroAccumulation` does not support, with what to do instead."""
    if config.get("zero_optimization", {}).get("stage") == 3:
        yield (
            "DeepSpeed ZeRO-3",
            "set the stage to 2 in its config, or pass --fsdp in its place",
        )
    if config.get("tensor_parallel", {}).get("autotp_size", 0) > 1:
        yield "DeepSpeed's autotp_size", "leave it out, and use FSDP2 if the weights do not fit"
    if config.get("torch_autocast", {}).get("enabled"):
        yield "DeepSpeed's torch_autocast", "enable its bf16 or fp16 instead"
