"""The patched `model(**batch)`: pack the batch, run it, and put the answers back in the batch's shape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from vlkernels.backends.transformers.job import ModelJob, plan_model_job
from vlkernels.backends.transformers.replacement import Replacement
from vlkernels.backends.transformers.step import DecodeStep
from vlkernels.backends.transformers.tuned.decoder import run_decoder
from vlkernels.backends.transformers.tuned.fallback import is_decoding, unsupported_call
from vlkernels.backends.transformers.tuned.outputs import build_output, unbuilt_cache
from vlkernels.backends.transformers.tuned.parts import TunedParts, decoder_of
from vlkernels.backends.transformers.tuned.tower import call_tower
from vlkernels.backends.transformers.wrappers import per_sequence_method
from vlkernels.frameworks.transformers_releases import adds_balance_loss, loss_options
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.packing.batches import NeedsStockPath
from vlkernels.packing.clips import read_integers
from vlkernels.packing.pack import NO_ROW
from vlkernels.packing.reading import PackedBatch, pack_batch
from vlkernels.packing.shard import Selection
from vlkernels.packing.tokens import POSITION
from vlkernels.runtime.job import Request

_HUGE_LOGITS = 8 * 2**30


def causal_lm_forward(call: Replacement, *args: object, vlk_job: ModelJob | None = None, **kwargs: object) -> object:
    """Run a job or a batch. A step of `generate` goes straight to the stock forward, which compiles as one graph."""
    if vlk_job is None and is_decoding(kwargs):
        return call.stock(*args, **kwargs)
    return _causal_lm_forward(call, vlk_job, args, kwargs)


@torch.compiler.disable
def _causal_lm_forward(
    call: Replacement, vlk_job: ModelJob | None, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    lm = call.module
    if vlk_job is not None:
        return vlk_job.run(lm)

    inputs, parts = call.by_name(args, kwargs), TunedParts.of(lm)
    planned = _plan(call, inputs, parts, lm.lm_head, lambda batch: _head_request(call, inputs, parts, batch))
    if planned is None:
        return call.stock(*args, **kwargs, vlk_stock=True)
    job, batch = planned
    result = job.run(lm)

    logits, loss, options = result.get("logits"), None, loss_options(inputs, parts.family.loss_options_since)
    if "logprobs" in result:
        count = options.get("num_items_in_batch")
        count = int((job.request.rows != NO_ROW).sum()) if count is None else count
        loss = -result["logprobs"].sum() / (count.to(job.shard.device) if isinstance(count, Tensor) else count)
    elif inputs.get("labels") is not None:
        loss = lm.loss_function(logits=logits, labels=inputs["labels"], vocab_size=parts.config.vocab_size, **options)
    aux_loss = result.get("aux_loss") if adds_balance_loss(inputs, parts.tower is not None) else None
    if loss is not None and aux_loss is not None:
        loss = loss + parts.config.router_aux_loss_coef * aux_loss
    extras = _extras(inputs, job, batch, result.get("router_logits", ()))
    return build_output(lm, inputs, loss=loss, aux_loss=aux_loss, logits=logits, **extras)


def base_model_forward(
    call: Replacement,
    *args: object,
    vlk_job: ModelJob | DecodeStep | None = None,
    vlk_stock: bool = False,
    **kwargs: object,
) -> object:
    """Run a job or a batch. Trainers with a fused loss of their own call this module for `last_hidden_state`."""
    if vlk_job is None and (vlk_stock or is_decoding(kwargs)):
        return call.stock(*args, **kwargs)
    return _base_model_forward(call, vlk_job, args, kwargs)


@torch.compiler.disable
def _base_model_forward(
    call: Replacement, vlk_job: ModelJob | DecodeStep | None, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    if vlk_job is not None:
        return _hidden_states(call.module, vlk_job)
    inputs, parts = call.by_name(args, kwargs), TunedParts(call.module)
    if (planned := _plan(call, inputs, parts, None, lambda batch: Request(batch.pack, batch.rows))) is None:
        return call.stock(*args, **kwargs)
    job, batch = planned
    hidden, *router_logits = _hidden_states(call.module, job)
    job.guard(call.module, [hidden, *router_logits])
    extras = _extras(inputs, job, batch, router_logits)
    return build_output(call.module, inputs, last_hidden_state=job.selection.spread(hidden), **extras)


def _hidden_states(base: PreTrainedModel, job: ModelJob | DecodeStep) -> tuple[Tensor, ...]:
    features = job.encode(partial(call_tower, job.parts.tower)) if isinstance(job, ModelJob) else ()
    if (decoder := decoder_of(base)) is base:
        return run_decoder(base, job, features)
    return decoder(vlk_job=job, vlk_features=features)


def _plan(
    call: Replacement,
    inputs: Mapping[str, object],
    parts: TunedParts,
    head: nn.Module | None,
    ask: Callable[[PackedBatch], Request],
) -> tuple[ModelJob, PackedBatch] | None:
    """Pack the batch and plan its job, or return None if the call is for the stock decoder."""
    if is_decoding(inputs):
        return None
    batches = []

    def build() -> ModelJob:
        reason = unsupported_call(inputs, parts) or parts.unsupported_setup()
        if reason := reason or per_sequence_method(call.module, parts.embedding):
            raise NeedsStockPath(f"the packed path does not support {reason}")
        batches.append(pack_batch(inputs, parts.architecture, call.settings.cp_size, call.settings.warn_once))
        request = replace(ask(batches[0]), router_logits=_wants_router_logits(inputs, parts.config))
        return ModelJob(request, parts, call.settings)

    try:
        return plan_model_job(build, call.module, parts, head, call.settings), batches[0]
    except NeedsStockPath as reason:
        call.settings.warn_once(f"{reason}. Such calls run on the stock decoder, with its time and memory.")
        return None


def _head_request(call: Replacement, inputs: Mapping[str, Any], parts: TunedParts, batch: PackedBatch) -> Request:
    """Ask for the labels' log-probs alone where those give the loss, and otherwise for logits."""
    lm, keep = call.module, inputs.get("logits_to_keep")
    keep = 0 if keep is None else keep
    keeps_all = isinstance(keep, int) and keep == 0
    rows = batch.rows if keeps_all else _kept_rows(batch.rows, keep)
    size = rows.size * parts.config.vocab_size * lm.dtype.itemsize
    if inputs.get("labels") is not None:
        targets, counted = _targets(inputs, rows, parts)
        if keeps_all and lm.loss_function is ForCausalLMLoss and not _wants_logits(call, inputs, size):
            return Request(batch.pack, np.where(counted, rows, NO_ROW), targets)

    if size > _HUGE_LOGITS:
        call.settings.warn_once(
            f"this call asks for {size / 2**30:,.1f} GiB of logits, and as much again for their gradient. Pass "
            "logits_to_keep or labels, or use vlkernels.completion_logprobs.",
            topic="huge logits",
        )
    return Request(batch.pack, rows)


