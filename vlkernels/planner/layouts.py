"""Parallel layouts, which of them a run allows, and the work that one gives a rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from math import ceil, gcd, lcm
from typing import NamedTuple

from vlkernels.layout.rules import cheapest_ulysses_size, divisors
from vlkernels.planner.run import RunSpec
from vlkernels.planner.trainers import FSDP2, SWIFT, SWIFT_RLHF, TRL


@dataclass(frozen=True)
class RankLayout:
    """Ranks are numbered with TP fastest, then CP, DP and PP. Experts are spread over `ep` consecutive ones."""

    tp: int
    pp: int
    cp: int
    dp: int
    ep: int
    ddp: bool = False  # under Transformers: every GPU holds the whole model, where FSDP2 would shard it over all

    def __str__(self) -> str:
        sizes = f"TP{self.tp} PP{self.pp} CP{self.cp} DP{self.dp}"
        return sizes + f" EP{self.ep}" * (self.ep > 1) + " DDP" * self.ddp


def layout_name(run: RunSpec, layout: RankLayout) -> str:
    """Name a layout by the sizes that its trainer has."""
    if run.trainer.on_megatron:
        return str(layout)
    return f"{'DDP' if layout.ddp else 'FSDP2'} CP{layout.cp} DP{layout.dp}"


def shard_count(run: RunSpec, layout: RankLayout) -> int:
    """Count the GPUs among which Transformers' weights, gradients and optimizer states are divided."""
    return 1 if layout.ddp else run.gpus


def allows(run: RunSpec, layout: RankLayout) -> bool:
    return next(_objections(run, layout), None) is None


