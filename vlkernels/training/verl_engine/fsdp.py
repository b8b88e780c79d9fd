"""verl's FSDP2 engine on a patched model. Its Ulysses group is the context-parallel group."""

import sys
from collections.abc import Callable
from functools import partial
from inspect import signature
from unittest import mock
from weakref import WeakSet

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor, nn
from verl.utils.device import get_device_id, get_device_name
from verl.workers.engine.fsdp import transformer_impl

from vlkernels.backends.protocol import LogprobOptions
from vlkernels.backends.transformers.call_checks import check_model
from vlkernels.backends.transformers.generic import UnsupportedModel
from vlkernels.backends.transformers.parts import find_lm, parts_of
from vlkernels.backends.transformers.patching import patch, unpatch
from vlkernels.frameworks import environment
from vlkernels.frameworks.wrapping import Function
from vlkernels.training.logprobs import score_ahead
from vlkernels.training.packs import Plan, RowPack
from vlkernels.training.verl_engine.engine import SharedEngine
from vlkernels.training.verl_engine.passes import Pass, Result
from vlkernels.training.waves import Waves

_holding_back: WeakSet["SharedFSDPEngine"] = WeakSet()


class SharedFSDPEngine(SharedEngine, transformer_impl.FSDPEngineWithLMHead):
    kind, takes_positions = "FSDP2", True
    _held_back: list[Callable[[], None]]  # the steps of verl's set-up that would make the model stock

    def _build_module(self) -> nn.Module:
        """Hold back verl's own patches, which change Transformers' classes for good and have no switch."""
        build = super()._build_module
        if not self.shares:
            return build()
        home = sys.modules[build.__globals__["__name__"]]  # Trinity-RFT has a builder and patches of its own
        stock_patches = home.apply_monkey_patch

        def hold_back(model: nn.Module, **options: object) -> None:
            source = model.__module__  # where verl looks for what to patch; FSDP2 will change the class

            def apply() -> None:
                unpatch(model)
                with mock.patch.object(type(model), "__module__", source):
                    stock_patches(model=model, **options)
                self.pass_packed_cu_seqlens = "cu_seqlens" in signature(model.forward).parameters

            self._held_back = [apply]
            _holding_back.add(self)

        with mock.patch.object(home, "apply_monkey_patch", hold_back):
            module = build()
        options = {"vision_chunk": environment.vision_chunk(), "offload": self.model_config.enable_activation_offload}
        try:
            if reason := _patched_by_trainer(module):
                raise ValueError(reason)
            patch(module, self.ulysses_parallel_group, **options)
            self.architecture = parts_of(find_lm(module)).architecture  # generic, if remote code has its own forward
        except (TypeError, ValueError) as error:
            self.stop_sharing(str(error))
        return module

    def _build_fsdp_module(self, module: nn.Module) -> nn.Module:
        """Hold back verl's offloading, which counts on one call of each layer, unlike a chunked tower. Ours runs."""
        if not self.shares:
            return super()._build_fsdp_module(module)
        stock_offload = transformer_impl.enable_activation_offloading

        def hold_back(*args: object, **kwargs: object) -> None:
            self._held_back.append(partial(stock_offload, *args, **kwargs))

        with mock.patch.object(transformer_impl, "enable_activation_offloading", hold_back):
            module = super()._build_fsdp_module(module)
        try:
            with self._autocast():
                check_model(module)  # now, while the weights are on the device
        except UnsupportedModel as error:
            self.stop_sharing(str(error))
        return module

    def reason_not_to_share(self, data: TensorDict) -> str | None:
        return super().reason_not_to_share(data) or _patched_by_trainer(self.module) or self._passed_limit(data)

    def _passed_limit(self, data: TensorDict) -> str | None:
        """Some generic models are plainly causal only up to a length, such as that of a sliding window."""
        if (limit := parts_of(find_lm(self.module)).length_limit()) is None:
            return None
        dist.all_reduce(longest := data["input_ids"].offsets().diff().max().to(get_device_id()), dist.ReduceOp.MAX)
        return limit.reason(int(longest))

    def stop_sharing(self, reason: str) -> None:
        """Make up for what was held back. verl's patches reach the process's other models, so those stop too."""
        super().stop_sharing(reason)
        while _holding_back:
            engine = _holding_back.pop()
            engine.shares = False
            for step in engine._held_back:
                step()

    def in_waves(self, plan: Plan, idle: list[int]) -> Plan:
        waves = Waves(self._autocast, idle, environment.pack_samples())
        with self._autocast():
            return waves.planned(self.module, plan)

    def score_ahead(self, current: Pass) -> None:
        with self._autocast():
            score_ahead(self.module, current.plan, current.temperature, current.entropy)

    def forward_step(
        self, micro_batch: TensorDict, loss_function: Function, forward_only: bool
    ) -> tuple[Tensor, Result]:
        if (current := self.current) is None:
            return super().forward_step(micro_batch, loss_function, forward_only)

        def loss_of(pack: RowPack, output: Tensor) -> Tensor:
            with self._autocast():
                return current.loss(pack, output, partial(self._loss, loss_function))

        pack = next(current.remaining)
        if current.plan.waves and not forward_only:
            options = LogprobOptions(current.temperature, current.entropy)
            current.plan.waves.train(self.module, pack, options, loss_of, self._backward)
            return torch.zeros(
                (), device=get_device_id(), requires_grad=True
            ), {}  # verl's own backward has no more to do
        with self._autocast():
            return loss_of(pack, current.score(self.module, pack)), {}

    def _backward(self, loss: Tensor) -> None:
        scaler = getattr(self, "scaler", None)
        (loss if scaler is None else scaler.scale(loss)).backward()

    def _loss(
        self, loss_function: Function | None, output: dict[str, Tensor], data: TensorDict
    ) -> tuple[Tensor, Result]:
        loss, metrics = torch.ones(()), {}
        if loss_function is not None:
            loss, metrics = loss_function(model_output=output, data=data, dp_group=self.get_data_parallel_group())
        return loss, {"loss": loss.item(), "metrics": metrics}

    def _autocast(self) -> torch.autocast:
        enabled = self._autocast_dtype != torch.float32
        return torch.autocast(get_device_name(), self._autocast_dtype if enabled else None, enabled)


def _patched_by_trainer(model: nn.Module) -> str | None:
    """Say which class has a forward of the trainer's. A stock engine, such as a critic's, puts it there."""
    for kind in dict.fromkeys(type(module) for module in model.modules()):
        if getattr(kind.forward, "__module__", "").startswith(("verl.", "trinity.")):
            name = kind.__name__.removeprefix("FSDP")
            return f"another model in this process, such as a critic, has had verl replace {name}.forward"
    return None
