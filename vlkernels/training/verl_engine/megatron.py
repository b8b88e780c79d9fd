"""verl's Megatron engine on a model from a patched provider of Megatron-Bridge."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from tensordict import TensorDict
from torch import Tensor, nn
from verl.workers.engine.megatron import transformer_impl

from vlkernels.backends.megatron.advice import reasons_not_to_pack
from vlkernels.backends.megatron.attention import check_config
from vlkernels.backends.megatron.bridge import patch_provider
from vlkernels.frameworks import environment
from vlkernels.frameworks.wrapping import Function
from vlkernels.models import megatron_refusal
from vlkernels.training.packs import RowPack
from vlkernels.training.verl_engine.engine import SharedEngine
from vlkernels.training.verl_engine.passes import Pass, Result

_Step = tuple[Tensor, Callable[[Tensor], Any]]  # what a schedule takes from a forward step


class SharedMegatronEngine(SharedEngine, transformer_impl.MegatronEngineWithLMHead):
    kind, takes_positions = "Megatron", False

    @property
    def model(self) -> nn.Module:
        return self.module[0]

    @property
    def may_weigh_rows(self) -> bool:
        """Under a loss for each token, verl rounds each micro-batch's count down to a context-parallel rank's share."""
        rounds = self.tf_config.calculate_per_token_loss and self.engine_config.context_parallel_size > 1
        return super().may_weigh_rows and not rounds

    def stop_at_batch(self, reason: str) -> None:
        raise ValueError(
            f"vlkernels cannot run this batch, because {reason}. The model has been built for packs, so start the "
            "workers without vlkernels"
        )

    def _build_tf_config(self) -> None:
        super()._build_tf_config()
        if refusal := megatron_refusal(self.model_config.hf_config):
            self.stop_sharing(f"under Megatron, {refusal}; {self.trainer.use_fsdp2}")
        elif self.provider is None:
            self.stop_sharing(f"the model comes from mbridge; {self.trainer.use_bridge}")
        elif self.engine_config.dynamic_context_parallel:
            self.stop_sharing("dynamic_context_parallel is set")
        elif getattr(self, "enable_routing_replay", False):
            self.stop_sharing("router_replay.mode is set")
        elif self.shares:
            settings = vars(self.provider) | {"use_megatron_fsdp": self.engine_config.use_megatron_fsdp}
            try:
                if reasons := reasons_not_to_pack(settings, prefix="", joined=True):
                    raise ValueError(" and ".join(reasons))
                check_config(self.provider)
                patch_provider(self.provider, environment.vision_chunk())
            except (TypeError, ValueError) as error:
                self.stop_sharing(str(error))

    def _maybe_enable_fused_kernels(self) -> None:
        """Turn them off: they would replace the forward that runs packs, which keeps no logits either."""
        if self.shares:
            self.engine_config.use_fused_kernels = False
        super()._maybe_enable_fused_kernels()

    def score_ahead(self, current: Pass) -> None:
        def keep(pack: RowPack, output: Tensor, non_loss_data: bool) -> None:
            current.plan.cache.keep(pack.by_row(output))

        def step(packs: Iterator[RowPack], model: nn.Module) -> _Step:
            pack = next(packs)
            return current.score(model, pack), partial(keep, pack)

        get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=iter(current.plan.ahead),
            model=self.module,
            num_microbatches=len(current.plan.ahead),
            seq_length=1,  # the stages tell each other their shapes
            micro_batch_size=1,
            forward_only=True,
            collect_non_loss_data=True,
        )

    def forward_step(
        self,
        batch_iter: Iterator[TensorDict],
        model: nn.Module,
        logits_processor_func: Function,
        postprocess_micro_batch_func: Function,
    ) -> _Step:
        if (current := self.current) is None:
            return super().forward_step(batch_iter, model, logits_processor_func, postprocess_micro_batch_func)
        pack = next(current.remaining)
        return current.score(model, pack), partial(self._pack_loss, current, pack, postprocess_micro_batch_func)

    def _pack_loss(self, current: Pass, pack: RowPack, postprocess: Function, output: Tensor) -> tuple[Any, ...]:
        """Sum the micro-batches' losses, which `postprocess` scales for the schedule, and their counts of tokens."""
        tokens = torch.zeros((), dtype=torch.int, device=output.device)

        def loss(model_output: dict[str, Tensor], data: TensorDict) -> tuple[Tensor, Result]:
            value, *counted, result = postprocess(model_output, data=data)
            tokens.add_(sum(counted))
            return value, result

        total = current.loss(pack, output, loss)
        return (total, tokens, {}) if self.tf_config.calculate_per_token_loss else (total, {})
