"""The patched `model(**batch)`: pack the batch, run it, and put the answers back in the batch's shape."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from vlkernels.host_data import to_device
from vlkernels.integrations.hf.fallback import is_decoding, unsupported_call, unsupported_model
from vlkernels.integrations.hf.inputs import NeedsStockPath, PackedBatch, pack_batch, vocabulary_of
from vlkernels.integrations.hf.job import Job, Request, Step, plan_job
from vlkernels.integrations.hf.outputs import build_output, unbuilt_cache
from vlkernels.integrations.hf.replacement import Replacement
from vlkernels.integrations.hf.sampling import Rollout
from vlkernels.layout.spans import Ints
from vlkernels.packing.clips import read_integers
from vlkernels.packing.pack import NO_ROW
from vlkernels.packing.shard import Selection
from vlkernels.packing.tokens import POSITION
from vlkernels.runtime.balance import balance_loss
from vlkernels.runtime.head import score_tokens

_HUGE_LOGITS = 8 * 2**30


@torch.compiler.disable
def causal_lm_forward(call: Replacement, *args: Any, vlk_job: Job | None = None, **kwargs: Any) -> Any:
    host = call.module
    if vlk_job is not None:
        return vlk_job.run(host) if isinstance(vlk_job, Rollout) else _run(host, vlk_job)

    inputs = call.by_name(args, kwargs)
    planned = _plan(call, inputs, host.model, host.lm_head, lambda batch: _head_request(call, inputs, batch))
    if planned is None:
        return call.stock(*args, **kwargs, vlk_stock=True)
    job, batch = planned
    result = _run(host, job)

    logits, loss = result.get("logits"), None
    if "scores" in result:
        count = inputs.get("num_items_in_batch")
        count = int((job.request.rows != NO_ROW).sum()) if count is None else count
        loss = -result["scores"].sum() / (count.to(job.shard.device) if isinstance(count, Tensor) else count)
    elif inputs.get("labels") is not None:
        options = {
            name: inputs[name] for name in ("shift_labels", "ignore_index", "num_items_in_batch") if name in inputs
        }
        loss = host.loss_function(
            logits=logits, labels=inputs["labels"], vocab_size=job.config.text_config.vocab_size, **options
        )
    aux_loss = result.get("aux_loss") if _adds_balance_loss(inputs) else None
    if loss is not None and aux_loss is not None:
        loss = loss + job.config.text_config.router_aux_loss_coef * aux_loss
    extras = _extras(host.model, inputs, job, batch, result.get("router_logits", ()))
    return build_output(host, inputs, loss=loss, aux_loss=aux_loss, logits=logits, **extras)


@torch.compiler.disable
def base_model_forward(
    call: Replacement, *args: Any, vlk_job: Job | Step | None = None, vlk_stock: bool = False, **kwargs: Any
) -> Any:
    """Trainers with a fused loss of their own call this module directly, for `last_hidden_state`."""
    base = call.module
    if vlk_job is not None:
        return base.language_model(vlk_job=vlk_job) if isinstance(vlk_job, Step) else _hidden_states(base, vlk_job)
    inputs = call.by_name(args, kwargs)
    planned = None if vlk_stock else _plan(call, inputs, base, None, lambda batch: Request(batch.pack, batch.rows))
    if planned is None:
        return call.stock(*args, **kwargs)
    job, batch = planned
    hidden, *router_logits = _hidden_states(base, job)
    extras = _extras(base, inputs, job, batch, router_logits)
    return build_output(base, inputs, last_hidden_state=job.selection.spread(hidden), **extras)


def _hidden_states(base: Any, job: Job) -> tuple[Tensor, ...]:
    # Every module is entered through its own __call__, so FSDP and other hooks see it.
    encoded = base.visual(vlk_work=job.tower) if job.tower.calls else ()
    features = tuple(map(job.shard.deliver, encoded))
    del encoded
    return base.language_model(vlk_job=job, vlk_features=features)


def _run(host: Any, job: Job) -> dict[str, Any]:
    hidden, *router_logits = host.model(vlk_job=job)
    request, selection = job.request, job.selection
    result: dict[str, Any] = {}
    if request.targets is None:
        result["logits"] = selection.spread(host.lm_head(hidden))
    else:
        scores = score_tokens(
            host.lm_head,
            hidden,
            selection.targets,
            request.temperature,
            request.entropy,
            job.head_calls,
            job.shard.backend,
        )
        result["scores"] = selection.spread(scores)
    if router_logits:
        result["aux_loss"] = balance_loss(router_logits, job.config.text_config.num_experts_per_tok, job.shard)
        result["router_logits"] = router_logits
    return result


def _plan(
    call: Replacement, inputs: Mapping[str, Any], base: Any, head: Any, ask: Callable[[PackedBatch], Request]
) -> tuple[Job, PackedBatch] | None:
    """None if the call is for the stock path."""
    if is_decoding(inputs):
        return None
    batches = []

    def read() -> Request:
        if reason := unsupported_call(inputs, base) or unsupported_model(call.module, base):
            raise NeedsStockPath(f"the packed path does not serve {reason}")
        batches.append(pack_batch(inputs, base.config, call.settings))
        return replace(ask(batches[0]), router_logits=_wants_router_logits(inputs, base.config.text_config))

    try:
        return plan_job(read, call.module, base, head, call.settings), batches[0]
    except NeedsStockPath as reason:
        call.settings.warn_once(f"{reason}. Such calls run on the stock decoder, with its time and memory.")
        return None


def _head_request(call: Replacement, inputs: Mapping[str, Any], batch: PackedBatch) -> Request:
    host, keep = call.module, inputs.get("logits_to_keep")
    keeps_all = keep is None or (isinstance(keep, int) and keep == 0)
    rows = batch.rows if keeps_all else _kept_rows(batch.rows, keep)
    size = rows.size * host.config.text_config.vocab_size * host.dtype.itemsize
    if inputs.get("labels") is not None:
        targets, counted = _targets(inputs, rows, host.config)
        if keeps_all and host.loss_function is ForCausalLMLoss and not _wants_logits(call, inputs, size):
            return Request(batch.pack, np.where(counted, rows, NO_ROW), targets)

    if size > _HUGE_LOGITS:
        call.settings.warn_once(
            f"this call asks for {size / 2**30:,.1f} GiB of logits, and as much again for their gradient. Pass "
            "logits_to_keep or labels, or use vlkernels.completion_logprobs.",
            topic="huge logits",
        )
    return Request(batch.pack, rows)


def _wants_logits(call: Replacement, inputs: Mapping[str, Any], size: int) -> bool:
    """Beside the loss. An evaluation loop hands them to its metrics."""
    if call.settings.keep_logits or inputs.get("skip_logits") is False:
        return True
    if (
        call.settings.keep_logits is False
        or inputs.get("skip_logits")
        or call.module.training
        or torch.is_grad_enabled()
    ):
        return False
    if size > _HUGE_LOGITS:
        call.settings.warn_once(
            f"this evaluation gets its loss without its {size / 2**30:,.1f} GiB of logits. If its metrics need them, "
            "call vlkernels.patch(model, keep_logits=True); False silences this.",
            topic="logits left out",
        )
    return size <= _HUGE_LOGITS


def _kept_rows(rows: Ints, keep: Any) -> Ints:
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


def _targets(inputs: Mapping[str, Any], rows: Ints, config: Any) -> tuple[Ints, Any]:
    """The token that each position is to predict, and whether that counts."""
    ignored = inputs.get("ignore_index", -100)
    if inputs.get("shift_labels") is None:
        labels = read_integers(inputs["labels"], "labels")
        targets = np.concatenate([labels[..., 1:], np.full_like(labels[..., :1], ignored)], axis=-1)
    else:
        targets = read_integers(inputs["shift_labels"], "shift_labels")
    if targets.size != rows.size:
        raise ValueError(f"labels have shape {targets.shape}, but the logits are for {rows.shape}; give one for each")
    targets = targets.reshape(rows.shape)
    counted = targets != ignored
    vocabulary_of(config).check(targets[counted], "labels")
    if (counted & (rows == NO_ROW)).any():
        raise NeedsStockPath(
            f"the packed path does not serve labels that are predicted from padding; set labels to {ignored} at "
            "padding and at the first token after left padding"
        )
    return targets, counted


def _wants_router_logits(inputs: Mapping[str, Any], text_config: Any) -> bool:
    asked = inputs.get("output_router_logits")
    return bool(getattr(text_config, "output_router_logits", False) if asked is None else asked)


def _adds_balance_loss(inputs: Mapping[str, Any]) -> bool:
    """Before 5.18 the stock model adds it only on the argument, not on the config's flag."""
    return bool(inputs.get("output_router_logits")) or Version(transformers.__version__).release >= (5, 18)


def _extras(base: Any, inputs: Mapping[str, Any], job: Job, batch: PackedBatch, router_logits: Any) -> dict[str, Any]:
    extras: dict[str, Any] = {"cache": unbuilt_cache(base.language_model, inputs)}
    if batch.pack.clips.clips and inputs.get("position_ids") is None:
        real = batch.rows != NO_ROW
        last = (batch.pack.tokens[:, POSITION].max(axis=1)[batch.rows] * real).max(axis=1)
        extras["rope_deltas"] = to_device((last + 1 - real.sum(axis=1))[:, None], job.shard.device)
    if router_logits:
        every_token = Selection(job.shard, batch.rows.ravel())
        extras["router_logits"] = tuple(every_token.spread(every_token.take(logits)) for logits in router_logits)
    return extras
