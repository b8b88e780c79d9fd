"""The commands that `vlkernels plan` prints, as a shell reads them."""

import json
import re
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


def described_row(command):
    """The data file that the command's comment names, and the row that it shows."""
    file, row = re.search(r"^# Each row of '(.*?)' is like (.*)", command, re.M).groups()
    return file, json.loads(row)
