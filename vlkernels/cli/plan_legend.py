"""What the columns of a plan's table mean, for the run at hand."""

from vlkernels.planner.memory_use import MemoryUse
from vlkernels.planner.run import RunSpec


def legend(run: RunSpec) -> list[str]:
    rates, steps = run.rates, run.steps_per_generation
    entries = _layout_entries(run) | {
        "Iteration": f"sampling {run.generation_samples:,} completions and training on them, in {steps} "
        f"step{'s' * (steps > 1)}. It is the sum of the next four.",
        "Video": "waiting for files to be decoded"
        + ", which is done ahead" * (run.packed and run.trainer.decodes_ahead),
        "Prefill": "the forward pass of the vision tower and the prompts, before sampling",
        "Sampling": f"by {_sampler(run)}, with every completion at its full length",
        "Update": "forward and backward, with any passes of the old policy and the reference",
        "Peak": "the memory that the fullest GPU needs",
        "Parts": ", ".join(f"{name[0].upper()} {name}" for name in MemoryUse._fields) + " or sampler; | is the limit",
    }
    if run.prompt.frames:
        entries["Most frames"] = "of this size that would fit"
    if run.packed:
        entries["Stock"] = "the same run without vlkernels; - if it has no such layout"
    return [
        *(f"{name:<12}{meaning}" for name, meaning in entries.items()),
        f"Times are estimates, at {rates.tflops:g} TFLOP/s, {rates.video_fps:g} decoded frames a second, and these "
        f"GB/s: memory {rates.memory_gbytes:g}, node {rates.node_gbytes:g}, network {rates.network_gbytes:g}.",
    ]


def _layout_entries(run: RunSpec) -> dict[str, str]:
    common = {"CP, DP": "GPUs that share one sequence (context parallelism), and such groups (data parallelism)"}
    if not run.trainer.on_megatron:
        return {"Weights": "FSDP2 shards them over all GPUs; with DDP each GPU has them whole"} | common
    experts = {"EP": "GPUs that share the experts"} if run.model.experts else {}
    sizes = "GPUs that share a layer (tensor and sequence parallelism), and pipeline stages"
    return {"TP, PP": sizes} | common | experts


def _sampler(run: RunSpec) -> str:
    if run.engine_share:
        return "an engine on the same GPUs"
    if run.uses_engine:
        return f"an engine on {run.gpus:,} other GPUs"
    return "vlkernels' sampler" if run.packed else "Transformers' generate"
