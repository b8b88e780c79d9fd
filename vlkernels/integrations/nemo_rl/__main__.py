"""Runs one of NeMo-RL's GRPO scripts, with vlkernels' `setup` in the place of its own."""

import runpy
import sys
from argparse import REMAINDER, ArgumentParser
from pathlib import Path


def main() -> None:
    parser = ArgumentParser(prog="python -m vlkernels.integrations.nemo_rl", description=__doc__)
    parser.add_argument("script", type=Path, help="such as examples/run_grpo.py")
    parser.add_argument("arguments", nargs=REMAINDER, help="the script's own")
    options = parser.parse_args()
    if not options.script.is_file():
        parser.error(f"there is no file {options.script}; name a script, such as NeMo-RL's examples/run_grpo.py")

    from vlkernels.integrations.nemo_rl import grpo

    grpo.install(options.script.name)
    sys.argv = [str(options.script), *options.arguments]
    sys.path.insert(0, str(options.script.resolve().parent))
    runpy.run_path(str(options.script), run_name="__main__")


if __name__ == "__main__":
    main()
