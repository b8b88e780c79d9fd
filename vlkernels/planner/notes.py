"""What a user should know of a plan, beyond its figures."""

from collections.abc import Iterator
from math import ceil, prod

from vlkernels.memory.checkpoint_levels import AUTO
from vlkernels.planner.commands.trl import trl_objection
from vlkernels.planner.layouts import RankLayout, layout_name, work_of
from vlkernels.planner.rollout_memory import context_length, engine_min_bytes, engine_tp, engine_tp_sizes
from vlkernels.planner.run import GIB, RunSpec
from vlkernels.planner.search import excess, resident_bytes
from vlkernels.planner.trainers import FSDP2, TRL


def notes_on(run: RunSpec, best: RankLayout) -> Iterator[str]:
    model, prompt = run.model, run.prompt
    yield from _on_the_model(run)
    if run.sample_tokens > model.context:
        yield (
            f"A sample has {run.sample_tokens:,} tokens, over the model's context of {model.context:,}; "
            "shorten it, or extend the model's RoPE."
        )
    if prompt.source and prompt.size and not prompt.max_pixels and prompt.frame_budget < prod(prompt.source):
        yield (
            f"The processor's budget shrinks these frames to {prompt.size[1]}x{prompt.size[0]}; "
            "pass --max-pixels to choose their size."
        )
    if engine_tp(run) is None and run.uses_engine:
        needed = engine_min_bytes(run, tp := engine_tp_sizes(run)[-1])
        fix = f"raise --engine-share to {ceil(100 * needed / run.usable_bytes) / 100}"
        yield (
            f"The engine will not start: even at TP{tp} it needs {needed / GIB:.1f} GiB a GPU for its weights and a "
            f"context of {context_length(run):,} tokens; "
            f"{fix if run.engine_share and needed < run.usable_bytes else 'give it larger GPUs, or several nodes'}."
        )
    is_capped, samples = run.pack_samples and run.trainer.caps_packs, work_of(run, best).samples
    is_shuffled = run.trainer.shuffles_samples and run.steps_per_generation > 1
    if run.packed and is_shuffled:
        yield f"{run.trainer.title} shuffles a generation's samples, so each of its steps runs every prompt again."
    elif run.packed and not is_capped and samples < run.group:
        yield (
            f"{layout_name(run, best)} gives a rank {samples} samples a step, so a group of {run.group} runs its "
            f"prompt more than once; --global-batch {run.group * best.dp} would avoid that."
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


def _on_the_model(run: RunSpec) -> Iterator[str]:
    """Say what was assumed of a config."""
    model = run.model
    if model.is_generic:
        yield (
            f"{model.name} is a generic model, planned from its config as layers of full attention and gated MLPs. "
            "Only its first call shows whether vlkernels supports it."
        )
    if model.has_unknown_tower:
        yield (
            "The planner cannot know its vision tower: the tower's weights, memory and time are left out, and so is "
            "decoding. Add your frame settings to the command."
        )
    if model.quantization is None:
        return
    method, bits = model.quantization
    if run.stays_quantized:
        yield (
            f"This checkpoint is quantised by {method}: its layers are counted at {bits:g} bits a weight, whole on "
            "each GPU. Dequantising is not counted, and the method must support training with PEFT."
        )
    else:
        reason = "its config gives no bits" if bits is None else "only LoRA under trl or swift-rlhf leaves it as it is"
        yield (
            f"This checkpoint is quantised by {method}, but it is planned in bf16, because {reason}. "
            "If the trainer refuses it, pass the unquantised model."
        )
