"""The arguments of `vlkernels plan`, and the run that they describe."""

from argparse import ArgumentParser, Namespace

from vlkernels.cli.plan_prompt import FRAMES, prompt_of
from vlkernels.cli.values import budget, coefficient, count, gibibytes, pixels, rate, resolution, seconds, share
from vlkernels.layout.limits import MAX_FRAMES, MAX_RANKS, MAX_TOKENS
from vlkernels.memory.checkpoint_levels import OFF
from vlkernels.planner.model_lookup import BUILT_IN, find_model
from vlkernels.planner.run import GIB, Rates, RunSpec
from vlkernels.planner.trainers import SWIFT, TRAINERS, TRL

_TURN_TOKENS = 100
_COLOCATED_SHARE = 0.5  # verl's default
_OTHER_NAMES = dict.fromkeys(("swift", "ms-swift", "megatron-rlhf"), "megatron")
_OTHER_NAMES |= {"verl-fsdp2": "verl", "fsdp": "fsdp2"}
_SIZES = ("tp", "pp", "cp", "ep")


def add_plan_options(parser: ArgumentParser) -> None:
    ranks, tokens, samples = count(1, MAX_RANKS), count(1, MAX_TOKENS), count(1, 2**20)
    parser.add_argument("--model", required=True, help=f"{', '.join(BUILT_IN)}, a hub name, a folder or a config.json")
    parser.add_argument("--json", action="store_true", help="print only JSON on stdout")
    parser.add_argument("--all", action="store_true", help="list every layout, and not only the best")
    parser.add_argument("--dataset", help="the path that the commands name")

    add = parser.add_argument_group("hardware").add_argument
    add("--gpus", type=ranks, default=8, help="that train (default: 8)")
    add("--gpus-per-node", type=ranks, default=8, help="(default: 8)")
    add("--gpu-memory", type=gibibytes, default=80.0, help="such as 80 or 80GB (default: 80)")
    add("--margin", type=share, default=0.1, help="share of a GPU left for allocator slack and NCCL (default: 0.1)")

    add = parser.add_argument_group("assumed rates", "from which every time is estimated").add_argument
    add("--tflops", type=rate, default=Rates.tflops, help="sustained by one GPU (default: %(default)g)")
    add("--memory-bandwidth", type=rate, default=Rates.memory_gbytes, help="GB/s a GPU (default: %(default)g)")
    add("--node-bandwidth", type=rate, default=Rates.node_gbytes, help="GB/s a GPU (default: %(default)g)")
    add("--network-bandwidth", type=rate, default=Rates.network_gbytes, help="GB/s a GPU (default: %(default)g)")
    decoded = "frames of a 720p file that one rank's CPU threads decode in a second (default: %(default)g)"
    add("--decoding-fps", type=rate, default=Rates.video_fps, help=decoded)

    add = parser.add_argument_group("prompt").add_argument
    add("--frames", type=count(1, MAX_FRAMES), help=f"the most to take (default: {FRAMES}, or all that a rate gives)")
    add("--fps", type=rate, help="frames to take for each second of --duration or --video (default: 2)")
    add("--duration", type=seconds, help="of the video, such as 90s, 10min or 1:30")
    add("--images", type=count(0, MAX_FRAMES), default=0, help="in place of the video, or with its flags beside it")
    add("--max-pixels", type=pixels, help="per frame or image (default: the processor's budget for a whole clip)")
    add("--text-tokens", type=count(0, MAX_TOKENS), help="around the video (default: 50)")
    add = parser.add_argument_group("the prompt's size, by one of").add_mutually_exclusive_group().add_argument
    add("--resolution", type=resolution, help="of the source, such as 1280x720 or 720p (default: 720p)")
    add("--video", help="a video file or a folder of frames")
    add("--prompt-tokens", type=tokens, help="such as 32k; all text, unless --frames is given")

    add = parser.add_argument_group("training").add_argument
    trainer = (
        "megatron is ms-swift's `megatron rlhf`, swift-rlhf its `swift rlhf`, and fsdp2 a loop of your own "
        "(default: megatron, or trl for a generic model and one with recurrent layers)"
    )
    add("--trainer", "--backend", type=_trainer_name, choices=TRAINERS, help=trainer)
    add("--stock", action="store_true", help="plan a run without vlkernels")
    add("--group", type=count(1, 4096), default=16, help="completions of a prompt (default: 16)")
    add("--prompts-per-video", type=count(1, 4096), default=1, help="questions on a video, run together (default: 1)")
    add("--completion-tokens", type=tokens, default=124, help="of the longest completion or turn (default: 124)")
    add("--turns", type=count(1, 4096), default=1, help="of the model in each sample (default: 1)")
    add("--turn-tokens", type=count(0, MAX_TOKENS), help=f"of text between two turns (default: {_TURN_TOKENS})")
    add("--turn-images", type=count(0, 4096), default=0, help="between two turns, each sample's own (default: 0)")
    add("--global-batch", type=samples, help="samples in a step (default: one video's for each GPU)")
    add("--steps-per-generation", type=count(1, 4096), default=1, help="(default: 1)")
    add("--pack-samples", type=samples, help="the most samples in a pack, under ms-swift or verl (default: a group)")
    add("--lora-rank", type=count(0, 4096), default=0, help="(default: full tuning)")
    add("--train-tower", action="store_true", help="train the vision tower too (default: frozen)")
    add("--beta", type=coefficient, help="of the KL term; 0 runs no reference (default: 0, but 0.04 under ms-swift)")
    add("--learning-rate", type=coefficient, help="for the commands (default: 1e-5 with LoRA, or else 1e-6)")
    add("--recompute", type=str.lower, choices=("full", "selective", "none"), default="full", help="(default: full)")
    add("--offload", action="store_true", help="to the CPU: FSDP2's checkpoints, or Megatron's optimizer")
    add("--activation-budget", type=budget, help="GiB for a pack on each rank, auto or off (default: auto)")
    add("--engine-share", type=share, default=0.0, help="of each GPU, for a colocated engine (default: none)")
    add("--engine-sleeps", action="store_true", help="the engine frees its share during the update")

    add = parser.add_argument_group("one layout", "with any of --tp, --pp and --cp, the others are 1").add_argument
    for name, kind in zip(_SIZES, ("tensor", "pipeline", "context", "expert"), strict=True):
        add(f"--{name}", type=ranks, help=f"{kind}-parallel size")
    add("--ddp", action="store_true", help="whole weights on each GPU, under trl or swift-rlhf, in place of FSDP2")


