"""All the memory of one GPU under ms-swift's trainer and the plugin, on meta tensors and a fake process group.

Run: .venv-hosts/swift/bin/python -m benchmarks.trace.swift [--layouts]
"""

import os
from math import lcm

from vlkernels.packing.prompt import Prompt

os.environ.update(STAND_IN_DEVICE="meta", LOG_LEVEL="ERROR")

import argparse
import multiprocessing
import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import instruments.hosts.megatron_environment  # noqa: F401

# isort: split
import numpy as np
import torch
import torch.distributed as dist
from mcore_bridge.bridge import GPTBridge
from megatron.core.fusions import fused_bias_swiglu

from benchmarks.trace.tables import header, row
from instruments.fake_cluster import join_fake_cluster
from instruments.hosts.swift_run import pipeline_for, processor
from instruments.meter import Meter
from instruments.reference_workload import config_8b, reference_group
from vlkernels.cli.workload import GrpoGroup
from vlkernels.integrations import regroup
from vlkernels.layout.limits import MAX_TOKENS
from vlkernels.packing.clips import Clip
from vlkernels.packing.sample import Sample
from vlkernels.planner.run import GIB

SCRIPT = Path(__file__).parents[2] / "examples" / "swift_grpo_180_frames.sh"
BOUND_GIB = 40
_WITHOUT_A_GPU = {"check_model": False, "add_version": False}


def script_flags() -> dict[str, str]:
    return dict(re.findall(r"^  --(\w+) ([^\s\"]+) \\$", SCRIPT.read_text(), re.MULTILINE))


def trace(config: Any, group: GrpoGroup, flags: dict[str, Any], rank: int = 0, ranks: int = 8) -> tuple[int, int]:
    """Bytes held between steps, and at the peak of the reference, old and policy passes over one group.

    It runs in a process of its own, because Megatron sets up its groups once.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_trace, config, samples_of(group), flags, rank, ranks).result()


def samples_of(group: GrpoGroup) -> list[Sample]:
    prompt, types = (group.prompt[name][0].numpy() for name in ("input_ids", "mm_token_type_ids"))
    video = Clip(tuple(group.prompt["video_grid_thw"][0].tolist()), torch.zeros(1), b"")
    shared = Prompt(prompt, types, [], [video])
    return [Sample.of_completion(shared, completion.cpu().numpy()) for completion in group.completions]


def build_pipeline(config: Any, flags: dict[str, Any], rank: int, ranks: int, plugin: bool = True) -> Any:
    join_fake_cluster(rank, ranks)
    new_group = dist.new_group
    dist.new_group = lambda *args, backend=None, **kwargs: new_group(*args, **kwargs)  # or gloo would wait for peers
    _fuse_swiglu()
    GPTBridge.load_weights = lambda *_, **__: None
    folder = tempfile.TemporaryDirectory()
    config.save_pretrained(folder.name)
    processor().save_pretrained(folder.name)
    flags = flags | _WITHOUT_A_GPU | {"dataset": "unused", "reward_funcs": "sum_of_ids", "train_iters": 9}
    pipeline = pipeline_for(folder.name, plugin, **flags | {"model": folder.name})
    pipeline.folder = folder  # it lasts as long as the pipeline
    pipeline.args.callbacks = []  # they would write logs
    return pipeline


def _fuse_swiglu() -> None:
    """ms-swift fuses it with torch.compile. Here its kernels only allocate their results."""

    def activated(gate_and_up: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return gate_and_up.new_empty((len(gate_and_up), gate_and_up.shape[1] // 2))

    fused_bias_swiglu.swiglu = fused_bias_swiglu.weighted_swiglu = activated
    fused_bias_swiglu.swiglu_back = lambda _, x: torch.empty_like(x)
    fused_bias_swiglu.weighted_swiglu_back = lambda _, x, weights: (torch.empty_like(x), torch.empty_like(weights))


def _trace(config: Any, samples: list[Sample], flags: dict[str, Any], rank: int, ranks: int) -> tuple[int, int]:
    (video,) = samples[0].videos
    video.pixels = torch.zeros(1, 1, dtype=torch.bfloat16).expand(int(np.prod(video.grid)), 1536)  # on the host
    pipeline = build_pipeline(config, flags, rank, ranks)  # it has a Transformers model, which is on meta on a GPU too
    with Meter() as meter:
        trainer = pipeline.prepare_trainer()
        masters = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
        trainer.moments = [torch.empty_like(weight) for weight in masters * 2]  # Adam makes these in its first step
        meter.peak = meter.live

        (model,), args = trainer.wrapped_models, trainer.args
        (pack,) = regroup.cut_packs(model, samples, [range(len(samples))], most_rows=MAX_TOKENS, in_step=()).packs
        slices = args.context_parallel_size * (args.tensor_model_parallel_size if args.sequence_parallel else 1)
        shape = (-(-pack.packed.pack.mask.tokens // slices), 1, config.text_config.hidden_size)

        def forward() -> torch.Tensor:
            if not trainer.unwrapped_models[0].pre_process:
                received = torch.empty(shape, dtype=args.torch_dtype, device="meta", requires_grad=True)
                trainer.unwrapped_models[0].set_input_tensor(received)
            return regroup.score(model, pack)

        with torch.no_grad():
            model.eval()
            forward()
        model.train()
        # A pipeline stage has a pack in flight for itself and for each later stage, if the step has that many.
        stage = dist.get_rank(trainer.unwrapped_models[0].language_model.pg_collection.pp)
        packs = -(-trainer._per_step // lcm(args.num_generations, args.micro_batch_size))
        outputs = [forward() for _ in range(min(packs, args.pipeline_model_parallel_size - stage))]
        outputs[0].backward(torch.empty_like(outputs[0]))
        del outputs
        return meter.live, meter.peak


def _sizes(tp: int, cp: int, pp: int) -> dict[str, int]:
    return {"tensor_model_parallel_size": tp, "context_parallel_size": cp, "pipeline_model_parallel_size": pp}


def main() -> None:
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", action="store_true", help="also trace other layouts and lengths")
    selective = {"recompute_granularity": "selective", "recompute_method": None, "recompute_num_layers": None}
    cases: list[tuple[str, int, dict[str, Any]]] = [("The script: TP2, CP2", 180, {})]
    if parser.parse_args().layouts:
        cases += [
            ("TP2, PP2", 180, _sizes(2, 1, 2)),
            ("TP2, PP2, selective recompute", 180, _sizes(2, 1, 2) | selective),
            ("CP4", 180, _sizes(1, 4, 1)),
            ("TP2, CP4", 768, _sizes(2, 4, 1)),
        ]
    header("Layout", "Frames", "Between steps (GiB)", "Peak (GiB)")
    peaks = []
    for name, frames, changes in cases:
        flags = {flag: value for flag, value in (script_flags() | changes).items() if value is not None}
        # The first rank has the tower, and the last the head.
        held, peak = max((trace(config_8b(), reference_group(frames, "meta"), flags, rank) for rank in (0, 7)), key=max)
        row(name, frames, held / GIB, peak / GIB)
        peaks.append(peak / GIB)
    if peaks[0] > BOUND_GIB:
        sys.exit(f"the script's peak is over {BOUND_GIB} GiB")


if __name__ == "__main__":
    main()