def _wants_logits(call: Replacement, inputs: Mapping[str, object], size: int) -> bool:
    """Tell whether to return logits beside the loss. An evaluation loop hands them to its metrics."""
    if call.settings.keep_logits or inputs.get("skip_logits") is False:
        return True
    is_evaluation = not call.module.training and not torch.is_grad_enabled()
    if call.settings.keep_logits is False or inputs.get("skip_logits") or not is_evaluation:
        return False
    if size > _HUGE_LOGITS:
        call.settings.warn_once(
            f"this evaluation gets its loss without its {size / 2**30:,.1f} GiB of logits. If its metrics need them, "
            "call vlkernels.patch(model, keep_logits=True); False silences this.",
            topic="logits left out",
        )
    return size <= _HUGE_LOGITS


def _kept_rows(rows: Ints, keep: int | Tensor) -> Ints:
    """Apply `logits_to_keep`, which is a count, indexes or a mask."""
    if isinstance(keep, int):
        return rows[:, -keep:]
    index = read_integers(keep, "logits_to_keep")
    is_mask = getattr(keep, "dtype", None) == torch.bool
    try:
        if index.ndim == 2:
            return rows[index != 0] if is_mask else np.take_along_axis(rows, index, axis=1)
        return rows[:, index != 0 if is_mask else index]
    except IndexError as error:
        raise ValueError(f"logits_to_keep does not fit a batch of shape {rows.shape}: {error}") from None


def _targets(inputs: Mapping[str, Any], rows: Ints, parts: TunedParts) -> tuple[Ints, NDArray[np.bool_]]:
    """Return the token that each position is to predict, and whether that counts."""
    options = loss_options(inputs, parts.family.loss_options_since)
    ignored = options.get("ignore_index", -100)
    if options.get("shift_labels") is None:
        labels = read_integers(inputs["labels"], "labels")
        targets = np.concatenate([labels[..., 1:], np.full_like(labels[..., :1], ignored)], axis=-1)
    else:
        targets = read_integers(options["shift_labels"], "shift_labels")
    if targets.size != rows.size:
        raise ValueError(f"labels have shape {targets.shape}, but the logits are for {rows.shape}; give one for each")
    targets = targets.reshape(rows.shape)
    counted = targets != ignored
    parts.architecture.vocabulary.check(targets[counted], "labels")
    if (counted & (rows == NO_ROW)).any():
        raise NeedsStockPath(
            f"the packed path does not support labels that are predicted from padding; set labels to {ignored} at "
            "padding and at the first token after left padding"
        )
    return targets, counted


def _wants_router_logits(inputs: Mapping[str, object], text_config: PreTrainedConfig) -> bool:
    asked = inputs.get("output_router_logits")
    return bool(getattr(text_config, "output_router_logits", False) if asked is None else asked)


def _extras(
    inputs: Mapping[str, object], job: ModelJob, batch: PackedBatch, router_logits: Sequence[Tensor]
) -> dict[str, Any]:
    """Return the stock output's other fields."""
    extras: dict[str, Any] = {"cache": unbuilt_cache(job.parts.decoder, inputs)}
    if batch.pack.clips.clips and inputs.get("position_ids") is None:
        real = batch.rows != NO_ROW
        last = (batch.pack.tokens[:, POSITION].max(axis=1)[batch.rows] * real).max(axis=1)
        extras["rope_deltas"] = to_device((last + 1 - real.sum(axis=1))[:, None], job.shard.device)
    if router_logits:
        every_token = Selection(job.shard, batch.rows.ravel())
        extras["router_logits"] = tuple(every_token.spread(every_token.take(logits)) for logits in router_logits)
    return extras
