"""Finding the sequences of a padded or flattened batch, and their clips, by the signs that Transformers goes by."""

from collections.abc import Callable, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture, PairSeconds, Vocabulary
from vlkernels.packing.clips import Clip, ClipSet, read_integers, read_media, read_seconds
from vlkernels.packing.media_prompts import SAMPLED_MASK, TOKEN_TYPES, describe_generic, read_media_prompt
from vlkernels.packing.placeholders import SMALLEST_FRAME, Sequences, masked_shares, refuse_vision_spans
from vlkernels.packing.prompt import Prompt, TokenTable
from vlkernels.packing.tokens import FEATURE, ID, POSITION, TEXT, describe_tokens

Warn = Callable[[str], None]


class NeedsStockPath(ValueError):
    """A valid call that the packed path does not support."""


class BatchSequences(NamedTuple):
    prompts: list[Prompt]  # one for each sequence
    is_real: NDArray[np.bool_]  # [batch, length] False at padding
    masked_clips: list[Clip]


def read_batch(
    batch: Mapping[str, object],
    name: str,
    architecture: Architecture,
    clips: ClipSet,
    warn: Warn,
    pads_types: bool = False,
) -> BatchSequences:
    """Match all the placeholders to the clips at once, since nothing else says which sequence a clip belongs to."""
    ids, vocabulary = read_integers(batch["input_ids"], "input_ids"), architecture.vocabulary
    if ids.ndim not in (1, 2):
        raise ValueError(f"input_ids of {name} must be [batch, length], got shape {ids.shape}")
    ids = np.atleast_2d(ids)
    mask = _read_like(ids, batch, "attention_mask")
    real = np.ones(ids.shape, dtype=bool) if mask is None else mask != 0
    positions, text_positions = read_positions(batch.get("position_ids"), ids.shape, architecture)
    given = None if positions is None else positions[:, real].T  # [tokens, 3]
    starts = _sequence_starts(batch, real, positions, text_positions, warn)[real]

    masked: list[Clip] = []
    seconds: list[PairSeconds] = []
    if architecture.is_generic:
        if len(ids) > 1 or starts.sum() != 1:
            raise ValueError(f"{name} holds {starts.sum()} sequences; call the processor once for each prompt")
        found = {key: _read_like(ids, batch, key, pads_types) for key in TOKEN_TYPES}
        all_types = {key: values[real] for key, values in found.items() if values is not None}
        marks = _read_like(ids, batch, SAMPLED_MASK, pads=True)
        sampled = ids[0, :0] if marks is None else np.flatnonzero(marks[real])
        media = read_media_prompt(name, ids[real], len(starts), sampled, all_types, given, batch, vocabulary)
        tokens = describe_generic(name, ids[real], media, given, vocabulary, clips)
    else:
        types = _read_like(ids, batch, "mm_token_type_ids", pads_types)
        images, videos = read_media(batch, clips.geometry)
        line_starts = np.arange(ids.size) % max(ids.shape[1], 1) == 0
        padded = Sequences(name, ids.ravel(), line_starts, None if types is None else types.ravel(), images, videos)
        seen = [_seen_clips(padded, real.ravel(), kind, vocabulary, clips.merge, masked) for kind in ("image", "video")]
        timed = zip(videos, read_seconds(batch, len(videos), architecture), strict=False)
        seconds = [one for video, one in timed if video not in masked]
        sequences = Sequences(
            name, ids[real], starts, None if types is None else types[real], seen[0], seen[1], seconds
        )
        tokens = describe_tokens(sequences, architecture, clips)
        refuse_vision_spans(sequences.ids, tokens[:, FEATURE] == TEXT, vocabulary, name)
        if given is not None:
            tokens[:, POSITION] = given
        elif not (images or videos) or is_placed_as_text(types, architecture, warn):
            # The stock model then counts columns, gaps in the mask included.
            columns = np.nonzero(real)[1]
            tokens[:, POSITION] = (columns - columns[starts][np.cumsum(starts) - 1])[:, None]
    parts = np.split(tokens, np.flatnonzero(starts))[1:]
    prompts, remaining = [_prompt_of(TokenTable(part, clips), architecture) for part in parts], iter(seconds)
    for prompt in prompts:
        prompt.seconds = list(islice(remaining, len(prompt.videos)))
    return BatchSequences(prompts, real, masked)


def is_placed_as_text(types: Ints | None, architecture: Architecture, warn: Warn) -> bool:
    """Tell whether images and videos that come without positions get those of text, and warn if so."""
    if is_text := types is None and architecture.needs_token_types:
        warn(
            "without mm_token_type_ids, images and videos get the positions of text, as they do in the stock model. "
            "It was not trained so; pass the processor's whole output."
        )
    return is_text


def _prompt_of(table: TokenTable, architecture: Architecture) -> Prompt:
    ids, media = table.tokens[:, ID].copy(), (list[Clip](), list[Clip]())
    for clip, place in table.clips:
        is_video = not architecture.is_generic and ids[place] == architecture.vocabulary.video
        media[int(is_video)].append(clip)
    # Nothing says who wrote a prompt's tokens, so a span that is too short for a frame is taken for the policy's.
    return Prompt(ids, None, *media, shortest_span=SMALLEST_FRAME, table=table)


def _seen_clips(
    padded: Sequences, real: NDArray[np.bool_], kind: str, vocabulary: Vocabulary, merge: int, masked: list[Clip]
) -> list[Clip]:
    """Return the clips that attention sees, and add the others to `masked`.

    Collators put a dummy under a zero mask so that the tower runs. It still does, and its gradients are zeros.
    """
    seen: list[Clip] = []
    for clip, share in zip(padded.media(kind), masked_shares(padded, real, kind, vocabulary, merge), strict=True):
        if 0 < share < 1:
            raise NeedsStockPath(
                f"the packed path does not support an attention_mask that hides a part of one {kind} of {padded.name}; "
                "mask all of its placeholders or none"
            )
        (masked if share else seen).append(clip)
    return seen


def _read_like(ids: Ints, batch: Mapping[str, object], key: str, pads: bool = False) -> Ints | None:
    """Read an entry that has a value for each token. If it `pads`, zeros make up for a missing end."""
    if batch.get(key) is None:
        return None
    values = np.atleast_2d(read_integers(batch[key], key))
    if pads and values.ndim == 2:
        values = np.pad(values, ((0, 0), (0, max(0, ids.shape[1] - values.shape[1]))))
    if values.shape != ids.shape:
        raise ValueError(f"{key} has shape {values.shape}, but input_ids has {ids.shape}; extend and pad them together")
    return values


def read_positions(
    position_ids: object, shape: tuple[int, ...], architecture: Architecture
) -> tuple[Ints | None, Ints | None]:
    """Return the [3, batch, length] M-RoPE positions and the [batch, length] text positions, where given."""
    if position_ids is None:
        return None, None
    given = read_integers(position_ids, "position_ids")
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
    batch: Mapping[str, object],
    real: NDArray[np.bool_],
    positions: Ints | None,
    text_positions: Ints | None,
    warn: Warn,
) -> NDArray[np.bool_]:
    """Mark each sequence's first token, [batch, length]. A flattened line of the batch holds several sequences."""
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
