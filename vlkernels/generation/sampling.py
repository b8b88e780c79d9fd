"""`sample_groups`: check and plan the whole rollout on every rank, run it in one call of the model, and collect it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from vlkernels.backends.transformers.call_checks import check_setup, patched_lm
from vlkernels.backends.transformers.job import plan_model_job
from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.backends.transformers.wrappers import compute_device, fsdp_groups, gathers_per_call
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.distributed.objects import all_gather_objects
from vlkernels.distributed.parallelism import Parallelism
from vlkernels.generation.batch import Batch
from vlkernels.generation.capacity import Capacity
from vlkernels.generation.decoding import Decoder, unreplayable
from vlkernels.generation.kv_cache import KVCache
from vlkernels.generation.options import GroupOptions, SamplingOptions, read_groups, read_stop_tokens
from vlkernels.generation.prefill import FreshPass, Prefill, PrefillPack
from vlkernels.generation.rollout import Results, Rollout
from vlkernels.generation.sampler import Sampler
from vlkernels.generation.samples import Samples
from vlkernels.generation.schedule import Schedule, idle_pack
from vlkernels.generation.shared_prompts import SharedPrompts
from vlkernels.layout.limits import check_token_count
from vlkernels.packing.prompt import Prompt
from vlkernels.packing.reading import read_prompts
from vlkernels.packing.sample import PackedSamples
from vlkernels.packing.tokens import POSITION

Inputs = Mapping[str, object]


@torch.no_grad()
def sample_groups(
    model: nn.Module, prompts: Sequence[Inputs] | SharedPrompts, options: SamplingOptions, caller: str = "sample_groups"
) -> list[Samples]:
    lm, parts, settings = patched_lm(model, caller)
    device, cp = compute_device(parts.decoder), Parallelism(settings.cp).cp
    cp_groups, mesh_groups = [cp] if cp else [], fsdp_groups(model)
    parts.check_on_first_use(model)
    try:
        check_setup(model, lm, parts, caller)
        read, kept = _read_prompts(model, prompts, parts, settings, caller)
        groups, sampler = read_groups(options, len(read), device), Sampler(options)
        eos = lm.generation_config.eos_token_id if options.stop_tokens is None else None
        stop_tokens = read_stop_tokens(options.stop_tokens, eos, parts.architecture.vocabulary)
        packs = _prefill_packs(read, kept, groups, parts, settings)
        capacity = Capacity(packs, groups, options, model, parts, settings, are_kept=kept is not None)
    except Exception as error:
        check_ranks([*cp_groups, *mesh_groups], error)
        raise
    must_match = {
        "prompts": ([(pack.prompts, len(pack.packed.pack.tokens)) for pack in packs], kept is None),
        "options": ([replace(group, seed=(0, 0)) for group in groups], options.temperature, sorted(stop_tokens)),
    }
    report = RankReport(must_match if cp else {}, counts=[len(packs), not capacity.holds_weights])
    prefill_count, is_crowded = check_ranks([*cp_groups, *mesh_groups], report)

    packs += [PrefillPack(idle_pack(parts.architecture, settings.cp_size), [], [])] * (prefill_count - len(packs))
    if kept is None:
        prefills = [Prefill(pack, _plan_pass(pack, groups, model, parts, settings)) for pack in packs]
    else:
        prefills = [Prefill(pack, source) for pack, source in zip(packs, kept.passes, strict=True)]
    gathers_each_step = gathers_per_call(model) and bool(is_crowded)
    sequences, pages = capacity.sizes(with_weights=not gathers_each_step)
    batch = Batch(sequences, capacity.max_pages, KVCache(pages), sampler, stop_tokens, device)
    obstacle = "FSDP's gathered weights do not fit" if gathers_each_step else unreplayable(lm, parts)
    rollout = Rollout(
        prefills,
        groups,
        batch,
        Decoder(batch, parts, settings, options.cuda_graph, obstacle),
        peers=cp_groups + mesh_groups * gathers_each_step,
        gathers_each_step=gathers_each_step,
    )
    model(vlk_job=rollout)
    torch.clear_autocast_cache()  # a training call in the same autocast block must not get casts without a gradient
    results = {key: value for theirs in all_gather_objects(rollout.results, cp) for key, value in theirs.items()}
    return [_samples(results, prompt, group, stop_tokens, device) for prompt, group in enumerate(groups)]


def _read_prompts(
    model: nn.Module, prompts: Sequence[Inputs] | SharedPrompts, parts: Parts, settings: PatchSettings, caller: str
) -> tuple[list[Prompt], SharedPrompts | None]:
    """Also return the kept prompts, if sampling may read them. With dropout it prefills for itself."""
    if not isinstance(prompts, SharedPrompts):
        _check_prompts(prompts, caller)
        return read_prompts(prompts, parts.architecture, settings.warn_once), None
    is_exact = prompts.check(model) and not prompts.has_dropout
    if caller == "sample_group" and len(prompts.prompts) != 1:
        raise ValueError(f"sample_group takes one prompt, but these are {len(prompts.prompts)}; call sample_groups")
    return prompts.prompts, prompts if is_exact else None


def _check_prompts(prompts: object, caller: str) -> None:
    if not isinstance(prompts, Sequence):
        raise TypeError(f"prompts must be a list, got {type(prompts).__name__}; put a single prompt in brackets")
    for prompt in prompts:
        if not isinstance(prompt, Mapping) or "input_ids" not in prompt:
            fix = "sample_groups takes a list of them" if caller == "sample_group" else "make one for each prompt"
            raise TypeError(f"a prompt must be one processor output or chat_prompt, got {type(prompt).__name__}; {fix}")


def _prefill_packs(
    prompts: Sequence[Prompt],
    kept: SharedPrompts | None,
    groups: Sequence[GroupOptions],
    parts: Parts,
    settings: PatchSettings,
) -> list[PrefillPack]:
    for prompt, group in zip(prompts, groups, strict=True):
        check_token_count(len(prompt.ids) + group.samples * group.max_new_tokens)
    schedule, new_tokens = (
        Schedule(prompts, parts.architecture, settings.cp_size),
        [one.max_new_tokens for one in groups],
    )
    ranks = schedule.ranks_of_samples([group.samples for group in groups], new_tokens)
    if kept is None:
        passes = schedule.passes()
    else:
        passes = [(indexes, one.packed) for indexes, one in zip(kept.pass_prompts, kept.passes, strict=True)]
        for (indexes, packed), one in zip(passes, kept.passes, strict=True):
            one.forward.reserve(_growth(packed, indexes, groups))
    return [PrefillPack(packed, indexes, [ranks[index] for index in indexes]) for indexes, packed in passes]


def _plan_pass(
    pack: PrefillPack, groups: Sequence[GroupOptions], model: nn.Module, parts: Parts, settings: PatchSettings
) -> FreshPass:
    new_tokens = _growth(pack.packed, pack.prompts, groups)
    return plan_model_job(partial(FreshPass, pack.packed, new_tokens, parts, settings), model, parts, None, settings)


def _growth(packed: PackedSamples, prompts: Sequence[int], groups: Sequence[GroupOptions]) -> int:
    """Count how far the pack's longest sequence may grow. A short prompt may have more new tokens than a long one."""
    positions = packed.pack.tokens[:, POSITION]
    lengths = [max(len(places), int(positions[places].max()) + 1) for places in packed.rows]
    ends = (length + groups[prompt].max_new_tokens for length, prompt in zip(lengths, prompts, strict=False))
    return max(ends, default=max(lengths)) - max(lengths)


def _samples(
    results: Results, prompt: int, group: GroupOptions, stop_tokens: frozenset[int], device: torch.device
) -> Samples:
    tokens, logprobs = zip(*(results[prompt, sample] for sample in range(group.samples)), strict=True)
    if not np.isfinite(np.concatenate(logprobs)).all():
        raise ValueError("the model's logits are not finite; check its weights, or raise a very low temperature")
    return Samples(
        [torch.tensor(ids, device=device) for ids in tokens],
        [torch.tensor(values, dtype=torch.float32, device=device) for values in logprobs],
        [ids[-1] in stop_tokens for ids in tokens],
    )
