"""The recipe for SFT under Trainer at DP2 x CP2, against the unpatched model on one rank."""

import json
import os
import sys
from unittest.mock import patch

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from examples import sft_video
from tests.integrations.trainers.comparing import differences
from tests.support.models import new_model, processor
from tests.support.ranks import run_ranks
from tests.support.rollouts import generated_video
from vlkernels.cli.workload import write_sample_video
from vlkernels.integrations.hf.loading import stock_prompt
from vlkernels.integrations.hf.reference import sample_inputs

pytestmark = pytest.mark.slow
CASES = [(6, "A cat."), (2, "Nothing happens at all."), (4, "Rain."), (3, "No")]


@pytest.fixture(autouse=True)
def without_accelerates_state():
    """It is global, and the packed path reads it."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def chat(video, answer):
    question = [{"type": "video", "video": video}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def one_step(folder, build, **options):
    """The loss and the gradients."""
    plain = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no", "disable_tqdm": True}
    options |= {"per_device_train_batch_size": 1, "logging_steps": 1, "num_train_epochs": 1}
    options["remove_unused_columns"] = False
    model = new_model()
    before = {name: value.detach().clone() for name, value in model.named_parameters()}
    result = build(model, transformers.TrainingArguments(folder, use_cpu=True, **plain, **options)).train()
    return result.training_loss, {name: before[name] - value.detach() for name, value in model.named_parameters()}


def _on_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4", LOCAL_WORLD_SIZE="4", OMP_NUM_THREADS="1")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    chats = [chat(generated_video(frames, seed=frames), answer) for frames, answer in CASES]

    def build(model, args):
        return sft_video.video_trainer(model, processor(), chats, args, cp_size=2)

    return one_step(folder, build, ddp_backend="gloo", gradient_accumulation_steps=2)


def stock_batch(cases):
    ((frames, answer),) = cases
    prompt = stock_prompt(processor(), generated_video(frames, seed=frames), "What?")
    tokens = torch.tensor(processor().tokenizer.encode(f"{answer}<|im_end|>\n"))
    labels = torch.cat([torch.full_like(prompt["input_ids"], -100), tokens[None]], dim=1)
    return sample_inputs(prompt, tokens) | {"labels": labels}


def test_one_step_has_the_stock_trainers_loss_and_gradients(tmp_path):
    def build(model, args):
        return transformers.Trainer(model, args, stock_batch, CASES)

    wanted_loss, wanted = one_step(str(tmp_path), build, gradient_accumulation_steps=4)
    for loss, gradients in run_ranks(4, _on_rank, str(tmp_path)):
        assert loss == pytest.approx(wanted_loss, abs=1e-4)
        assert max(differences(gradients, wanted).values()) < 1e-4


def test_the_command(tmp_path):
    new_model().save_pretrained(tmp_path)
    processor().save_pretrained(tmp_path)
    messages = chat(str(write_sample_video(tmp_path / "clip.mp4", 4)), "A square.")
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}) + "\n\n")
    flags = f"--model {tmp_path} --data {tmp_path}/chats.jsonl --output_dir {tmp_path}/out --max_steps 1 --use_cpu"
    with patch.object(sys, "argv", ["sft_video.py", *flags.split()]):
        sft_video.main()
    adapters = load_file(tmp_path / "out/adapter_model.safetensors")
    assert all(weight.any() for weight in adapters.values())
