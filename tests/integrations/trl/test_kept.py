"""One pass over a video for the rollout, the update and all its questions, and none for rows without advantage."""

from collections import Counter
from itertools import groupby
from unittest.mock import patch

import datasets
import peft
import pytest
import torch

from instruments.hosts.trl_run import StockWithVideo, allow_fsdp_on_cpu, join_ranks
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trl.budgets import packs_of
from tests.integrations.trl.runs import Run, compared, errors_between, ours, stock_replaying
from tests.support.ranks import run_ranks
from vlkernels.backends.transformers.parts import find_lm, parts_of
from vlkernels.integrations.trl import GRPOTrainer
from vlkernels.integrations.trl.video_order import VideoSampler
from vlkernels.packing.tokens import FEATURE, TEXT

VIDEO_TOKENS = 3 * 2 * 3  # of the first row's video


def questions(files, videos=(0,), count=4):
    return [
        files["rows"][video] | {"prompt": [{"role": "user", "content": f"{number}{video}: why?"}]}
        for number in range(count)
        for video in videos
    ]


def count_passes(run):
    """Count the tokens that the decoder's last layer gets in each direction, and the videos' among them."""

    def forward(_, __, inputs, output):
        if pack := getattr(getattr(inputs["vlk_job"], "request", None), "pack", None):
            tokens = {"video": int((pack.tokens[:, FEATURE] != TEXT).sum()), "all": int((pack.uses > 0).sum())}
            if torch._C._current_graph_task_id() == -1:
                run.counts.update({f"{name} forward": count for name, count in tokens.items()})
                if output.requires_grad:
                    output.register_hook(lambda _: run.counts.update({f"{n} backward": c for n, c in tokens.items()}))

    parts_of(find_lm(run.trainer.model)).layers[0].register_forward_hook(forward, with_kwargs=True)
    return run


def passes(run):
    return run.counts["video forward"] / VIDEO_TOKENS, run.counts["video backward"] / VIDEO_TOKENS


def some_groups_tie(*marks):
    """The rows whose question starts with one of these marks all get one reward."""
    reward = Run.reward

    def tied(run, completion_ids, **columns):
        values = zip(reward(run, completion_ids, **columns), columns["prompts"], strict=True)
        return [1.0 if str(chat[0]["content"]).startswith(marks) else value for value, chat in values]

    tied.__name__ = "reward"
    return patch.object(Run, "reward", tied)


@pytest.mark.parametrize(("keep", "expected"), [(True, (1, 1)), (False, (2, 1))])
def test_a_video_with_four_shuffled_questions_runs_once_in_each_direction(files, keep, expected, record_property):
    options = {"prompts_per_video": 4, "keep_prompts": keep}
    case = {"rows": questions(files, (0, 4)), "gradient_accumulation_steps": 8, "shuffle_dataset": True}
    (run := count_passes(ours(files, options=options, **case))).trainer.train()
    assert passes(run) == expected
    assert len(set(run.columns["video"])) == 1

    drawn = [
        {"prompt": chat, "video": video}
        for chat, video in zip(run.columns["prompts"], run.columns["video"], strict=True)
    ]
    case |= {"rows": drawn[::4], "shuffle_dataset": False}
    (stock := stock_replaying(run, files, **case)).trainer.train()
    errors = {name: error for name, error in errors_between(run, stock).items() if "epoch" not in name}
    assert_small(errors, record_property)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"num_iterations": 2, "max_steps": 2}, (2, 2)),  # the old policy reads the kept prompt too
        ({"beta": 0.1, "with_lora": True}, (2, 1)),
        ({"top_entropy_quantile": 0.5}, (1, 1)),
        ({"options": {"peft_config": peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1)}}, (2, 1)),
    ],
    ids=["moved weights", "a reference", "an entropy mask", "dropout"],
)
def test_the_prompt_runs_again_only_where_it_must(files, case, expected):
    run = count_passes(ours(files, rows=files["rows"][:1], gradient_accumulation_steps=2, **case))
    run.trainer.train()
    assert passes(run) == expected


def test_weights_that_move_during_a_generation_make_the_prompt_run_again(files, record_property):
    reward = Run.reward

    def moving(run, completion_ids, **columns):
        parts_of(find_lm(run.trainer.model)).layers[0].mlp.up_proj.weight.data.mul_(2)
        return reward(run, completion_ids, **columns)

    with patch.object(Run, "reward", moving):
        assert_small(compared(files)[0], record_property)


