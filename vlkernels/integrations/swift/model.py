"""mcore-bridge's Qwen3-VL with our attention and chunked tower, and a forward for packs."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from mcore_bridge.model import MultimodalGPTModel
from mcore_bridge.model.mm_gpts.qwen3_vl import Qwen3VLLoader, Qwen3VLTransformerBlock
from torch import Tensor

from vlkernels import environment
from vlkernels.integrations.hf import chunked_tower
from vlkernels.integrations.megatron.fusion import unfuse_weight_gradients
from vlkernels.integrations.megatron.partitioned import carrying
from vlkernels.integrations.megatron.specs import with_core_attention
from vlkernels.integrations.swift.balance import Balance
from vlkernels.integrations.swift.embedding import embed
from vlkernels.integrations.swift.groups import Group
from vlkernels.integrations.swift.head import score
from vlkernels.integrations.swift.job import Job
from vlkernels.ops.module_state import ModuleState
from vlkernels.rules import DEFAULT_CHUNK_PATCHES
from vlkernels.runtime.settings import Settings

_EVERY_TOKEN = "every token"  # in place of the mask of visual tokens, when a level has a row for each token


@dataclass(frozen=True)
class Request:
    group: Group
    temperature: float = 1.0
    entropy: bool = False
    micro_batch_weight: float = 1.0  # see `Balance`


class Block(Qwen3VLTransformerBlock):
    def _layer_forward(
        self, layer: Any, hidden_states: Tensor, vlk_balance: Balance | None = None, **kwargs: Any
    ) -> Any:
        """The balance is an argument, so that a recomputed layer gets its own pack's."""
        with nullcontext() if vlk_balance is None else vlk_balance.applied_to(layer):
            return super()._layer_forward(layer, hidden_states, **kwargs)

    def _deepstack_process(self, hidden_states: Tensor, visual_pos_masks: Any, visual_embeds: Tensor) -> Tensor:
        if visual_pos_masks is _EVERY_TOKEN:
            return hidden_states + visual_embeds.to(hidden_states.dtype)
        return super()._deepstack_process(hidden_states, visual_pos_masks, visual_embeds)


class Model(MultimodalGPTModel):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.vision_chunk = environment.vision_chunk() or DEFAULT_CHUNK_PATCHES
        if self._tower() is not None:
            chunked_tower(self._tower(), Settings(vision_chunk=self.vision_chunk))

    def forward(self, *args: Any, vlk_request: Request | None = None, **kwargs: Any) -> Tensor:
        """For a request, the last stage returns what `score` does, and the others their hidden states."""
        if vlk_request is None:
            return super().forward(*args, **kwargs)
        text = self.language_model
        job = Job(vlk_request.group, self.config, next(text.parameters()).device)
        trains = self.training and torch.is_grad_enabled()
        hidden, extras = None, dict[str, Any]()
        if self.pre_process:
            hidden, deepstack = embed(text.embedding, self._tower(), job, self.vision_chunk)
            extras |= {"deepstack_visual_embeds": deepstack, "visual_pos_masks": _EVERY_TOKEN}
            if trains and not hidden.requires_grad:  # or a recomputed layer would give its adapters no gradient
                hidden = hidden.detach().requires_grad_()
        if trains and self.config.num_moe_experts and self.config.moe_aux_loss_coeff:
            extras["vlk_balance"] = Balance(job, vlk_request.micro_batch_weight)
        hidden = text.decoder(
            hidden_states=hidden,
            attention_mask=None,
            rotary_pos_emb=text.rotary_pos_emb(job.positions, text.mrope_section, self.config.mrope_interleaved),
            packed_seq_params=carrying(job.partition),
            **extras,
        )
        if not self.post_process:
            return hidden
        unfuse_weight_gradients(text.output_layer)  # here, since adapters wrap or copy it after it is built
        return score(
            self._logits,
            ModuleState(text.output_layer),
            hidden.squeeze(1),
            job,
            text.vocab_size,
            vlk_request.temperature,
            vlk_request.entropy,
        )

    def _logits(self, hidden: Tensor) -> Tensor:
        text = self.language_model
        weight = text.shared_embedding_or_output_weight() if text.share_embeddings_and_output_weights else None
        return text.output_layer(hidden, weight=weight)[0]

    def _tower(self) -> Any:
        return getattr(self.visual, "visual", None)


class Loader(Qwen3VLLoader):
    model_cls = Model
    transformer_block = Block

    def get_transformer_layer_spec(self, vp_stage: int | None = None) -> Any:
        return with_core_attention(super().get_transformer_layer_spec(vp_stage))
