"""Checking the arguments of `completion_logprobs` and `trajectory_logprobs`, and reading them as samples."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from vlkernels.layout.limits import check_token_count
from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import Architecture, Vocabulary
from vlkernels.packing.batches import Warn
from vlkernels.packing.clips import count_tokens, read_integers
from vlkernels.packing.placeholders import refuse_vision_spans
from vlkernels.packing.prompt import Prompt
from vlkernels.packing.reading import Inputs, SampleReader, read_prompts
from vlkernels.packing.sample import Sample

_COMPLETIONS = "completions[i] must be a list of 1-D token tensors for prompt i"


def read_completions(prompts: object, completions: object, architecture: Architecture, warn: Warn) -> list[Sample]:
    """Make a sample of each completion. A prompt without any is checked, but is in no sample."""
    outputs = processor_outputs(prompts, "prompts", "prompt")
    check_token_count(count_tokens([prompt["input_ids"] for prompt in outputs]) + count_tokens(completions))
    return completion_samples(read_prompts(outputs, architecture, warn), completions, architecture.vocabulary)


def completion_samples(prompts: Sequence[Prompt], completions: object, vocabulary: Vocabulary) -> list[Sample]:
    check_token_count(count_tokens(completions))
    if not isinstance(completions, Sequence | Tensor) or not all(isinstance(g, Sequence | Tensor) for g in completions):
        raise TypeError(f"{_COMPLETIONS}, got {type(completions).__name__} of something else")
    groups = [
        [_completion(ids, index, number, vocabulary) for number, ids in enumerate(group)]
        for index, group in enumerate(completions)
    ]
    if len(groups) != len(prompts):
        raise ValueError(
            f"got {len(prompts)} prompts but {len(groups)} lists of completions; pass one list for each prompt"
        )
    return [Sample.of_completion(prompt, ids) for prompt, group in zip(prompts, groups, strict=True) for ids in group]


def read_trajectories(trajectories: object, loss_masks: object, architecture: Architecture) -> list[Sample]:
    outputs = processor_outputs(trajectories, "trajectories", "trajectory")
    check_token_count(count_tokens([trajectory["input_ids"] for trajectory in outputs]))
    if not isinstance(loss_masks, Sequence | Tensor | np.ndarray):
        raise TypeError(
            f"loss_masks must be a list with one bool tensor per trajectory, got {type(loss_masks).__name__}"
        )
    if len(loss_masks) != len(outputs):
        raise ValueError(
            f"got {len(outputs)} trajectories but {len(loss_masks)} loss masks; pass a list with one for each"
        )
    reader, samples = SampleReader(architecture), []
    for index, inputs in enumerate(outputs):
        name, ids = f"trajectory {index}", np.atleast_2d(read_integers(inputs["input_ids"], "input_ids"))
        if ids.shape[:-1] != (1,):
            raise ValueError(f"{name} has input_ids of shape {ids.shape}; call the processor once for each trajectory")
        scored = read_loss_mask(loss_masks[index], index, name, ids.size)
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        samples.append(reader.sequence(name, ids[0], scored, inputs, mask, positions))
    return samples


def read_loss_mask(loss_mask: object, index: int, name: str, tokens: int) -> Ints:
    """Return the indexes that a mask of one sequence marks."""
    marks = read_integers(loss_mask, f"loss_masks[{index}]")
    if marks.shape not in ((tokens,), (1, tokens)):
        raise ValueError(
            f"loss_masks[{index}] has shape {marks.shape}, but {name} has {tokens} tokens; give one mark "
            "for each, unshifted, counting every placeholder that the processor made"
        )
    if len(other := marks[(marks != 0) & (marks != 1)]):
        raise ValueError(
            f"loss_masks[{index}] holds {other[0]}, but must be True at each token to score and False elsewhere; "
            "for labels, pass labels != -100"
        )
    return np.flatnonzero(marks != 0)


def processor_outputs(given: object, name: str, noun: str) -> Sequence[Inputs]:
    if not isinstance(given, Sequence) or not all(isinstance(one, Mapping) and "input_ids" in one for one in given):
        raise TypeError(
            f"{name} must be a list with one processor output per {noun}, each with input_ids; "
            f"put a single {noun} in brackets"
        )
    return given


def _completion(given: Tensor | Sequence[int], prompt: int, number: int, vocabulary: Vocabulary) -> Ints:
    ids = given if isinstance(given, Tensor) else torch.as_tensor(given, dtype=None if np.size(given) else torch.long)
    if ids.ndim != 1 or (ids.is_floating_point() and len(ids)):
        raise TypeError(
            f"{_COMPLETIONS}, but completions[{prompt}][{number}] is {ids.dtype} of shape {tuple(ids.shape)}"
        )
    tokens, name = read_integers(ids, f"completions[{prompt}]"), f"completion {number} of prompt {prompt}"
    vocabulary.check(tokens, name)
    refuse_vision_spans(tokens, True, vocabulary, name)
    return tokens
