"""Groups that are too large for a pack, and groups without advantage, in verl's real FSDP2 engine."""

import instruments.hosts.verl_environment  # noqa: F401

# isort: split
import os

import pytest
import torch
from verl.workers.utils.padding import no_padding_2_padding

from instruments.hosts.verl_run import batch_of, group_rows, new_worker, save_model, set_loss, switch_on
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trainers.verl_updates import errors_of, run_side, update

PLAIN = {"use_kl_loss": False, "entropy_coeff": 0}
CASES = {
    "pairs": ("seq-mean-token-mean", {}, {"micro_batch_size_per_gpu": 2}),
    "micro-batches larger than a wave": ("seq-mean-token-sum-norm", {}, {"micro_batch_size_per_gpu": 4}),
    "no advantage in the last groups": ("token-mean", PLAIN, {"micro_batch_size_per_gpu": 1}),
}


def _tower_calls(worker):
    """A list that gets each call's patches, negated in backward."""
    calls = []

    def note(_, inputs, output):
        if torch._C._current_graph_task_id() == -1:
            calls.append(patches := len(inputs[0]))
            if output.requires_grad:
                output.register_hook(lambda _: calls.append(-patches))

    next(
        one for name, one in worker.engine.module.named_modules() if name.endswith("patch_embed")
    ).register_forward_hook(note)
    return calls


def _updates(rank, on, folder, options):
    if on:
        switch_on()
    os.environ["VLKERNELS_PACK_SAMPLES"] = "3"
    worker = new_worker(folder, **options)
    replica = worker.engine.get_data_parallel_rank()
    sizes = [(4, 4), (6, 2)][replica]
    rows = [
        row for n, size in enumerate(sizes) for row in group_rows(worker.model_config, 2 * replica + n, size, 4 + 2 * n)
    ]
    rows = rows[: sizes[0]] + [row | {"advantages": 0 * row["advantages"]} for row in rows[sizes[0] :]]
    calls, found, counted = _tower_calls(worker), {}, {}

    scored = worker.infer_batch(batch := batch_of(rows, worker, compute_loss=False, micro_batch_size_per_gpu=2))
    counted["log-probs"] = list(calls)
    if scored is not None:
        scored = no_padding_2_padding(scored["log_probs"], batch) * batch["response_mask"].to_padded_tensor(0)
    for name, (mode, loss, batching) in CASES.items():
        calls.clear()
        set_loss(worker, mode, **loss)
        found[name] = update(worker, batch_of(rows, worker, use_dynamic_bsz=False, **batching))
        counted[name] = list(calls)
    return None if scored is None else (scored, found, counted)


@pytest.mark.parametrize(("replicas", "cp"), [(1, 1), pytest.param(2, 2, marks=pytest.mark.slow)])
def test_each_prompt_runs_once_with_the_stock_gradients(replicas, cp, tmp_path, record_property):
    folder = save_model(tmp_path)
    on = run_side(True, replicas * cp, _updates, folder, {"ulysses_sequence_parallel_size": cp})
    off, errors = run_side(False, replicas, _updates, folder, {}), {}
    for replica, (ours, stock) in enumerate(zip(filter(None, on), off, strict=True)):
        errors[f"log-probs {replica}"] = (ours[0] - stock[0]).abs().max().item()
        for name in CASES:
            errors |= errors_of((replica, name), ours[1][name], stock[1][name])
    assert_small(errors, record_property)
    if cp == 1:
        first, second, counted = 2 * 4 * 6, 3 * 4 * 6, on[0][2]
        assert counted["log-probs"] == [first, second]
        assert counted["pairs"] == counted["micro-batches larger than a wave"] == [first, -first, second, -second]
        assert counted["no advantage in the last groups"] == [first, -first, second]
