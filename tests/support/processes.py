"""Fresh Python processes, without the settings that the test session made for itself."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def clean_environment(**extra):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return environment | {"PYTHONPATH": str(ROOT)} | extra


def run(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=clean_environment(**environment), capture_output=True, text=True, timeout=900
    )


def run_python(code, **environment):
    result = run("-c", textwrap.dedent(code), **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout
