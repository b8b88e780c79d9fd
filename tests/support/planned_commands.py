"""The commands that `vlkernels plan` prints, as a shell reads them."""

import json
import re
import shlex
from contextlib import redirect_stdout
from io import StringIO
from itertools import pairwise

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


def flags_of(command):
    """Each flag with its one value."""
    words = words_of(command)
    return {word[2:]: value for word, value in pairwise(words) if word.startswith("--")}


def exported(command):
    return dict(re.findall(r"^export (\w+)=(\S+)", command, re.M))
