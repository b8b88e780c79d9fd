"""The features and positions of a pack's prompts with media, from a generic model's own forward."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vlkernels.backends.transformers.generic.stock import decoder_inputs
from vlkernels.backends.transformers.generic.structure import Structure
from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.objects import all_gather_objects
from vlkernels.layout.spans import Ints
from vlkernels.layout.transfers import to_device
from vlkernels.packing.architecture import Vocabulary
from vlkernels.packing.clips import Clip
from vlkernels.packing.encoded import Features
from vlkernels.packing.media_prompts import MediaPrompt, mapped
from vlkernels.packing.pack import NO_ROW, Pack
from vlkernels.packing.tokens import FEATURE, POSITION, TEXT
from vlkernels.runtime.reuse import Reuse
from vlkernels.runtime.tower import is_trained

_PROBE = 2  # tokens of text that are run after a prompt, to see where its positions go on

Embedded = tuple[Tensor, ...]  # a prompt's features [placeholders, width], positions [tokens + 1, axes] and ids


class PackMedia:
    """Embeds the prompts of one pack. Every context-parallel rank embeds all of them, and uses its own tokens' part."""

    def __init__(self, parts: Structure, pack: Pack, device: torch.device) -> None:
        assert parts.tower is not None
        self._parts, self._pack, self._device, self._tower = parts, pack, device, parts.tower
        self._prompts = [clip for clip in pack.clips.clips if isinstance(clip, MediaPrompt)]
        self._reuse = Reuse(self._prompts, parts.tower, None)
        self._runs = sorted((prompt for prompt in self._prompts if prompt not in self._reuse.known), key=_kind)

    def keep_step(self, groups: Sequence[Communicator]) -> None:
        """Add spare runs on the ranks with fewer prompts, since FSDP's ranks must call each module equally often."""
        for comm in groups:
            counts = all_gather_objects(Counter(map(_kind, self._runs)), comm)
            for kind in sorted({kind for theirs in counts for kind in theirs}):
                mine = [prompt for prompt in self._runs if _kind(prompt) == kind]
                spare: list[Any] = [min(mine, key=lambda prompt: len(prompt.ids), default=None)]
                if not all(theirs[kind] for theirs in counts):
                    lender = next(rank for rank, theirs in enumerate(counts) if theirs[kind])
                    dist.broadcast_object_list(spare, group=comm.group, group_src=lender)
                self._runs += spare * (max(theirs[kind] for theirs in counts) - len(mine))
            self._runs.sort(key=_kind)

    def embed(self, is_kept: bool = False) -> tuple[list[Embedded], list[Tensor]]:
        """Embed each prompt, in the pack's order. Also return the spare runs' features, which need a gradient too."""
        found = {prompt: known.to(self._device).levels for prompt, known in self._reuse.known.items()}
        spare_features = []
        with self._reuse.running(is_kept):
            for prompt in self._runs:
                needs_gradient = is_trained(self._tower) or prompt.pixels.requires_grad
                with nullcontext() if needs_gradient else torch.no_grad():
                    embedded = _embed(self._parts, prompt, self._device)
                if prompt in found or prompt not in self._prompts:
                    spare_features.append(embedded[0])
                    continue
                found[prompt] = embedded
        if self._reuse.store:
            fresh = (prompt for prompt in self._prompts if prompt not in self._reuse.known)
            self._reuse.keep({prompt: self._features(prompt, found[prompt]) for prompt in fresh}, 1)
        return [found[prompt] for prompt in self._prompts], spare_features

    def encode(self) -> dict[Clip, Features]:
        """Return each prompt's features, for `encode_prompt`."""
        return {
            prompt: self._features(prompt, one)
            for prompt, one in zip(self._prompts, self.embed(is_kept=True)[0], strict=True)
        }

    def positions(self, tables: Sequence[Tensor], rows: Ints, ahead: int = 0) -> Tensor:
        """Return the positions, [axes, tokens], of these tokens of the pack, or of ones so far `ahead` of them."""
        indexes, owners = self._pack.tokens[rows, POSITION][:, 0].clip(0) + ahead, self._prompt_of_tokens()[rows]
        axes = max((table.shape[1] for table in tables), default=1)
        positions = to_device(indexes, self._device)[:, None].repeat(1, axes)
        for number, table in enumerate(tables):
            places = np.flatnonzero(owners == number)
            within = np.minimum(indexes[places], len(table) - 1)
            beyond = to_device(indexes[places] - within, self._device)[:, None]
            positions = positions.to(table.dtype)
            positions[to_device(places, self._device)] = table[to_device(within, self._device)] + beyond
        return positions.T

    def _prompt_of_tokens(self) -> Ints:
        """Return for each token of the pack the number of the prompt whose media it is or follows, or -1."""
        features = self._pack.tokens[:, FEATURE]
        ends = np.cumsum([len(prompt.placeholders) for prompt in self._prompts])
        owners = np.where(features == TEXT, -1, np.searchsorted(ends, features, side="right"))
        for (start, stop), parent in zip(self._pack.segments, self._pack.parents, strict=True):
            inherited = -1 if parent == NO_ROW else owners[self._pack.segments[parent, 1] - 1]
            owners[start:stop] = np.maximum(np.maximum.accumulate(owners[start:stop]), inherited)
        return owners

    def _features(self, prompt: MediaPrompt, embedded: Embedded) -> Features:
        if known := self._reuse.known.get(prompt):
            return replace(known, origin=self._reuse.origin)
        return Features(prompt.grid, prompt.fingerprint, self._reuse.origin, np.zeros(1, dtype=np.int64), embedded)


