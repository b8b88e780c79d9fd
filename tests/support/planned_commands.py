"""The commands that `vlkernels plan` prints, as a shell reads them."""

import json
import shlex
from contextlib import redirect_stdout
from io import StringIO

from vlkernels.cli.main import main


def planned(arguments):
    """The report, and its own trainer's command."""
    with redirect_stdout(StringIO()) as out:
        assert main(["plan", *shlex.split(arguments), "--json"]) == 0
    report = json.loads(out.getvalue())
    return report, report["commands"][report["trainer"]]


def words_of(command):
    """Of the last line, with those that it continues."""
    return shlex.split(command.replace("\\\n", "").splitlines()[-1])
