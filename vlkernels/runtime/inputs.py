"""Reading batches and processor outputs into packs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlkernels.layout.limits import check_token_count
from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.clips import Clip, ClipSet, count_tokens, read_integers, read_media
from vlkernels.packing.media_prompts import describe_generic, read_media_prompt
from vlkernels.packing.pack import NO_ROW, Pack, pack_groups, pack_sequences
from vlkernels.packing.placeholders import Sequences, Vocabulary, masked_shares, refuse_vision_spans
from vlkernels.packing.tokens import FEATURE, POSITION, TEXT, describe_tokens
from vlkernels.runtime.planning import NeedsStockPath

Warn = Callable[[str], None]


@dataclass(frozen=True)
class PackedBatch:
    pack: Pack
    rows: Ints  # [batch, length] the pack row of each token, or NO_ROW at padding


def pack_batch(batch: Mapping[str, Any], architecture: Architecture, least_rows: int, warn: Warn) -> PackedBatch:
    """A padded or flattened batch, as the stock forward takes it."""
    clips = ClipSet(architecture.geometry)
    sequences, real = _read_sequences(batch, "the batch", architecture, clips, warn)
    pack, token_rows = pack_sequences(sequences, clips, least_rows)
    rows = np.full(real.shape, NO_ROW)
    rows[real] = token_rows
    return PackedBatch(pack, rows)


def pack_completions(
    prompts: Any, completions: Any, architecture: Architecture, least_rows: int, warn: Warn
) -> tuple[Pack, Ints, Ints]:
    """As `pack_groups`, from the arguments of `completion_logprobs`."""
    check_processor_outputs(prompts, "prompts", "prompt")
    check_token_count(count_tokens([prompt["input_ids"] for prompt in prompts]) + count_tokens(completions))
    groups = _read_completions(completions, architecture.vocabulary)
    if len(groups) != len(prompts):
        raise ValueError(
            f"got {len(prompts)} prompts but {len(groups)} lists of completions; pass one list for each prompt"
        )
    clips = ClipSet(architecture.geometry)
    tokens = []
    for index, (prompt, group) in enumerate(zip(prompts, groups, strict=True)):
        # A prompt without completions is checked, but its frames are not encoded.
        sequences, _ = _read_sequences(
            prompt, f"prompt {index}", architecture, clips if group else ClipSet(clips.geometry), warn
        )
        if len(sequences) != 1:
            raise ValueError(
                f"prompt {index} holds {len(sequences)} sequences with tokens; call the processor once for each prompt"
            )
        tokens += sequences if group else []
    return pack_groups(tokens, [group for group in groups if group], clips, least_rows)


def check_processor_outputs(given: Any, name: str, noun: str) -> None:
    if not isinstance(given, Sequence) or not all(isinstance(one, Mapping) and "input_ids" in one for one in given):
        raise TypeError(
            f"{name} must be a list with one processor output per {noun}, each with input_ids; "
            f"put a single {noun} in brackets"
        )


def checked_temperature(temperature: Any) -> float:
    if not isinstance(temperature, Real) or not 0 < float(temperature) < math.inf:
        raise ValueError(f"temperature must be a positive number, got {temperature!r}; use 1.0 for greedy rollouts")
    return float(temperature)


def _read_completions(completions: Any, vocabulary: Vocabulary) -> list[list[Ints]]:
    shape = "completions[i] must be a list of 1-D token tensors for prompt i"
    if not isinstance(completions, Sequence | Tensor) or not all(isinstance(g, Sequence | Tensor) for g in completions):
        raise TypeError(f"{shape}, got {type(completions).__name__} of something else")
    groups = []
    for index, group in enumerate(completions):
        parts = [
            ids if isinstance(ids, Tensor) else torch.as_tensor(ids, dtype=None if np.size(ids) else torch.long)
            for ids in group
        ]
        for number, ids in enumerate(parts):
            if ids.ndim != 1 or (ids.is_floating_point() and len(ids)):
                raise TypeError(
                    f"{shape}, but completions[{index}][{number}] is {ids.dtype} of shape {tuple(ids.shape)}"
                )
        groups.append([read_integers(ids, f"completions[{index}]") for ids in parts])
        for number, tokens in enumerate(groups[-1]):
            vocabulary.check(tokens, f"completion {number} of prompt {index}")
            refuse_vision_spans(tokens, True, vocabulary, f"completion {number} of prompt {index}")
    return groups


def _read_sequences(
    batch: Mapping[str, Any], name: str, architecture: Architecture, clips: ClipSet, warn: Warn
) -> tuple[list[Ints], NDArray[np.bool_]]:
    """Each sequence's tokens, and which places of the [batch, length] grid hold them."""
    ids = read_integers(batch["input_ids"], "input_ids")
    if ids.ndim not in (1, 2):
        raise ValueError(f"input_ids of {name} must be [batch, length], got shape {ids.shape}")
    ids = np.atleast_2d(ids)
    mask, types = (read_like(ids, batch, key) for key in ("attention_mask", "mm_token_type_ids"))
    real = np.ones(ids.shape, dtype=bool) if mask is None else mask != 0
    positions, text_positions = read_positions(batch, ids.shape, architecture)
    starts = _sequence_starts(batch, real, positions, text_positions, warn)[real]
    if architecture.is_generic:
        if len(ids) > 1 or starts.sum() != 1:
            raise ValueError(f"{name} holds {starts.sum()} sequences; call the processor once for each prompt")
        places, given = np.flatnonzero(real), None if positions is None else positions[:, real].T
        prompts = read_media_prompt(name, batch, places, places[:0], given, architecture.vocabulary)
        return [describe_generic(name, ids[real], prompts, given, architecture.vocabulary, clips)], real

    images, videos = read_media(batch, clips.geometry)
    vocabulary, row_starts = architecture.vocabulary, np.arange(ids.size) % max(ids.shape[1], 1) == 0
    padded = Sequences(name, ids.ravel(), row_starts, None if types is None else types.ravel(), images, videos)
    seen = [_unmasked_clips(padded, real.ravel(), kind, vocabulary, clips) for kind in ("image", "video")]
    sequences = Sequences(name, ids[real], starts, None if types is None else types[real], *seen)
    tokens = describe_tokens(sequences, vocabulary, clips)
    refuse_vision_spans(sequences.ids, tokens[:, FEATURE] == TEXT, vocabulary, name)
    if positions is not None:
        tokens[:, POSITION] = positions[:, real].T
    elif not images and not videos:  # without pixels the stock model counts columns, gaps in the mask included
        columns = np.nonzero(real)[1]
        tokens[:, POSITION] = (columns - columns[starts][np.cumsum(starts) - 1])[:, None]
    return np.split(tokens, np.flatnonzero(starts))[1:], real


