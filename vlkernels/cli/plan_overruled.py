"""The arguments of `vlkernels plan` that do nothing for a run, and the defaults that its trainer overrules."""

from argparse import Namespace
from collections.abc import Iterator

from vlkernels.planner.run import RunSpec
from vlkernels.planner.trainers import TRAINERS

_NO_SHARED_VIDEO = "here: it needs a video or images, vlkernels, and --trainer trl or fsdp2"


def overruled_flags(options: Namespace, run: RunSpec) -> Iterator[str]:
    trainer, is_one_turn = run.trainer, run.turns == 1
    no_cap, is_text = run.packed and not trainer.caps_packs, options.prompt_tokens and not run.prompt.frames
    capping = ", ".join(name for name, other in TRAINERS.items() if other.caps_packs)
    idle = [
        ("--pack-samples", options.pack_samples and not run.packed, "with --stock, which makes no packs"),
        ("--pack-samples", options.pack_samples and no_cap, f"with --trainer {trainer.name}; it applies to {capping}"),
        ("--prompts-per-video", options.prompts_per_video != run.prompts_per_video, _NO_SHARED_VIDEO),
        ("--activation-budget", options.activation_budget and not run.packed, "with --stock"),
        ("--recompute", options.recompute != run.recompute, "beside --activation-budget, which decides what is kept"),
        ("--turn-tokens", options.turn_tokens is not None and is_one_turn, "with one turn; pass --turns"),
        ("--turn-images", options.turn_images and is_one_turn, "with one turn; pass --turns"),
        ("--text-tokens", options.text_tokens is not None and is_text, "beside --prompt-tokens, which are all text"),
    ]
    yield from (f"{flag} does nothing {reason}." for flag, is_idle, reason in idle if is_idle)
    if options.fps and not (options.duration or options.video):
        yield f"--fps gives no count of frames without --duration or --video, so {run.prompt.frames:,} are planned."
    if run.train_tower and not options.train_tower:
        yield f"{trainer.title} cannot freeze the tower in full tuning, so it is planned as trained."
    if run.engine_share != options.engine_share:
        yield f"verl colocates its engine, so this is planned: --engine-share {run.engine_share} --engine-sleeps."
