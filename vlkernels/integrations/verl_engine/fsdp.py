"""verl's FSDP2 engine on a patched model. Its Ulysses group is the context-parallel group."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from verl.utils.device import get_device_name
from verl.workers.engine.fsdp import transformer_impl

from vlkernels import environment
from vlkernels.integrations.hf.patching import patch, unpatch
from vlkernels.integrations.verl_engine.engine import Pass, SharedEngine


class SharedFSDPEngine(SharedEngine, transformer_impl.FSDPEngineWithLMHead):
    kind, takes_positions = "FSDP2", True
    _apply_stock_patches: Callable[[], None] | None = None

    def _build_module(self) -> nn.Module:
        """verl's own patches change Transformers' classes for good, so they wait until a pack cannot serve."""
        build = super()._build_module
        if not self.shares:
            return build()
        home = sys.modules[build.__globals__["__name__"]]  # Trinity-RFT has a builder and patches of its own
        stock_patches = home.apply_monkey_patch

        def hold_back(model: nn.Module, **options: Any) -> None:
            def apply() -> None:
                unpatch(model)
                stock_patches(model=model, **options)

            self._apply_stock_patches = apply

        with mock.patch.object(home, "apply_monkey_patch", hold_back):
            module = build()
        options = {"vision_chunk": environment.vision_chunk(), "offload": self.model_config.enable_activation_offload}
        try:
            patch(module, self.ulysses_parallel_group, **options)
        except (TypeError, ValueError) as error:
            self.stop_sharing(str(error))
        return module

    def _build_fsdp_module(self, module: nn.Module) -> nn.Module:
        """verl's offloading counts on one call of each layer, which a chunked tower does not make. Ours stands in."""
        if not self.shares:
            return super()._build_fsdp_module(module)
        with mock.patch.object(transformer_impl, "enable_activation_offloading", lambda *_: None):
            return super()._build_fsdp_module(module)

    def stop_sharing(self, reason: str) -> None:
        if self.shares and self._apply_stock_patches:
            self._apply_stock_patches()
        super().stop_sharing(reason)

    def score_ahead(self, current: Pass) -> None:
        for pack in current.plan.ahead:
            with self._autocast():
                scores = pack.part(current.score(self.module, pack))
            current.plan.known.update(zip(pack.rows, scores.rows, strict=True))

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> tuple[Tensor, dict[str, Any]]:
        if (current := self.current) is None:
            return super().forward_step(micro_batch, loss_function, forward_only)
        with self._autocast():
            pack = next(current.remaining)
            return current.loss(pack, current.score(self.module, pack), partial(self._loss, loss_function)), {}

    def _loss(self, loss_function: Any, output: dict[str, Tensor], data: Any) -> tuple[Tensor, dict[str, Any]]:
        loss, metrics = torch.ones(()), {}
        if loss_function is not None:
            loss, metrics = loss_function(model_output=output, data=data, dp_group=self.get_data_parallel_group())
        return loss, {"loss": loss.item(), "metrics": metrics}

    def _autocast(self) -> torch.autocast:
        enabled = self._autocast_dtype != torch.float32
        return torch.autocast(get_device_name(), self._autocast_dtype if enabled else None, enabled)
