"""Our GRPO trainer against TRL's own on Qwen2.5-VL, whose videos here each have another rate."""

import pytest
import torch
import transformers

import vlkernels as vlk
from instruments.hosts.trl_run import StockWithVideo, join_ranks
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trl.runs import Run, errors_between, ours
from tests.support.models import new_qwen2_5_vl_model, qwen2_5_vl_processor
from tests.support.ranks import run_ranks
from vlkernels.backends.transformers.demo_models import stock_prompt

FRAMES = 4


@pytest.fixture(scope="module")
def files(files, tmp_path_factory):
    model, folder = new_qwen2_5_vl_model("cpu", num_hidden_layers=2), tmp_path_factory.mktemp("qwen2_5_vl") / "model"
    model.lm_head.weight.data[256:] = 0  # so that it samples no placeholder, which the stock model dies of
    model.generation_config = transformers.GenerationConfig(eos_token_id=list(range(0, 256, 5)))
    model.save_pretrained(folder)
    qwen2_5_vl_processor().save_pretrained(folder)
    return files | {"qwen2_5_vl": str(folder)}


class StockWithTimes(StockWithVideo):
    def _call(self, model, input_ids, attention_mask, **inputs):
        rows = [ids[mask != 0].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)]
        starts = [(one["input_ids"][0].tolist(), one["second_per_grid_ts"]) for one in self.prompts]
        if seconds := [times for row in rows for ids, times in starts if row[: len(ids)] == ids]:
            inputs["second_per_grid_ts"] = torch.cat(seconds)
        return super()._call(model, input_ids, attention_mask, **inputs)


def compared(files, cp_size=1, **arguments):
    rows, options = files["rows"], {"frames": FRAMES, "cp_size": cp_size}
    (run := ours(files, "qwen2_5_vl", rows, options=options, **arguments)).trainer.train()
    videos = {row["prompt"][0]["content"]: vlk.load_video(row["video"], FRAMES) for row in rows if row["video"]}
    prompts = {text: stock_prompt(qwen2_5_vl_processor(), video, text) for text, video in videos.items()}
    assert {float(one["second_per_grid_ts"]) for one in prompts.values()} == {1.0, 1.5}
    replay = iter(run.completions)

    def rollout(chats, trainer):
        known = [prompts.get(chat[0]["content"]) for chat in chats]
        ids = [
            one["input_ids"][0].tolist() if one else trainer._tokenize_prompts([chat])[0][0]
            for one, chat in zip(known, chats, strict=True)
        ]
        return {"prompt_ids": ids, "completion_ids": next(replay), "logprobs": None}

    stock = Run().build(StockWithTimes, files["qwen2_5_vl"], rows, arguments, rollout_func=rollout)
    stock.trainer.prompts = list(prompts.values())
    stock.trainer.train()
    assert any("visual" in name and one.any() for name, one in run.gradients[0].items())
    return errors_between(run, stock)


def test_videos_and_text_with_a_trained_tower(files, record_property):
    assert_small(compared(files, gradient_accumulation_steps=8, beta=0.1), record_property)


def _on_two_ranks(rank, files):
    join_ranks(rank, 2)
    return compared(files, cp_size=2, ddp_backend="gloo", gradient_accumulation_steps=2)


@pytest.mark.slow
def test_context_parallelism(files, record_property):
    for errors in run_ranks(2, _on_two_ranks, files, check=False):
        assert_small(errors, record_property)
