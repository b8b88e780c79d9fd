"""What the adapters of slime and NeMo-RL do without their hosts. The rest is in `trainers/`."""

from argparse import Namespace
from importlib.util import find_spec

import pytest
import torch

from instruments.hosts.text_models import small_text_model
from tests.integrations.vision_spans import assert_only_a_sampled_span_is_text
from tests.support.processes import run_python
from tests.support.ranks import run_ranks
from vlkernels.cli.main import main
from vlkernels.distributed.communicator import Communicator
from vlkernels.integrations import nemo_rl, slime
from vlkernels.integrations.nemo_rl.options import check_options
from vlkernels.integrations.nemo_rl.rows import read_row, scored_tokens
from vlkernels.integrations.slime import exchange
from vlkernels.models import architecture_of

without_hosts = pytest.mark.skipif(bool(find_spec("slime") or find_spec("nemo_rl")), reason="a host is installed")


def exchanged(rank, whole_micro_batches):
    """Two steps of two groups of four, with every other row on this rank."""
    mine = range(rank, 16, 2)
    data = {
        "tokens": [torch.tensor([row // 4] * 9 + [row]) for row in mine],
        "total_lengths": [10] * 8,
        "response_lengths": [1] * 8,
        "rollout_mask_sums": torch.tensor(mine, dtype=torch.float32),
        "raw_reward": list(range(8)),  # as long as the rank's lists, by chance
        "num_microbatches": [2, 1],
        "micro_batch_indices": [[0, 1], [2, 3], [4, 5, 6, 7]],
    }
    rows = exchange.take_rows(data, architecture_of(small_text_model().config), rank)
    rows = exchange.exchange_rows(rows, Communicator(None), whole_micro_batches)
    exchange.put_rows(data, rows)
    assert data["raw_reward"] == list(range(8))
    assert data["rollout_mask_sums"].tolist() == [ids[-1] for ids in data["tokens"]]
    return sorted((row.step, int(row.fields["tokens"][-1])) for row in rows)


def test_slimes_actors_exchange_rows_until_each_has_whole_groups_of_each_step():
    wanted = [[(row // 8, row) for row in range(16) if row // 4 % 2 == rank] for rank in range(2)]
    assert run_ranks(2, exchanged, False) == wanted


def test_slimes_own_micro_batches_can_move_whole():
    """Those of the first step have one group each, and those of the second have two."""
    wanted = [
        [(0, 4 * rank + row) for row in range(4)] + [(1, row) for row in range(8 + rank, 16, 2)] for rank in (0, 1)
    ]
    assert run_ranks(2, exchanged, True) == wanted


def read_by_slime(store, ids, mask):
    fields = {"tokens": ids, "response_lengths": len(ids) - 3, "loss_masks": mask[3:]}
    return exchange._read(store, fields, None)


def read_by_nemo_rl(store, ids, mask):
    data = {"input_ids": ids[None], "input_lengths": torch.tensor([len(ids)]), "token_mask": mask[None]}
    return read_row(data, 0, scored_tokens(data, store), {}, store)


@pytest.mark.parametrize("read", [read_by_slime, read_by_nemo_rl])
def test_a_vision_span_without_pixels_is_text_only_if_the_policy_sampled_it(read):
    assert_only_a_sampled_span_is_text(read)


@without_hosts
def test_without_the_host_the_error_names_the_commit_that_works():
    with pytest.raises(ImportError, match=r"THUDM/slime .* 624b824"):
        slime.init(Namespace())
    with pytest.raises(ImportError, match=r"NVIDIA-NeMo/RL at v0\.7\.0 or commit 7ea279a"):
        nemo_rl.setup(None, None, None, None)


@without_hosts
@pytest.mark.parametrize(("host", "cure"), [("slime", "THUDM/slime"), ("nemo-rl", "NVIDIA-NeMo/RL")])
def test_doctor_points_to_the_source_and_never_to_the_package_of_that_name(host, cure, capsys):
    assert main(["doctor", "--host", host]) == 1
    report = capsys.readouterr().out
    assert f"{host} is missing" in report and cure in report and f'pip install "{host}' not in report


def test_every_option_of_nemo_rl_that_is_refused_is_named_at_once():
    check_options({"megatron_cfg": {"enabled": True}, "generation": {"top_p": 1.0, "top_k": None}, "draft": None})
    with pytest.raises(ValueError, match=r"megatron_cfg\.enabled=false.*router_replay\.enabled=true.*top_p=0\.9"):
        check_options({"router_replay": {"enabled": True}, "generation": {"top_p": 0.9}})


def test_importing_the_adapters_loads_no_torch():
    imports = "import sys, vlkernels.integrations.slime, vlkernels.integrations.nemo_rl"
    run_python(f"{imports}; assert 'torch' not in sys.modules")
