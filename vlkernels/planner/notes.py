"""What a user should know of a plan, beyond its figures."""

from collections.abc import Iterator
from math import ceil, prod

from vlkernels.memory.checkpoint_levels import AUTO
from vlkernels.planner.commands.trl import trl_objection
from vlkernels.planner.layouts import RankLayout, work_of
from vlkernels.planner.rollout_memory import context_length, engine_min_bytes, engine_tp, engine_tp_sizes
from vlkernels.planner.run import GIB, RunSpec
from vlkernels.planner.search import excess, resident_bytes
from vlkernels.planner.trainers import FSDP2, TRL


def notes_on(run: RunSpec, best: RankLayout) -> Iterator[str]:
    model, prompt = run.model, run.prompt
    if run.sample_tokens > model.context:
        yield (
            f"A sample has {run.sample_tokens:,} tokens, over the model's context of {model.context:,}; "
            "shorten it, or extend the model's RoPE."
        )
    if prompt.source and prompt.size and not prompt.max_pixels and prompt.frame_budget < prod(prompt.source):
        yield (
            f"The processor's budget for a whole clip shrinks these frames to {prompt.size[1]}x{prompt.size[0]}; "
            "pass --max-pixels to choose their size."
        )
    if engine_tp(run) is None and (run.engine_share or not run.trainer.samples_itself):
        needed = engine_min_bytes(run, tp := engine_tp_sizes(run)[-1])
        fix = f"raise --engine-share to {ceil(100 * needed / run.usable_bytes) / 100}"
        yield (
            f"The engine will not start: even at TP{tp} it needs {needed / GIB:.1f} GiB a GPU for its weights and a "
            f"context of {context_length(run):,} tokens; "
            f"{fix if run.engine_share and needed < run.usable_bytes else 'give it larger GPUs, or several nodes'}."
        )
    is_capped, samples = run.pack_samples and run.trainer.caps_packs, work_of(run, best).samples
    if run.packed and not is_capped and samples < run.group:
        yield (
            f"{best} gives a rank {samples} samples a step, so a group of {run.group} runs its prompt more than once; "
            f"--global-batch {run.group * best.dp} would avoid that."
        )
    if not run.trainer.on_megatron and run.recompute == "selective":
        yield "FSDP2 has no selective recompute, so every activation is counted as kept."
    resident = resident_bytes(run, best) + run.awake_engine_bytes
    if run.budget == AUTO and excess(run, [best]) > 0 and resident < run.usable_bytes:
        yield (
            "The plan does not count on the default budget's last resorts, which may still let this run, more slowly: "
            "checkpoints in CPU memory, and a group cut into several packs."
        )
    if run.trainer in (TRL, FSDP2) and (objection := trl_objection(run)):
        yield f"There is no command for TRL: {objection}."
