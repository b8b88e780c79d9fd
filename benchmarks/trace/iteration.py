"""A whole iteration at the 8B's sizes: traced counts, and the seconds that they suggest for an H100.

Run: python -m benchmarks.trace.iteration
Each GPU has one group of the reference workload, with LoRA and no KL term. Videos are decoded ahead, so they take no
time here, and communication is taken to overlap but for `PARALLEL_EFFICIENCY`.
"""

from dataclasses import dataclass
from typing import Any

import torch

import vlkernels as vlk
from benchmarks.trace.__main__ import hold
from benchmarks.trace.tables import header, row
from instruments.fake_cluster import fake_ranks
from instruments.iteration_cases import BYTES_PER_SECOND, FLOPS_PER_SECOND, PARALLEL_EFFICIENCY, SECONDS_PER_OP
from instruments.meter import Meter
from instruments.reference_workload import GROUP, reference_group, with_pixels_on_cpu
from instruments.rollout_traces import RolloutTrace, sampling_without_values, trace_rollout
from instruments.traces import GIB, lora_model
from vlkernels.cli.workload import grpo_loss, patched_update, random_group

FREE_BYTES = 60 * GIB  # beside the weights


@dataclass(frozen=True)
class Iteration:
    """The counts of the first rank of a context-parallel group, which has a group for each rank."""

    ranks: int
    rollout: RolloutTrace
    update_flops: int

    @property
    def seconds(self) -> tuple[float, float, float]:
        """Estimate the tower with the prefill, the decoding steps, and the update."""
        rate, rollout = FLOPS_PER_SECOND * (PARALLEL_EFFICIENCY if self.ranks > 1 else 1), self.rollout
        decoding = rollout.step_bytes / BYTES_PER_SECOND + rollout.steps * rollout.step_ops * SECONDS_PER_OP
        return rollout.prefill_flops / rate, decoding, self.update_flops / rate


def prompts_of(videos: int, questions: int = 1) -> list[dict[str, Any]]:
    """Videos differ in a pixel, and questions in their last 20 tokens."""
    prompts = []
    for video in range(videos):
        prompt = with_pixels_on_cpu(reference_group(180, "meta")).prompt
        prompt["pixel_values_videos"] = torch.full((1, 1), float(video)).expand(prompt["pixel_values_videos"].shape)
        for question in range(questions):
            ids = prompt["input_ids"].clone()
            ids[0, -20:] += question
            prompts.append(prompt | {"input_ids": ids})
    return prompts


def trace_iteration(model: Any, ranks: int, new_tokens: int) -> Iteration:
    prompts = prompts_of(ranks)
    rollout = trace_rollout(model.eval(), prompts, GROUP, new_tokens, 0, ranks, memory_budget=FREE_BYTES)
    with fake_ranks(0, ranks) as group:
        vlk.patch(model.train(), group, activation_budget=FREE_BYTES)
        with Meter():  # the rollout has run the frozen tower
            encoded = vlk.encode_prompt(model, prompts[0])
        with Meter([*model.parameters(), *model.buffers()]) as meter:
            patched_update(model, random_group(encoded, GROUP, new_tokens))
    vlk.unpatch(model).zero_grad()
    return Iteration(ranks, rollout, ranks * meter.flops)


def trace_kept(model: Any, questions: int, samples: int, new_tokens: int, with_sampling: bool = True) -> Meter:
    """Trace an iteration on one video with `shared_prompts`, the tower included.

    The sampler runs for its first token, and a pass without gradients stands for the FLOPs of its other steps.
    """
    group = random_group({}, samples, new_tokens)
    vlk.patch(model.train(), activation_budget=FREE_BYTES)
    with (
        sampling_without_values(),
        Meter([*model.parameters(), *model.buffers()]) as meter,
        vlk.shared_prompts(model, prompts_of(1, questions)) as kept,
    ):
        waves, advantages = kept.waves([group.completions] * questions), group.advantages.repeat(questions)
        if with_sampling:
            vlk.sample_groups(model, kept, samples, 1, stop_tokens=[], seed=0, memory_budget="off")
            for wave in waves:
                torch.no_grad()(vlk.completion_logprobs)(model, kept, wave.completions)
        for wave in waves:
            grpo_loss(vlk.completion_logprobs(model, kept, wave.completions), advantages[wave.indexes]).backward()
    vlk.unpatch(model).zero_grad()
    return meter


def kept_figures(model: Any) -> dict[str, tuple[float, float]]:
    one, four = (trace_kept(model, questions, GROUP, 124) for questions in (1, 4))
    few, many = (trace_kept(model, 1, samples, 8000, with_sampling=False) for samples in (4, 64))
    return {
        "Kept prompt: TFLOP of an iteration with one question": (one.flops / 1e12, 4000),
        "Kept prompt: TFLOP for each group, with four questions": (four.flops / 4e12, 1300),
        "Kept prompt: the highest peak of these four traces (GiB)": (
            max(meter.peak for meter in (one, four, few, many)) / GIB,
            FREE_BYTES // GIB,
        ),
        "Waves of 8,000-token completions: peak at G = 64, over G = 4's": (many.peak / few.peak, 1.1),
        "The same: FLOPs for each sample": (many.flops / 64 / (few.flops / 4), 1.0),
    }


def main() -> None:
    model, figures = lora_model(torch.float32), {}
    header("New tokens", "CP", "Prefill (TFLOP)", "Decoding (TB)", "Update (TFLOP)", "Estimates (s)", "In all (s)")
    for new_tokens, most_seconds in ((124, 10), (1000, 24), (8000, 170)):
        for ranks in (1, 4):
            one = trace_iteration(model, ranks, new_tokens)
            counts = one.rollout.prefill_flops / 1e12, one.rollout.step_bytes / 1e12, one.update_flops / 1e12
            row(new_tokens, ranks, *counts, " + ".join(f"{part:.1f}" for part in one.seconds), sum(one.seconds))
        figures[f"Seconds at CP 4 with {new_tokens:,} new tokens, estimated"] = sum(one.seconds), most_seconds

    def traced(prompts: list[dict[str, Any]], rank: int = 0, ranks: int = 1) -> RolloutTrace:
        return trace_rollout(model.eval(), prompts, GROUP, 124, rank, ranks, memory_budget=FREE_BYTES)

    alone, spread = traced(prompts_of(1)), [traced(prompts_of(8), rank, 8) for rank in (0, 7)]
    busiest = max(trace.prefill_bytes + trace.step_bytes for trace in spread)
    with model.disable_adapter():
        plain = traced(prompts_of(1))
    print()
    hold(
        figures
        | kept_figures(model)
        | {
            "Bytes of a rank for 8 groups at CP 8, over one group's": (
                busiest / (alone.prefill_bytes + alone.step_bytes),
                1.15,
            ),
            f"Ops of a step with LoRA, over the {plain.step_ops} without": (alone.step_ops / plain.step_ops, 1.5),
            "Prefill of 4 questions, over one's": (traced(prompts_of(1, 4)).prefill_flops / alone.prefill_flops, 1.1),
        }
    )


if __name__ == "__main__":
    main()
