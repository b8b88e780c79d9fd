"""Arguments, and turning any failure into one line."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

import vlkernels
from vlkernels.cli.check_options import add_check_options
from vlkernels.cli.errors import one_line
from vlkernels.cli.plan_command import run_plan
from vlkernels.cli.plan_options import add_plan_options
from vlkernels.cli.plugins import PLUGINS, plugin_path
from vlkernels.cli.values import count
from vlkernels.frameworks.requirements import FRAMEWORKS, SWIFT, check_requirements, describe_faults
from vlkernels.layout.limits import BACKENDS, MAX_FRAMES


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.command(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print(f"vlkernels: error: {one_line(error)}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vlkernels", description=vlkernels.__doc__)
    parser.add_argument("--version", action="version", version=vlkernels.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(command=run)
        return added

    demo = command("demo", _demo, "run one GRPO update on a video, patched and stock")
    demo.add_argument("--model", help="a hub name or a folder (default: a small model with random weights)")
    demo.add_argument("--video", help="a video file or a folder of frames (default: a generated MP4)")
    demo.add_argument("--frames", type=count(1, MAX_FRAMES), default=180, help="frames to sample (default: 180)")
    pixels = "per frame, for a tuned family (default: 46080, or 501760 with --model)"
    demo.add_argument("--max-pixels", type=count(1024, 2**24), help=pixels)
    demo.add_argument("--group", type=count(1, 4096), default=16, help="completions of the prompt (default: 16)")
    demo.add_argument("--cp", type=count(1, 64), help="context-parallel ranks (default: 1, or all of torchrun's)")
    backend = "as for patch; on a CPU, triton is interpreted (default: auto)"
    demo.add_argument("--backend", choices=("auto", *BACKENDS), default="auto", help=backend)
    demo.add_argument("--no-compare", action="store_true", help="skip the stock run")
    demo.add_argument("--json", action="store_true", help="print only JSON on stdout")

    summary = 'check and time every kernel on this device, and save the findings for backend="auto"'
    doctor = command("doctor", _doctor, summary)
    doctor.add_argument("--host", choices=FRAMEWORKS, help="check a trainer's or an engine's packages instead")
    doctor.add_argument("--json", action="store_true", help="print only JSON on stdout")

    summary = "read a dataset as the trainer would, and list its bad rows and files"
    add_check_options(command("check", _check, summary))

    add_plan_options(command("plan", run_plan, "say whether a run fits its GPUs, in which layout, and how fast"))

    summary = "print the path of a trainer's plugin, for ms-swift's --external_plugins or Trinity-RFT's --plugin-dir"
    command("plugin-path", _plugin_path, summary).add_argument("host", choices=PLUGINS)
    return parser


def _plugin_path(options: argparse.Namespace) -> int:
    print(plugin_path(options.host))
    # Without Transformer Engine, ms-swift fails in its own imports, before it loads a plugin.
    if options.host == "swift" and SWIFT.version and (faults := describe_faults("swift", check_requirements("swift"))):
        print(f"vlkernels: warning: {faults}", file=sys.stderr)
    return 0


def _check(options: argparse.Namespace) -> int:
    from vlkernels.cli.check import run_check

    return run_check(options)


def _doctor(options: argparse.Namespace) -> int:
    if options.host:
        from vlkernels.cli.doctor_host import run_doctor_host

        return run_doctor_host(options)
    from vlkernels.cli.doctor import run_doctor

    return run_doctor(options)


def _demo(options: argparse.Namespace) -> int:
    import torch

    from vlkernels.cli.processes import launched_world_size, start_ranks

    if options.video and not os.path.exists(os.path.expanduser(options.video)):
        vlkernels.load_video(options.video)  # raises, before any rank has started
    launched = launched_world_size()
    if launched and options.cp not in (None, launched):
        raise ValueError(f"--cp {options.cp} does not match torchrun's {launched} ranks; leave it out")
    if options.backend == "triton" and not (launched or torch.cuda.device_count() or "TRITON_INTERPRET" in os.environ):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, so the work goes to new processes
        start_ranks(options.cp or 1, partial(_demo_rank, options))
    elif launched or options.cp in (None, 1):
        _demo_rank(options)
    else:
        start_ranks(options.cp, partial(_demo_rank, options))
    return 0


def _demo_rank(options: argparse.Namespace, init_method: str | None = None) -> None:
    from vlkernels.cli.demo import run_demo
    from vlkernels.cli.processes import joined

    with joined(init_method) as device:
        run_demo(options, device)
