"""One generation's prompts and episodes, which every rank of a context-parallel group holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vlkernels.backends.transformers.kept.budget import Room
from vlkernels.distributed.consistency import RankReport, check_ranks, failing_together
from vlkernels.generation.shared_prompts import SharedPrompts
from vlkernels.integrations.trl.ranks import ContextRanks
from vlkernels.packing.architecture import Architecture
from vlkernels.packing.sample import Sample
from vlkernels.training.pixel_exchange import PixelExchange
from vlkernels.training.prompt_loader import Prompt
from vlkernels.training.store import SampleStore


@dataclass(frozen=True)
class _Episode:
    """A row whose completion holds images or videos from its environment."""

    media: Prompt  # of the prompt and all the turns
    is_sampled: NDArray[np.bool_]  # [completion tokens]


class Generation:
    """Rows are numbered over the CP group, in rank order. `prompt_of[row]` is the index of a row's prompt.

    Args:
        keys: for each of this rank's rows, equal where the prompts are.
        prompts: for each of those rows.
        exchange: the one that has brought those prompts' pixels, which it does not send again.
    """

    def __init__(
        self,
        keys: Sequence[str],
        prompts: Sequence[Prompt],
        ranks: ContextRanks,
        exchange: PixelExchange,
        architecture: Architecture,
    ) -> None:
        everyone = exchange.all_gather(dict(zip(keys, prompts, strict=True)))
        distinct = {key: prompt for theirs in everyone for key, prompt in theirs.items()}
        places = {key: place for place, key in enumerate(distinct)}
        self.keys, self.prompts, self.exchange = list(distinct), list(distinct.values()), exchange
        self.prompt_of = [places[key] for key in ranks.pooled(list(keys))]
        self.own_rows = ranks.own(list(range(len(self.prompt_of))))
        self._store = SampleStore(architecture)
        self._episodes: dict[int, _Episode] = {}
        self._world = [ranks.world] if ranks.world else []
        self.has_failed = False  # whether all ranks have heard of an error in a later turn
        self._kept: SharedPrompts | None = None
        with failing_together(ranks.world):
            self._read_prompts = [self._store.prompt(prompt) for prompt in self.prompts]

    def keep(self, model: nn.Module, prompts: Sequence[int], room: Room) -> SharedPrompts | None:
        """Run these prompts with gradients, for the rollout and the first update, if they fit on all ranks."""
        self.release()
        kept = SharedPrompts(model, [self._read_prompts[index] for index in prompts], room)
        with torch.enable_grad():
            self._kept = kept if kept.open(if_they_fit_on=self._world) else None
        return self._kept

    def kept_for(self, model: nn.Module, samples: Sequence[Sample]) -> SharedPrompts | None:
        """Return the kept prompts, if on all ranks they are the samples' and the model is still as it ran them."""
        if (kept := self._kept) is None:
            return None
        has_all = {sample.prompt for sample in samples if len(sample.scored)} <= set(kept.prompts)
        is_usable = has_all and kept.is_current(model)
        return None if check_ranks(self._world, RankReport(counts=[not is_usable]))[0] else kept

    def release(self) -> None:
        """Free the kept prompts. Later passes run them again."""
        if self._kept is not None:
            self._kept.release()
        self._kept = None

    def own_prompts(self) -> list[Prompt]:
        """Return the prompt of each of this rank's rows. Those of a group are one object."""
        return [self.prompts[self.prompt_of[row]] for row in self.own_rows]

    def own_ids(self) -> list[list[int]]:
        lists = {id(prompt): prompt["input_ids"][0].tolist() for prompt in self.prompts}
        return [lists[id(prompt)] for prompt in self.own_prompts()]

    def add_episodes(
        self, episodes: Sequence[Prompt], completions: Sequence[Sequence[int]], env_masks: Sequence[Sequence[int]]
    ) -> None:
        """Take the pixels of this rank's rows' later turns. A mask is 0 at the tokens that the environment gave."""
        vocabulary, own = self._store.architecture.vocabulary, {}
        for row, media, ids, env_mask in zip(self.own_rows, episodes, completions, env_masks, strict=True):
            is_sampled = np.asarray(env_mask) != 0
            if np.isin(np.asarray(ids)[~is_sampled], [vocabulary.image, vocabulary.video]).any():
                own[row] = _Episode(media, is_sampled)
        self._episodes = {row: one for theirs in self.exchange.all_gather(own) for row, one in theirs.items()}

    def logprob_mask(self, rows: Sequence[int], completion_mask: Tensor) -> Tensor:
        """Return which tokens of the padded completions, [rows, width], have log-probs.

        As in TRL, all do. But a placeholder has none, so of an episode with media only the sampled tokens do.
        """
        mask = completion_mask != 0
        for line, row in enumerate(rows):
            if (episode := self._episodes.get(row)) is not None:
                is_sampled = torch.from_numpy(episode.is_sampled[: mask.shape[1]])
                mask[line, : len(is_sampled)] &= is_sampled.to(mask.device)
        return mask

    def samples(self, rows: Sequence[int], ids: Tensor, completion_mask: Tensor) -> list[Sample]:
        """Make samples of some rows, from TRL's padded completions and their mask, [rows, width] each."""
        real, marks = completion_mask.cpu().numpy() != 0, self.logprob_mask(rows, completion_mask).cpu().numpy()
        completions = ids.cpu().numpy()
        return [self._sample(row, completions[at][real[at]], marks[at][real[at]]) for at, row in enumerate(rows)]

    def _sample(self, row: int, completion: NDArray[np.int64], marks: NDArray[np.bool_]) -> Sample:
        index, episode = self.prompt_of[row], self._episodes.get(row)
        if episode is None or not len(completion):  # TRL may mask a whole completion
            return self._store.sample(self._read_prompts[index], completion)
        ids = np.concatenate([self.prompts[index]["input_ids"][0].numpy(), completion])
        return self._store.read(ids, marks, episode.media, group=index)
