"""What every adapter checks in its host, with `packaging` for the host."""

import pytest

from vlkernels.frameworks.checking import Hooks
from vlkernels.frameworks.framework import Framework

INSTALLED = Framework("packaging", (Framework("packaging", ()).version,))
OTHER = Framework("packaging", ("1.0", "1.1"), "commit abc1234")
PARSE = "packaging.version.parse"


def test_a_tested_release_gives_its_hooks_in_silence():
    from packaging.version import Version, parse

    assert INSTALLED.check(f"{PARSE}(version)", "packaging.version.Version") == [parse, Version]
    assert Hooks(INSTALLED, (PARSE,)).check(True).status == "ok"


def test_an_untested_release_warns():
    with pytest.warns(UserWarning, match=r"has not been tested .* 1\.0, 1\.1 \(commit abc1234\)"):
        OTHER.check(PARSE)


@pytest.mark.parametrize("hook", ["packaging.version.gone", "packaging.gone.parse", f"{PARSE}(text)", f"{PARSE}()"])
def test_a_missing_hook_names_the_releases_that_work(hook):
    with pytest.raises(ImportError, match=r"vlkernels needs packaging.* that work are 1\.0, 1\.1"):
        OTHER.check(PARSE, hook)
    found = Hooks(OTHER, (hook,)).check(True)
    assert found.failed and "1.0, 1.1" in found.reason and found.fix == 'pip install "packaging==1.1.*"'
