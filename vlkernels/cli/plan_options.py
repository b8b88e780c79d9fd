"""The arguments of `vlkernels plan`, and the run that they describe."""

from argparse import ArgumentParser, Namespace

from vlkernels.cli.values import count, gibibytes, pixels, rate, resolution, share
from vlkernels.limits import MAX_FRAMES, MAX_RANKS, MAX_TOKENS
from vlkernels.planner.configs import find_model
from vlkernels.planner.prompts import FPS, Prompt, prompt_of_length, video_prompt
from vlkernels.planner.run import FSDP2, GIB, MEGATRON, Rates, Run
from vlkernels.planner.sizes import BUILT_IN, Model

_FRAMES, _RESOLUTION = 180, (720, 1280)
_SIZES = ("tp", "pp", "cp", "ep")


def add_plan_options(parser: ArgumentParser) -> None:
    ranks, tokens, samples = count(1, MAX_RANKS), count(1, MAX_TOKENS), count(1, 2**20)
    parser.add_argument("--model", required=True, help=f"{', '.join(BUILT_IN)}, a hub name, a folder or a config.json")
    parser.add_argument("--json", action="store_true", help="print only JSON on stdout")
    parser.add_argument("--all", action="store_true", help="list every layout, and not only the best")

    add = parser.add_argument_group("hardware").add_argument
    add("--gpus", type=ranks, default=8, help="that train (default: 8)")
    add("--gpus-per-node", type=ranks, default=8, help="(default: 8)")
    add("--gpu-memory", type=gibibytes, default=80.0, help="such as 80 or 80GB (default: 80)")
    add("--margin", type=share, default=0.1, help="share of a GPU left for allocator slack and NCCL (default: 0.1)")
    add("--tflops", type=rate, default=Rates.tflops, help="sustained by one GPU (default: %(default)g)")
    add("--memory-bandwidth", type=rate, default=Rates.memory_gbytes, help="GB/s a GPU (default: %(default)g)")
    add("--node-bandwidth", type=rate, default=Rates.node_gbytes, help="GB/s a GPU (default: %(default)g)")
    add("--network-bandwidth", type=rate, default=Rates.network_gbytes, help="GB/s a GPU (default: %(default)g)")

    add = parser.add_argument_group("prompt").add_argument
    add("--frames", type=count(1, MAX_FRAMES), help=f"(default: {_FRAMES})")
    add("--max-pixels", type=pixels, help="per frame (default: the processor's budget for a whole clip)")
    add("--text-tokens", type=count(0, MAX_TOKENS), default=50, help="around the video (default: 50)")
    add = parser.add_argument_group("the prompt's size, by one of").add_mutually_exclusive_group().add_argument
    add("--resolution", type=resolution, help="of the source, such as 1280x720 or 720p (default: 720p)")
    add("--video", help="a video file or a folder of frames")
    add("--prompt-tokens", type=tokens, help="such as 32k; all text, unless --frames is given")

    add = parser.add_argument_group("training").add_argument
    add(
        "--trainer",
        "--backend",
        type=str.lower,
        choices=(MEGATRON, FSDP2),
        default=MEGATRON,
        help="(default: megatron)",
    )
    add("--stock", action="store_true", help="plan a run without vlkernels")
    add("--group", type=count(1, 4096), default=16, help="completions of a prompt (default: 16)")
    add("--completion-tokens", type=tokens, default=124, help="of the longest completion (default: 124)")
    add("--global-batch", type=samples, help="samples in a step (default: one group for each GPU)")
    add("--steps-per-generation", type=count(1, 4096), default=1, help="(default: 1)")
    add("--pack-samples", type=samples, help="the most samples in a pack, under Megatron (default: a group)")
    add("--lora-rank", type=count(0, 4096), default=0, help="(default: full tuning)")
    add("--train-tower", action="store_true", help="train the vision tower too (default: frozen)")
    add("--recompute", type=str.lower, choices=("full", "selective", "none"), default="full", help="(default: full)")
    add("--offload", action="store_true", help="to the CPU: FSDP2's checkpoints, or Megatron's optimizer")
    add("--engine-share", type=share, default=0.0, help="of each GPU, for a colocated engine (default: none)")
    add("--engine-sleeps", action="store_true", help="the engine frees its share during the update")

    add = parser.add_argument_group("one layout", "with any of --tp, --pp and --cp, the others are 1").add_argument
    for name, kind in zip(_SIZES, ("tensor", "pipeline", "context", "expert"), strict=True):
        add(f"--{name}", type=ranks, help=f"{kind}-parallel size")


def given_sizes(options: Namespace) -> dict[str, int]:
    given = {name: size for name in _SIZES if (size := getattr(options, name))}
    return {"tp": 1, "pp": 1, "cp": 1} | given if given.keys() - {"ep"} else given


def run_of(options: Namespace) -> Run:
    model = find_model(options.model)
    packed = not options.stock
    if options.gpus > options.gpus_per_node and options.gpus % options.gpus_per_node:
        raise ValueError(
            f"nodes of {options.gpus_per_node} GPUs do not divide --gpus {options.gpus}; pass --gpus-per-node"
        )
    if options.train_tower and model.tower is None:
        raise ValueError(f"{model.name} has no vision tower; leave out --train-tower")
    if options.engine_sleeps and not options.engine_share:
        raise ValueError("--engine-sleeps needs a colocated engine; pass --engine-share too")
    if options.trainer == FSDP2 and options.offload and (options.recompute != "full" or not packed):
        raise ValueError("under FSDP2, --offload needs --recompute full and no --stock; leave it out")
    return Run(
        model,
        _prompt(options, model),
        options.trainer,
        packed,
        gpus=options.gpus,
        gpus_per_node=options.gpus_per_node,
        gpu_bytes=options.gpu_memory * GIB,
        margin=options.margin,
        rates=Rates(options.tflops, options.memory_bandwidth, options.node_bandwidth, options.network_bandwidth),
        group=options.group,
        completion_tokens=options.completion_tokens,
        given_batch=options.global_batch,
        steps_per_generation=options.steps_per_generation,
        pack_samples=options.pack_samples,
        lora_rank=options.lora_rank,
        train_tower=options.train_tower,
        recompute=options.recompute,
        offload=options.offload,
        engine_share=options.engine_share,
        engine_sleeps=options.engine_sleeps,
    )


def _prompt(options: Namespace, model: Model) -> Prompt:
    tower, frames = model.tower, options.frames or _FRAMES
    if options.prompt_tokens and options.max_pixels:
        raise ValueError("--prompt-tokens already sets the prompt's size; leave out --max-pixels")
    if options.prompt_tokens and not options.frames:
        return Prompt(options.prompt_tokens)
    if tower is None:
        raise ValueError(f"{model.name} takes no video; pass --prompt-tokens, and no --frames")
    if options.prompt_tokens:
        return prompt_of_length(tower, frames, options.prompt_tokens, options.text_tokens)
    if options.video is None:
        return video_prompt(tower, frames, options.resolution or _RESOLUTION, options.max_pixels, options.text_tokens)

    from vlkernels.video.loading import probe_video

    clip = probe_video(options.video, FPS)
    frames = min(frames, clip.frames)
    fps = (frames - 1) / clip.seconds if frames > 1 and clip.seconds else FPS
    return video_prompt(tower, frames, clip.size, options.max_pixels, options.text_tokens, fps)
