"""The parts of the ms-swift plugin that need no host. The rest is in `tests/integrations/trainers`."""

import runpy
import sys
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlkernels.backends.megatron.micro_batches import pack_bounds
from vlkernels.cli.main import main


@given(st.integers(1, 4), st.integers(1, 12), st.integers(1, 4), st.integers(1, 16), st.none() | st.integers(1, 9))
def test_packs_are_whole_micro_batches_of_one_step(micro_batch, micro_batches, steps, group, most):
    per_step = micro_batch * micro_batches
    packs = pack_bounds(per_step * steps, per_step, group, micro_batch, most)
    assert [sample for pack in packs for sample in pack] == list(range(per_step * steps))
    assert all(len(pack) % micro_batch == 0 and pack[0] // per_step == pack[-1] // per_step for pack in packs)
    assert most is None or max(map(len, packs)) <= max(most, micro_batch)
    if most is None:  # a group is cut only by the end of a step
        assert all(pack.stop % group == 0 or pack.stop % per_step == 0 for pack, _ in pairwise(packs))


def test_each_group_is_a_pack_of_its_own():
    assert pack_bounds(64, 32, 16, 1, None) == [range(start, start + 16) for start in (0, 16, 32, 48)]


def test_the_plugin_file_names_the_host_that_it_needs(capsys, monkeypatch):
    assert main(["plugin-path", "swift"]) == 0
    monkeypatch.setitem(sys.modules, "swift", None)
    with pytest.raises(ImportError, match=r"ms-swift that work are 4\.6"):
        runpy.run_path(capsys.readouterr().out.strip())
