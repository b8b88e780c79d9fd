"""The parts of the ms-swift plugin that need no host. The rest is in `tests/integrations/trainers`."""

import runpy
import sys

import pytest

from vlkernels.cli.main import main


def test_the_plugin_file_names_the_host_that_it_needs(capsys, monkeypatch):
    assert main(["plugin-path", "swift"]) == 0
    monkeypatch.setitem(sys.modules, "swift", None)
    with pytest.raises(ImportError, match=r"ms-swift that work are 4\.6"):
        runpy.run_path(capsys.readouterr().out.strip())
