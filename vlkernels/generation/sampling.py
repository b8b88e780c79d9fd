"""`sample_group`: one pass over the prompt, and then all the samples a token at a time against its one cache."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vlkernels.backends.transformers.job import ModelJob, plan_model_job
from vlkernels.backends.transformers.logprobs import check_setup, patched_lm
from vlkernels.backends.transformers.protocol import Parts
from vlkernels.backends.transformers.replacement import PatchSettings
from vlkernels.backends.transformers.wrappers import fsdp_groups, gathers_per_call
from vlkernels.distributed.communicator import Communicator, gather_rows
from vlkernels.distributed.consistency import RankReport, check_ranks
from vlkernels.generation.cuda_graph import FEWEST_STEPS
from vlkernels.generation.decoding import GroupDecoder
from vlkernels.generation.group_cache import GroupCache
from vlkernels.generation.group_states import GroupStates
from vlkernels.generation.sampler import Sampler, stop_tokens_of
from vlkernels.generation.samples import Samples
from vlkernels.layout.limits import check_token_count, whole_number
from vlkernels.layout.transfers import to_device
from vlkernels.ops.attention import checked_inputs
from vlkernels.packing.reading import read_prompts
from vlkernels.packing.sample import Sample, pack_samples
from vlkernels.runtime.job import Request
from vlkernels.runtime.recurrence import DeltaInputs


@dataclass(frozen=True)
class SamplingOptions:
    """As the caller gave them."""

    n: Any
    max_new_tokens: Any
    temperature: Any
    top_k: Any
    top_p: Any
    stop_tokens: Any
    seed: Any
    cuda_graph: bool


@torch.no_grad()
def sample_group(model: nn.Module, prompt: Any, options: SamplingOptions) -> Samples:
    lm, parts, settings = patched_lm(model, "sample_group")

    def build() -> Rollout:
        check_setup(model, lm, parts, "sample_group")
        if not isinstance(prompt, Mapping) or "input_ids" not in prompt:
            raise TypeError(
                f"prompt must be one processor output or video_prompt, got {type(prompt).__name__}; "
                "call sample_group once for each prompt"
            )
        (read,) = read_prompts([prompt], parts.architecture, settings.warn_once)
        pack = pack_samples([Sample(read)], parts.architecture, settings.cp_size).pack
        # A pack shorter than the group of ranks has spare rows, which no sequence uses.
        return Rollout(Request(pack, np.flatnonzero(pack.uses)[-1:]), parts, settings, lm, options)

    job = plan_model_job(build, model, parts, None, settings)
    samples = Samples(**model(vlk_job=job))
    torch.clear_autocast_cache()  # a training call in the same autocast block must not get casts without a gradient
    if not torch.cat(samples.logprobs).isfinite().all():
        raise ValueError("the model's logits are not finite; check its weights, or raise a very low temperature")
    return samples


class Rollout(ModelJob):
    """The prompt's pass, which leaves its keys and values in a cache, and the steps after it."""

    def __init__(
        self, request: Request, parts: Parts, settings: PatchSettings, lm: Any, options: SamplingOptions
    ) -> None:
        super().__init__(request, parts, settings)
        self._samples = whole_number(options.n, "n", least=1)
        self._steps = whole_number(options.max_new_tokens, "max_new_tokens", least=1)
        self._prompt_rows = np.flatnonzero(request.pack.uses)
        check_token_count(len(self._prompt_rows) + self._samples * self._steps)
        self.forward.reserve(self._steps)
        device = self.shard.device
        self._sampler = Sampler(options.temperature, options.top_k, options.top_p, options.seed, device)
        self._stop_tokens = stop_tokens_of(options.stop_tokens, lm, parts.architecture.vocabulary)
        self._agreed = (self._samples, self._steps, options.temperature, sorted(self._stop_tokens))
        self._cache = GroupCache(len(self._prompt_rows), self._samples, self._steps - 1, device)
        self._states = GroupStates(self._samples)
        self._wants_graph = options.cuda_graph and self._steps > FEWEST_STEPS

    def must_match(self) -> dict[str, Any]:
        return super().must_match() | {"options": (self._agreed, self.settings.all_to_all)}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: int) -> Tensor:
        _, k, v, _ = checked_inputs(k, k, v, scale, self.settings.backend)  # the last layer has fewer queries
        self._cache.write_prompt(layer, self._whole_prompt(k), self._whole_prompt(v))
        return super().attend(q, k, v, scale, layer)

    def recur(self, inputs: DeltaInputs, layer: int) -> Tensor:
        out, state = self.recurrence.with_state(inputs, self._prompt_rows[-1:])
        self._states.fork(layer, state)
        return out

    def _whole_prompt(self, rows: Tensor) -> Tensor:
        shard, parallelism = self.shard, self.shard.parallelism
        if parallelism.cp is None:
            return rows
        gathered = parallelism.gather(rows, np.bincount(shard.owners, minlength=parallelism.cp_size).tolist())
        place = np.argsort(np.argsort(shard.owners, kind="stable"))
        return gathered[to_device(place[self._prompt_rows], shard.device)]

    def run(self, lm: Any) -> dict[str, Any]:
        """The fields of `Samples`."""
        tokens: list[list[int]] = [[] for _ in range(self._samples)]
        scores: list[list[float]] = [[] for _ in range(self._samples)]
        logits, decoder = self.prefill(lm)
        running, groups, gathers = list(range(self._samples)), fsdp_groups(lm), gathers_per_call(lm)
        for step in range(self._steps):
            chosen, logprobs = self._choose(logits)
            for sample, token, score in zip(running, chosen.tolist(), logprobs.tolist(), strict=True):
                tokens[sample].append(token)
                scores[sample].append(score)
            going_on = [place for place, sample in enumerate(running) if tokens[sample][-1] not in self._stop_tokens]
            if not going_on or step + 1 == self._steps:
                break
            running = [running[place] for place in going_on]
            _any_rank(groups, True)
            # Steps are bound by dispatch, which this mode shortens. FSDP's gathered weights must be ordinary tensors.
            with nullcontext() if gathers else torch.inference_mode():
                logits = decoder.logits(chosen, going_on)
        while _any_rank(groups, False):  # FSDP gathers each layer on all ranks, so one that is done keeps step
            decoder.idle()

        device = self.shard.device
        return {
            "tokens": [torch.tensor(row, device=device) for row in tokens],
            "logprobs": [torch.tensor(row, dtype=torch.float32, device=device) for row in scores],
            "stopped": [row[-1] in self._stop_tokens for row in tokens],
        }

    def prefill(self, lm: Any) -> tuple[Tensor, GroupDecoder]:
        """The logits of each sample's first token, and what gives the later ones."""
        (last,) = self.forward.hidden_states(lm, self)
        logits = self.parts.logits(self.selection.spread(last)).expand(self._samples, -1)
        position = self.forward.next_positions(self, self._prompt_rows[-1:])
        return logits, GroupDecoder(lm, self, self._cache, self._states, position, self._wants_graph)

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        logprobs, comm = self._sampler.logprobs(logits), self.shard.parallelism.cp
        chosen = self._sampler.choose(logprobs)
        if comm is not None:  # the first rank's choice, so that rounding cannot part the ranks
            counts = [len(chosen)] + [0] * (comm.size - 1)
            chosen = gather_rows(chosen[: counts[comm.rank]], counts, comm)
        return chosen, logprobs.gather(1, chosen[:, None])[:, 0]


def _any_rank(groups: list[Communicator], running: bool) -> bool:
    counts = [int(running)]
    for group in groups:
        counts = check_ranks(group, RankReport({}, counts))
    return bool(counts[0])
