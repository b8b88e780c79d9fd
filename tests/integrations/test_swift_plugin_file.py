"""The parts of the ms-swift plugin that need no host. The rest is in `tests/integrations/trainers`."""

import runpy
import subprocess
import sys

import pytest

from vlkernels.cli.main import main
from vlkernels.cli.plugins import plugin_path


def test_the_plugin_file_names_the_host_that_it_needs(capsys, monkeypatch):
    assert main(["plugin-path", "swift"]) == 0
    monkeypatch.setitem(sys.modules, "swift", None)
    with pytest.raises(ImportError, match=r"ms-swift that work are 4\.6"):
        runpy.run_path(capsys.readouterr().out.strip())


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("--external_plugins OURS --lr 1 --external_plugins a b", "--external_plugins OURS a b --lr 1"),
        ("--lr -1 --external-plugins=a --x y --external_plugins OURS a", "--lr -1 --external_plugins a OURS --x y"),
        ("--external_plugins=OURS --lr 1", "--external_plugins=OURS --lr 1"),
        ("--external_plugins a --external_plugins b", "--external_plugins a --external_plugins b"),
    ],
)
def test_python_joins_repeated_plugin_flags_as_it_starts_if_one_is_ours(given, wanted):
    given, wanted = ([w.replace("OURS", str(plugin_path("swift"))) for w in line.split()] for line in (given, wanted))
    command = [sys.executable, "-c", "import sys; print(sys.argv[1:], 'torch' in sys.modules)", *given]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"{wanted} False\n"