def text_ids(vocabulary: Vocabulary, count: int) -> Ints:
    """Return ordinary ids. Special ones lie at the ends of a vocabulary, and may have embeddings of zeros."""
    ids = np.arange(vocabulary.size // 8, vocabulary.size // 8 + count + 2) % vocabulary.size
    return ids[~np.isin(ids, [vocabulary.image, vocabulary.video])][:count]


def _kind(prompt: MediaPrompt) -> tuple[str, ...]:
    """Name the prompt's inputs. Prompts with the same ones, a video's or an image's, call the same modules."""
    return tuple(prompt.media)


def _embed(parts: Structure, prompt: MediaPrompt, device: torch.device) -> Embedded:
    """Run the prompt and a little text, and check that all but its placeholders reach the decoder as text does."""
    vocabulary, length, first = parts.architecture.vocabulary, len(prompt.ids), prompt.placeholders[0]
    ids, is_text = np.append(prompt.ids, text_ids(vocabulary, _PROBE)), np.ones(length + _PROBE, dtype=bool)
    is_text[prompt.placeholders] = False
    ids[is_text & np.isin(ids, [vocabulary.image, vocabulary.video])] = ids[-1]  # those that the policy sampled

    columns = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    columns |= {name: np.pad(values, (0, _PROBE)) for name, values in prompt.types.items()}
    inputs = {name: to_device(values[None], device) for name, values in columns.items()}
    if prompt.positions is not None:
        given = np.vstack([prompt.positions[:-1], prompt.positions[-1] + np.arange(_PROBE)[:, None]]).T
        inputs["position_ids"] = to_device(given[:1] if (given == given[0]).all() else given[:, None], device)
    inputs |= {name: mapped(value, lambda tensor: tensor.to(device)) for name, value in prompt.media.items()}
    embeddings, positions = decoder_inputs(parts, inputs, length)

    counted = torch.arange(len(ids), device=device)[None]
    positions = counted if positions is None else positions
    if (positions[:, :first] != counted[:, :first]).any() or (positions[:, length:].diff() != 1).any():
        raise parts.refusal("the positions of the text before or after its media do not count up by one")
    with torch.no_grad():
        text = to_device(np.flatnonzero(is_text), device)
        if not torch.equal(embeddings[text], parts.embedding(inputs["input_ids"][:, text])[0].to(embeddings.dtype)):
            raise parts.refusal("its media change the embeddings of tokens other than their placeholders")
    features = embeddings[to_device(prompt.placeholders, device)]
    return features, positions[:, : length + 1].T, to_device(prompt.ids[:, None], device)