@pytest.mark.parametrize("keep", [True, False])
def test_a_group_too_large_for_a_pack_runs_its_prompt_once_in_the_update(files, keep, record_property):
    case = {"rows": files["rows"][:1], "num_generations": 16, "gradient_accumulation_steps": 8, "loss_type": "bnpo"}
    with packs_of(100):
        (run := count_passes(ours(files, options={"keep_prompts": keep}, **case))).trainer.train()
    (stock := stock_replaying(run, files, **case)).trainer.train()
    assert passes(run) == (2 - keep, 1)
    assert_small(errors_between(run, stock), record_property)


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("ties", [("1",), ("0", "1")], ids=["one group", "all groups"])
def test_groups_without_advantage_take_no_backward_pass(files, ties, keep, record_property):
    with some_groups_tie(*ties), patch("vlkernels.generation.schedule._SHORT_PACK", 0):
        (run := count_passes(ours(files, options={"keep_prompts": keep}))).trainer.train()
        (stock := stock_replaying(run, files)).trainer.train()
    assert run.gradients[0].keys() == stock.gradients[0].keys()
    if "0" in ties:
        assert not any(gradient.any() for one in (run, stock) for gradient in one.gradients[0].values())
        assert run.logs == [pytest.approx(line, abs=1e-5) for line in stock.logs]
    else:
        assert_small(errors_between(run, stock), record_property)
    prompt, completions = len(run.trainer._generations["train"].own_ids()[0]), sum(map(len, run.completions[0][:4]))
    assert run.counts["all backward"] <= ("0" not in ties) * (prompt + completions)
    assert passes(run)[1] == ("0" not in ties)


def test_a_loss_that_trains_rows_without_advantage_still_does(files, record_property):
    class WithLikelihood:
        def _get_per_token_logps_and_entropies(self, *arguments, **keywords):
            self.found = super()._get_per_token_logps_and_entropies(*arguments, **keywords)
            return self.found

        def _compute_loss(self, model, inputs):
            return super()._compute_loss(model, inputs) - (self.found[0] * inputs["completion_mask"]).sum() / 50

    kind, stock_kind = (type("Trainer", (WithLikelihood, base), {}) for base in (GRPOTrainer, StockWithVideo))
    with some_groups_tie("0", "1"):
        errors, _ = compared(files, stock_kind, kind=kind)
    assert_small(errors, record_property)


def _uneven_ranks(rank, files, max_tokens, case):
    join_ranks(rank, 2)
    allow_fsdp_on_cpu()
    with packs_of(max_tokens), some_groups_tie("0", "1", "2", "5"):
        return compared(files, ddp_backend="gloo", max_steps=2, **case)[0]


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [{}, {"fsdp": True}], ids=["DDP", "FSDP2"])
def test_a_rank_without_any_advantage_stays_in_step(files, fsdp, record_property):
    """Under the smaller budget no two prompts fit together, so none is kept and a micro-batch spans two packs."""
    for max_tokens in (None, 100):
        for errors in run_ranks(2, _uneven_ranks, files, max_tokens, fsdp):
            assert_small(errors, record_property)


def _order(sampler, epoch):
    sampler.set_epoch(epoch)
    return list(sampler)


def test_each_row_is_drawn_once_an_epoch_beside_its_videos_others():
    keys = [video for video, count in enumerate([8, 4, 5, 3, 2, 2, 6]) for _ in range(count)] + [None, None]
    sampler = VideoSampler(keys, per_video=4, generation=8, copies=1, repeats=1, seed=0)
    first, second = _order(sampler, 0), list(sampler)
    assert first != second == _order(sampler, 1) and sorted(first) == sorted(second) == list(range(32))
    bundles = [{keys[row] for row in first[start : start + 4]} - {None} for start in range(0, 32, 4)]
    assert Counter(video for bundle in bundles for video in bundle) == {0: 2, 1: 1, 2: 2, 3: 1, 4: 1, 5: 1, 6: 2}
    assert len({tuple(sorted(row for row in _order(sampler, epoch)[:16] if row < 8)) for epoch in range(9)}) > 4

    repeated = VideoSampler([0, 1, 0, 1, 2], per_video=2, generation=2, copies=2, repeats=2, seed=None)
    assert list(repeated) == [0, 0, 2, 2] * 2 + [1, 1, 3, 3] * 2 and len(repeated) == 16


def test_the_order_resumes_in_a_later_epoch(files):
    def drawn(resume=None, **arguments):
        seen, reward = [], Run.reward

        def noting(run, completion_ids, **columns):
            seen.append([text for text, _ in groupby(chat[0]["content"] for chat in columns["prompts"])])
            return reward(run, completion_ids, **columns)

        case = {"options": {"prompts_per_video": 2}, "shuffle_dataset": True, "max_completion_length": 1}
        with patch.object(Run, "reward", noting):
            run = ours(files, rows=questions(files, (1, 2), 4), max_steps=8, **case, **arguments)
            run.trainer.train(resume)
        return seen, run.trainer.args.output_dir

    whole, folder = drawn(save_strategy="steps", save_steps=5)
    assert whole[:4] != whole[4:] and all(first[1] == second[1] for first, second in whole)
    assert len({text for step in whole[4:] for text in step}) == 8
    assert drawn(f"{folder}/checkpoint-5")[0] == whole[5:]


def test_the_log_says_what_the_option_would_save_and_bad_values_are_refused(files, capsys):
    ours(files, rows=questions(files, (0, 1)))
    assert (
        "8 rows share 2 videos. With prompts_per_video=4, an epoch would run a video about 2" in capsys.readouterr().out
    )
    with pytest.raises(ValueError, match="multiple of 16, that many times num_generations, but it is 8"):
        ours(files, options={"prompts_per_video": 4})
    with pytest.raises(ValueError, match="do not stream it"):
        ours(
            files,
            rows=datasets.Dataset.from_list(files["rows"]).to_iterable_dataset(),
            options={"prompts_per_video": 2},
        )
    assert "prompts_per_video" not in capsys.readouterr().out
