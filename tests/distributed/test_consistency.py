import pytest
import torch.distributed as dist

from tests.support.ranks import run_ranks
from vlkernels.distributed.communicator import Communicator
from vlkernels.distributed.consistency import RankReport, check_ranks, failing_together
from vlkernels.distributed.objects import all_gather_objects, all_to_all_objects


def _on_a_mesh(rank):
    rows = Communicator(dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0])
    columns = Communicator(dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0])
    mesh = [rows, columns]
    assert check_ranks(mesh, RankReport({"rows": rank // 2}, [rank, 9 - rank])) == [3, 9]
    with pytest.raises(ValueError, match="given different batches"):
        check_ranks(mesh, RankReport({"batches": rank == 3}))
    with pytest.raises(OSError if rank == 3 else ValueError, match="no such video"), failing_together(mesh):
        if rank == 3:
            raise OSError("no such video")
    with failing_together(mesh):
        pass
    return all_gather_objects(rank, columns), all_to_all_objects([(rank, 0), (rank, 1)], rows)


def test_errors_maxima_and_objects_reach_every_rank_of_a_mesh():
    assert run_ranks(4, _on_a_mesh)[3] == ([1, 3], [(2, 1), (3, 1)])


@pytest.mark.parametrize("groups", [None, []])
def test_a_rank_alone_needs_no_process_group(groups):
    assert check_ranks(groups, RankReport(counts=[4])) == [4]
    assert all_gather_objects("mine", None) == ["mine"]
    with pytest.raises(KeyError), failing_together(groups):
        raise KeyError