def _trainer_name(text: str) -> str:
    name = "-".join(text.lower().replace("_", " ").split())
    return _OTHER_NAMES.get(name, name)


def given_sizes(options: Namespace) -> dict[str, int]:
    given = {name: size for name in _SIZES if (size := getattr(options, name))}
    sizes = {"tp": 1, "pp": 1, "cp": 1} | given if given.keys() - {"ep"} else given
    return sizes | {"ddp": True} if options.ddp else sizes


def run_of(options: Namespace) -> RunSpec:
    model = find_model(options.model)
    usual = SWIFT if model.runs_on_megatron and not model.recurrent else TRL
    packed, trainer, prompt = not options.stock, TRAINERS.get(options.trainer, usual), prompt_of(options, model)
    recompute = "full" if packed and options.activation_budget not in (None, OFF) else options.recompute
    default_engine = trainer.always_colocated and not options.engine_share
    if options.gpus > options.gpus_per_node and options.gpus % options.gpus_per_node:
        raise ValueError(
            f"nodes of {options.gpus_per_node} GPUs do not divide --gpus {options.gpus}; pass --gpus-per-node"
        )
    if options.learning_rate == 0:
        raise ValueError("--learning-rate 0 would train nothing; pass one such as 1e-6")
    if options.train_tower and model.has_unknown_tower:
        raise ValueError(f"the planner cannot size the vision tower of {model.name}; leave out --train-tower")
    if options.train_tower and model.tower is None:
        raise ValueError(f"{model.name} has no vision tower; leave out --train-tower")
    if options.engine_sleeps and not (options.engine_share or default_engine):
        raise ValueError("--engine-sleeps needs a colocated engine; pass --engine-share too")
    if options.offload and not trainer.offloads:
        raise ValueError(f"{trainer.title} has no flag for --offload; pass a small --activation-budget instead")
    if not trainer.on_megatron and options.offload and (recompute != "full" or not packed):
        raise ValueError("under FSDP2, --offload needs --recompute full and no --stock; leave it out")
    bandwidths = options.memory_bandwidth, options.node_bandwidth, options.network_bandwidth
    return RunSpec(
        model,
        prompt,
        trainer,
        packed,
        gpus=options.gpus,
        gpus_per_node=options.gpus_per_node,
        gpu_bytes=options.gpu_memory * GIB,
        margin=options.margin,
        rates=Rates(options.tflops, *bandwidths, video_fps=options.decoding_fps),
        group=options.group,
        prompts_per_video=options.prompts_per_video if packed and trainer.shares_videos and prompt.patches else 1,
        completion_tokens=options.completion_tokens,
        turns=options.turns,
        turn_tokens=_TURN_TOKENS if options.turn_tokens is None else options.turn_tokens,
        turn_images=options.turn_images,
        given_batch=options.global_batch,
        steps_per_generation=options.steps_per_generation,
        pack_samples=options.pack_samples,
        lora_rank=options.lora_rank,
        train_tower=options.train_tower or not (model.tower is None or trainer.freezes_tower or options.lora_rank),
        beta=trainer.beta if options.beta is None else options.beta,
        given_learning_rate=options.learning_rate,
        recompute=recompute,
        offload=options.offload,
        given_budget=options.activation_budget,
        engine_share=_COLOCATED_SHARE if default_engine else options.engine_share,
        engine_sleeps=options.engine_sleeps or default_engine,
    )
