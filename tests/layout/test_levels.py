"""A tree's levels, against walking each row's ancestors."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vlkernels.layout.spans import offsets_of
from vlkernels.layout.tree_levels import levels_of


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 99)), min_size=1, max_size=12), st.integers(0, 4))
def test_each_segment_follows_its_parent_and_knows_the_rows_before_it(drawn, reach):
    bounds = offsets_of(np.array([length for length, _ in drawn]))
    parents = [choice % (segment + 1) - 1 for segment, (_, choice) in enumerate(drawn)]
    paths = {-1: [-1] * reach}  # the pack rows up to each segment's end
    for segment, parent in enumerate(parents):
        paths[segment] = paths[parent] + list(range(bounds[segment], bounds[segment + 1]))

    levels = levels_of(np.stack([bounds[:-1], bounds[1:]], 1), np.array(parents), reach)
    assert sorted(levels.rows) == list(range(bounds[-1]))
    starts = levels.rows[offsets_of(np.concatenate(levels.lengths))[:-1]]
    order, pack_tokens = np.searchsorted(bounds, starts).tolist(), np.append(levels.rows, -1)
    for table, segments in ((levels.last, order), (levels.before, [parents[segment] for segment in order])):
        assert pack_tokens[table].tolist() == [paths[segment][len(paths[segment]) - reach :] for segment in segments]
    by_level = np.split(np.array(order), np.cumsum([len(level) for level in levels.lengths])[:-1])
    assert {parents[segment] for segment in by_level[0]} == {-1}
    for above, level, places in zip(by_level[:-1], by_level[1:], levels.parents, strict=True):
        assert above[places].tolist() == [parents[segment] for segment in level]
