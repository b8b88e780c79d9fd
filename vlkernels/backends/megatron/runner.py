"""The runtime's packed forward, on the modules of one pipeline stage."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from vlkernels.backends.megatron import stage_sizes
from vlkernels.backends.megatron.advice import has_router_loss
from vlkernels.backends.megatron.attention import CoreAttention
from vlkernels.backends.megatron.balance_loss import BalanceLoss, balanced_forward, routers_of
from vlkernels.backends.megatron.delta_net import delta_net_of
from vlkernels.backends.megatron.fusion import unfuse_weight_gradients
from vlkernels.backends.megatron.partitioned import rope_angles
from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.parallelism import Parallelism
from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.tokens import POSITION
from vlkernels.runtime.job import Job, Request
from vlkernels.runtime.planning import Lockstep, plan_job
from vlkernels.runtime.settings import Settings
from vlkernels.runtime.tower import TowerWork

if TYPE_CHECKING:
    from megatron.core.transformer import MegatronModule
    from megatron.core.transformer.transformer_block import TransformerBlock


_PADDING_LOGIT = -1e4  # finite, so that its probability of zero adds nothing to the entropy


class Runner:
    """Runs packs on a `GPTModel` or `HybridModel` whose layers can run them. A library with a tower extends it."""

    tower_is_split = False

    def __init__(self, model: "MegatronModule", architecture: Architecture, vision_chunk: int) -> None:
        self.model, self.architecture, self.vision_chunk = model, architecture, vision_chunk
        self.gpt = getattr(model, "language_model", model)

    def install(self) -> None:
        """Make `model(vlk_job=job)` run a pack, through any wrapper. Every other call stays the stock one."""
        self.model.vlk_runner, self.model.forward = self, self._forward
        decoder = self.gpt.decoder
        if hasattr(decoder, "_deepstack_process"):
            decoder._deepstack_process = partial(_add_deepstack, decoder)
        for layer in filter(routers_of, decoder.layers):
            layer.forward = partial(balanced_forward, layer)

    @property
    def parallelism(self) -> Parallelism:
        groups = self.gpt.pg_collection
        cp, tp, tp_cp = map(Communicator, (groups.cp, groups.tp, groups.tp_cp))
        return Parallelism(cp, tp, tp_cp, self.gpt.config.sequence_parallel, summed_gradients=True)

    def plan(self, request: Callable[[], Request]) -> Job:
        """Plan a job on every rank of TP x CP, in the forward's autograd mode. `request` reads and packs the input."""
        parallelism, device = self.parallelism, next(self.gpt.parameters()).device
        settings = Settings(self.vision_chunk)
        mixers = [layer.self_attention for layer in self.gpt.decoder.layers]
        cores = (getattr(mixer, "core_attention", None) for mixer in mixers)
        if first := next((core for core in cores if isinstance(core, CoreAttention)), None):
            settings.all_to_all = first.ulysses_size(parallelism.cp_size)
        # With the heads of this rank's recurrent layers, which a library may or may not split over TP.
        architecture = replace(self.architecture, delta_net=next(filter(None, map(delta_net_of, mixers)), None))

        def build() -> Job:
            job = Job(request(), architecture, parallelism, settings, device, self.tower(), self.tower_is_split)
            job.checkpoint_policy = stage_sizes.checkpoint_policy_for(job, self.gpt, self.tower())
            return job

        # Experts' ranks trade tokens in each run of a layer, and so must run the same layers again.
        config, lockstep = self.gpt.config, None
        expert_ranks = config.expert_model_parallel_size * (config.expert_tensor_parallel_size or 1)
        spans_replicas = config.num_moe_experts and expert_ranks > 1
        if spans_replicas and self.gpt.training and torch.is_grad_enabled():
            lockstep = Lockstep([Communicator(self.gpt.pg_collection.tp_dp_cp)], tower=False, head=False)
        return plan_job(build, parallelism, lockstep=lockstep)

    def max_tokens(self) -> int | None:
        """Return the most tokens of a pack within this rank's activation budget, or None if there is no budget."""
        tokens = stage_sizes.max_tokens(self.gpt, self.tower(), self.vision_chunk)
        return tokens and tokens * self.gpt.config.context_parallel_size

    def tower(self) -> nn.Module | None:
        """Look the tower up. That is done for each pack, since an adapter may wrap it after the model is built."""
        return None

    def encode(self, work: TowerWork) -> Sequence[Tensor]:
        raise NotImplementedError("only a model with a tower has frames to encode")

    def angles(self, job: Job) -> Tensor:
        """Return RoPE's angles for the context-parallel rank's tokens, [tokens, 1, 1, dim]."""
        farthest = int(abs(job.request.pack.tokens[:, POSITION]).max())
        return rope_angles(self.gpt.rotary_pos_emb, job.positions[0], farthest)

    def packed_seq_params(self, job: Job) -> Any:
        from megatron.core.packed_seq_params import PackedSeqParams

        return PackedSeqParams(qkv_format="sbhd")  # for thd, Megatron would work out each token's angle from offsets

    def _forward(
        self,
        *args: object,
        vlk_job: Job | None = None,
        vlk_uses: Ints | None = None,
        vlk_weight: float = 1.0,
        **kwargs: object,
    ) -> Any:
        """Run a job, or the stock forward. The last stage returns `Job.score`'s result, and others hidden states.

        `vlk_uses` and `vlk_weight` are `BalanceLoss`'s, for a pack that stands for several micro-batches.
        """
        if vlk_job is None:
            return type(self.model).forward(self.model, *args, **kwargs)
        job, gpt, trains = vlk_job, self.gpt, self.model.training and torch.is_grad_enabled()
        # These reach each layer as an argument, so a recomputed layer gets its own pack's.
        params = self.packed_seq_params(job)
        params.vlk_job = job
        if trains and has_router_loss(vars(gpt.config)):
            params.vlk_balance = BalanceLoss(job.shard, vlk_uses, vlk_weight)

        hidden, deepstack = self._embed(job) if gpt.pre_process else (None, {})
        if trains and hidden is not None and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()  # or a recomputed layer would give its adapters no gradient
        with stage_sizes.checkpointing(job, gpt.decoder, deepstack.get("deepstack_visual_embeds", ())):
            hidden = gpt.decoder(
                hidden_states=hidden,
                attention_mask=None,
                rotary_pos_emb=self.angles(job),
                packed_seq_params=params,
                **deepstack,
            )
        if not gpt.post_process:
            return hidden
        unfuse_weight_gradients(gpt.output_layer)  # here, since adapters wrap or copy it after it is built
        return job.score(self._logits, job.select(hidden.squeeze(1)), gpt.output_layer)

    def _embed(self, job: Job) -> tuple[Tensor, dict[str, Any]]:
        """Return the embeddings, [held, 1, width], and the decoder's arguments for what DeepStack adds to them."""
        levels = list(job.encode(self.encode))
        hidden = job.embed(self._embed_text, levels)[:, None]
        del levels[:1]
        for index in range(len(levels)):  # in place, so that only one level exists twice
            levels[index] = job.add_deepstack(None, levels[index])[:, None]
        every_token = hidden.new_ones((), dtype=torch.bool)  # a tensor, since the layers' checkpoints save it
        return hidden, {"deepstack_visual_embeds": levels, "visual_pos_masks": every_token} if levels else {}

    def _embed_text(self, ids: Tensor) -> Tensor:
        from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region

        gpt = self.gpt
        text = gpt.embedding(input_ids=ids, position_ids=None)
        if gpt.config.sequence_parallel and not gpt.embedding.scatter_to_sequence_parallel:
            text = scatter_to_sequence_parallel_region(text, gpt.pg_collection.tp)
        return text.squeeze(1)

    def _logits(self, hidden: Tensor) -> Tensor:
        """Return this rank's part of the vocabulary's logits. What Megatron padded it with gets no probability."""
        gpt = self.gpt
        weight = gpt.shared_embedding_or_output_weight() if gpt.share_embeddings_and_output_weights else None
        logits = gpt.output_layer(hidden[:, None], weight=weight, runtime_gather_output=False)[0].squeeze(1)
        real = self.architecture.vocabulary.size - gpt.pg_collection.tp.rank() * logits.shape[1]
        if real >= logits.shape[1]:
            return logits
        return logits.masked_fill(torch.arange(logits.shape[1], device=logits.device) >= real, _PADDING_LOGIT)


def find_runner(model: object) -> Runner | None:
    """Return the runner of a Megatron model that is bare or in Megatron's wrappers, if it has one."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next(filter(None, (vars(module).get("vlk_runner") for module in modules)), None)


def runner_of(model: object) -> Runner:
    """Do as `find_runner`, but raise if there is none."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a Megatron model, got {type(model).__name__}; of a list of chunks, pass one")
    if runner := find_runner(model):
        return runner
    raise ValueError(f"this {type(model).__name__} cannot run packs; build it from patch_provider(provider)")


def _add_deepstack(decoder: "TransformerBlock", hidden: Tensor, mask: Tensor | None, level: Tensor) -> Tensor:
    if mask is not None and mask.ndim == 0:  # the level has a value for every token
        return hidden + level.to(hidden.dtype)
    return type(decoder)._deepstack_process(decoder, hidden, mask, level)