def _unmasked_clips(
    padded: Sequences, real: NDArray[np.bool_], kind: str, vocabulary: Vocabulary, clips: ClipSet
) -> list[Clip]:
    """Collators put a dummy under a zero mask so that the tower runs. It still does, and its gradients are zeros."""
    seen = []
    shares = masked_shares(padded, real, kind, vocabulary, clips.merge)
    for clip, masked in zip(padded.media(kind), shares, strict=True):
        if masked == 0:
            seen.append(clip)
        elif masked == 1:
            clips.add(clip)
        else:
            raise NeedsStockPath(
                f"the packed path does not serve an attention_mask that hides a part of one {kind} of {padded.name}; "
                "mask all of its placeholders or none"
            )
    return seen


def read_like(ids: Ints, batch: Mapping[str, Any], key: str) -> Ints | None:
    if batch.get(key) is None:
        return None
    values = np.atleast_2d(read_integers(batch[key], key))
    if values.shape != ids.shape:
        raise ValueError(f"{key} has shape {values.shape}, but input_ids has {ids.shape}; extend and pad them together")
    return values


def read_positions(
    batch: Mapping[str, Any], shape: tuple[int, ...], architecture: Architecture
) -> tuple[Ints | None, Ints | None]:
    """The [3, batch, length] M-RoPE positions and the [batch, length] text positions, where given."""
    if batch.get("position_ids") is None:
        return None, None
    given = read_integers(batch["position_ids"], "position_ids")
    if architecture.position_axes == 1 and not architecture.is_generic and given.ndim != 2:
        raise ValueError(f"position_ids has shape {given.shape}, but this model takes them as [batch, length]")
    axes = 4 if given.ndim == 2 else len(given)
    if given.ndim not in (2, 3) or axes not in (1, 3, 4) or given.shape[-2:] not in (shape, (1, shape[1])):
        raise ValueError(
            f"position_ids has shape {given.shape}; for input_ids of {shape} it must be that, or have 3 or 4 rows of it"
        )
    positions = np.broadcast_to(given, (max(axes, 3), *shape))
    return positions[-3:], positions[0] if axes == 4 else None


def _sequence_starts(
    batch: Mapping[str, Any],
    real: NDArray[np.bool_],
    positions: Ints | None,
    text_positions: Ints | None,
    warn: Warn,
) -> NDArray[np.bool_]:
    """Each row starts a sequence. A flattened row starts more, by the same signs that Transformers goes by."""
    starts = real & (np.cumsum(real, axis=1) == 1)
    if batch.get("cu_seq_lens_q") is not None:
        bounds = read_integers(batch["cu_seq_lens_q"], "cu_seq_lens_q").ravel()
        keys = bounds if batch.get("cu_seq_lens_k") is None else read_integers(batch["cu_seq_lens_k"], "cu_seq_lens_k")
        rising = len(bounds) > 1 and bounds[0] == 0 and bounds[-1] == real.size and (np.diff(bounds) >= 0).all()
        if not (rising and real.all() and np.array_equal(bounds, keys.ravel())):
            raise ValueError(
                f"cu_seq_lens_q and cu_seq_lens_k must be equal and rise from 0 to the batch's {real.size} tokens, "
                f"none of them padding; got {bounds.tolist()}"
            )
        starts.flat[bounds[bounds < real.size]] = True
    elif text_positions is not None and batch.get("attention_mask") is None:
        starts[:, 1:] |= np.diff(text_positions, axis=1) != 1
    elif (
        positions is not None
        and ((positions[..., 1:] == 0).all(0) & (positions[0, :, :-1] > 1) & real[:, 1:] & real[:, :-1]).any()
    ):
        warn(
            "position_ids restart within a row, yet its sequences see each other, as they do in the stock model. To "
            "keep them apart pass cu_seq_lens_q, or no attention_mask and position_ids as [batch, length] or in 4 rows."
        )
    return starts