def valid_layouts(run: RunSpec, **given: int) -> list[RankLayout]:
    """List the layouts that the run allows and that have the `given` sizes."""

    def choices(name: str, whole: int) -> tuple[int, ...]:
        return (given[name],) if name in given else divisors(whole)

    model, sharded = run.model, run.gpus if run.trainer.on_megatron else 1
    candidates = (
        RankLayout(tp, pp, cp, run.gpus // (tp * pp * cp), ep, ddp)
        for ddp in _wrappers(run, given)
        for tp in choices("tp", gcd(model.kv_heads, sharded))
        for pp in choices("pp", gcd(model.layers, sharded))
        for cp in choices("cp", run.gpus // (tp * pp))
        for ep in choices("ep", gcd(model.experts or 1, sharded, run.gpus_per_node if run.nodes > 1 else 0))
    )
    return [layout for layout in candidates if allows(run, layout)]


def _wrappers(run: RunSpec, given: dict[str, int]) -> tuple[bool, ...]:
    """List the values of `ddp` to try. Given sizes name one layout, which is FSDP2's unless DDP is asked for."""
    if given.get("ddp") or run.stays_quantized:
        return (True,)
    return (False,) if "cp" in given or not run.trainer.offers_ddp else (True, False)


def layouts_of(run: RunSpec, **given: int) -> list[RankLayout]:
    """List the valid layouts. If there is none, the error says why for the simplest."""
    if layouts := valid_layouts(run, **given):
        return layouts
    tp, pp, cp, ep = (given.get(name, 1) for name in ("tp", "pp", "cp", "ep"))
    simplest = RankLayout(tp, pp, cp, run.gpus // (tp * pp * cp), ep, _wrappers(run, given)[-1])
    raise ValueError(next(_objections(run, simplest)))


def _objections(run: RunSpec, layout: RankLayout) -> Iterator[str]:
    model, (tp, pp, cp, dp, ep, ddp) = run.model, vars(layout).values()

    def undivided(flag: str, size: int, whole: int, what: str) -> Iterator[str]:
        if whole % size:
            options = ", ".join(map(str, divisors(whole)[:12]))
            yield f"--{flag} {size} does not divide the {whole:,} {what}; use one of {options}"

    if run.trainer.on_megatron and not model.runs_on_megatron:
        yield f"vlkernels runs {model.name} only under Transformers; pass --trainer trl, swift-rlhf or verl"
    if ddp and not run.trainer.offers_ddp:
        yield f"--ddp is for --trainer trl and swift-rlhf, but this is {run.trainer.name}; leave it out"
    if ddp and not run.lora_rank:
        yield "DDP is planned only for LoRA, as full tuning needs FSDP2's fp32 shards; leave out --ddp"
    if run.trainer.fsdp_checkpoints and not ddp and run.recompute != "full":
        yield f"{run.trainer.title} checkpoints every layer under FSDP2; leave out --recompute, or pass --ddp"
    if cp > 1 and not run.trainer.has_cp:
        yield f"{run.trainer.title} has no CP; leave out --cp, or pass --trainer megatron or trl"
    if not run.trainer.on_megatron and tp * pp * ep > 1:
        yield "FSDP2 has only CP and DP; leave out --tp, --pp and --ep, or pass --trainer megatron or verl-megatron"
    if ep > 1 and not model.experts:
        yield f"--ep {ep} needs experts, and {model.name} has none; leave it out"
    yield from undivided("tp", tp, model.heads, "attention heads")
    yield from undivided("tp", tp, model.kv_heads, "key-value heads")
    yield from undivided("tp", tp, tp if model.experts else model.mlp_width, "columns of the MLP")
    if run.trainer.on_megatron and model.recurrent and model.recurrent.key_heads % (tp * cp):
        yield f"TP{tp} x CP{cp} does not divide the {model.recurrent.key_heads} recurrent key heads; lower one"
    yield from undivided("pp", pp, model.layers, "layers")
    yield from undivided("ep", ep, model.experts or 1, "experts")
    if run.gpus % (tp * pp * cp):
        yield f"TP{tp} x PP{pp} x CP{cp} is {tp * pp * cp}, which does not divide the {run.gpus} GPUs; change one"
    yield from undivided("ep", ep, run.gpus // pp, "GPUs of a pipeline stage")
    for flag, size in (("tp", tp), ("ep", ep)) if run.nodes > 1 else ():
        yield from undivided(flag, size, run.gpus_per_node, "GPUs of a node, inside which it must stay")
    if model.tower and pp > 1 and model.layers // pp < model.tower.deepstack:
        yield (
            f"--pp {pp} leaves the first stage {model.layers // pp} layers, fewer than the {model.tower.deepstack} "
            "DeepStack levels that it adds; lower --pp"
        )
    if run.trainer is TRL and not run.packed and cp > 1:
        yield "TRL's GRPOTrainer has no CP without vlkernels; leave out --cp"
    if not run.trainer.on_megatron and not run.packed:  # stock CP is all-to-all alone
        yield from undivided("cp", cp, model.heads, "attention heads, as all-to-all needs without vlkernels")
        if not run.in_one_node(cp):
            yield f"--cp {cp} would take all-to-all outside a node of {run.gpus_per_node} GPUs; lower it"
    if run.global_batch % dp:
        yield f"DP{dp} does not divide the {run.global_batch} samples of a step; change --global-batch, or raise --cp"
    samples = run.generation_samples
    if run.prompts_per_video > 1 and samples % (run.video_samples * dp):
        yield (
            f"a generation has {samples} samples, but each of {dp} DP ranks needs whole videos of {run.video_samples}; "
            f"make --global-batch a multiple of {run.video_samples * dp}, or raise --cp"
        )
    if run.trainer is SWIFT:
        if samples % (run.group * dp) or samples < run.gpus:
            yield (
                f"a generation has {samples} samples, but ms-swift needs whole groups of {run.group} for each of {dp} "
                f"DP ranks, and a sample for each of {run.gpus} GPUs; raise --global-batch or --steps-per-generation"
            )
    elif run.trainer is not FSDP2:
        grouped = samples if run.trainer in (TRL, SWIFT_RLHF) else run.global_batch
        if grouped % run.group or (run.global_batch % run.gpus and not run.trainer.on_megatron):
            yield (
                f"{run.trainer.title} cannot make whole groups of {run.group}, and equal shares for {run.gpus} GPUs, "
                f"of {run.global_batch} samples a step; make --global-batch a multiple of {lcm(run.group, run.gpus)}"
            )


class RankWork(NamedTuple):
    """One forward and backward of a data-parallel rank: a pack, or without vlkernels a sample."""

    samples: int
    tokens: int
    loss_tokens: int  # those that get a log-prob
    per_step: int  # how many such passes a step has

    def is_wave(self, run: RunSpec) -> bool:
        """Tell whether these are completions alone, whose prompt is kept from an earlier pass."""
        return self.tokens == self.samples * run.tail_tokens


def work_of(run: RunSpec, layout: RankLayout) -> RankWork:
    rank_samples = run.global_batch // layout.dp
    cap = run.pack_samples if run.trainer.caps_packs else None
    in_step = ceil(run.video_samples / run.steps_per_generation) if run.trainer.shuffles_samples else run.video_samples
    group = min(in_step, rank_samples)  # a pack ends where a video's samples do
    samples = min(group, cap or group) if run.packed else 1
    count = ceil(rank_samples / group) * ceil(group / samples)
    prompts = run.video_prompt_tokens if run.packed else run.prompt.tokens
    return RankWork(samples, prompts + samples * run.tail_tokens, samples * run.loss_tokens, count)


def prompt_work(run: RunSpec) -> RankWork:
    """Describe a pass over one video's prompts alone, for the logits that follow each."""
    return RankWork(0, run.video_prompt_tokens, run.prompts_per_video, 1)


def videos_of(run: RunSpec, layout: RankLayout) -> int:
    """Count the videos, or the prompts without one, that a data-parallel rank has in a generation."""
    return ceil(run.generation_samples / layout.dp / run.video_samples)


def ulysses_size(run: RunSpec, layout: RankLayout) -> int:
    """Count the CP ranks that trade heads for tokens, as `ring_attention` would. The ring runs across such groups."""
    if not run.packed:
        return 1 if run.trainer.on_megatron else layout.cp
    local = run.gpus_per_node // layout.tp if run.nodes > 1 else layout.cp
    return _cheapest_size(run.model.heads // layout.tp, run.model.kv_heads // layout.tp, layout.cp, local)


@cache
def _cheapest_size(heads: int, kv_heads: int, cp: int, local: int) -> int:
    """`local` of the CP ranks can share a node."""
    return cheapest_ulysses_size(cp, heads, kv_heads, lambda size: local % size == 0)
