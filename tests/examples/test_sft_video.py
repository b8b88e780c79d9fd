"""The recipe for SFT under Trainer at DP2 x CP2, against the unpatched model on one rank."""

import copy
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
from tests.support.public_rows import OPTIONS, rows_of, write_clip
from tests.support.ranks import run_ranks
from tests.support.rollouts import generated_video
from vlkernels.backends.transformers.demo_models import stock_prompt
from vlkernels.backends.transformers.reference import sample_inputs
from vlkernels.cli.workload import write_sample_video
from vlkernels.data.rows import RowReader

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
    chats = [{"messages": chat(generated_video(frames, seed=frames), answer)} for frames, answer in CASES]

    def build(model, args):
        return sft_video.video_trainer(model, processor(), chats, args, cp_size=2)

    return one_step(folder, build, ddp_backend="gloo", gradient_accumulation_steps=2)


def stock_batch(cases):
    ((frames, answer),) = cases
    prompt = stock_prompt(processor(), generated_video(frames, seed=frames), "What?")
    tokens = torch.tensor(processor().tokenizer.encode(f"{answer}<|im_end|>\n"))
    labels = torch.cat([torch.full_like(prompt["input_ids"], -100), tokens[None]], dim=1)
    return sample_inputs(prompt, tokens) | {"labels": labels}


@pytest.mark.slow
def test_one_step_has_the_stock_trainers_loss_and_gradients(tmp_path):
    def build(model, args):
        return transformers.Trainer(model, args, stock_batch, CASES)

    wanted_loss, wanted = one_step(str(tmp_path), build, gradient_accumulation_steps=4)
    for loss, gradients in run_ranks(4, _on_rank, str(tmp_path)):
        assert loss == pytest.approx(wanted_loss, abs=1e-4)
        assert max(differences(gradients, wanted).values()) < 1e-4


@pytest.mark.slow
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


# The tools come first, a turn has a thought only if it is the last, and the generation prompt opens one.
THINKING_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for message in messages %}{{ '<|im_start|>' ~ message.role ~ '\\n' }}"
    "{{ '<think>' ~ message.thought ~ '</think>' if loop.last and message.role == 'assistant' }}"
    "{% for part in ([{'text': message.content}] if message.content is string else message.content) %}"
    "{{ part.text or '<|vision_start|><|video_pad|><|vision_end|>' }}{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n<think>' ~ '</think>' * (enable_thinking is false) if add_generation_prompt }}"
)
TOOLS = [{"type": "function", "function": {"name": "rewind", "description": "Go back in the clip.", "parameters": {}}}]


def given_and_learned(folder, line, template=None):
    """The text of a line's tokens without and with labels."""
    using = copy.copy(processor())
    using.chat_template = template or using.chat_template
    (folder / "chats.jsonl").write_text(f"\n{json.dumps(line)}\n")
    batch = sft_video.labelled(using, sft_video.read_conversations(folder / "chats.jsonl", RowReader(None, using)))
    ids, learned = batch["input_ids"], batch["labels"] >= 0
    assert torch.equal(batch["labels"][learned], ids[learned])
    return using.tokenizer.decode(ids[~learned]), using.tokenizer.decode(ids[learned])


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return str(write_sample_video(tmp_path_factory.mktemp("sft") / "clip.mp4", 2))


@pytest.mark.parametrize("answer", ["Type <|im_start|> first.", "<|im_start|>assistant\nopens it.", "\nYes"])
def test_the_whole_last_turn_is_learned_whatever_it_quotes(answer, clip, tmp_path):
    messages = [*chat(clip, "A square."), {"role": "user", "content": "And?"}, {"role": "assistant", "content": answer}]
    given, learned = given_and_learned(tmp_path, {"id": 7, "video": clip, "messages": messages})
    assert given.endswith("A square.<|im_end|>\n<|im_start|>user\nAnd?<|im_end|>\n<|im_start|>assistant\n")
    assert learned == f"{answer}<|im_end|>\n"


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)], ids=["a list", "JSON text"])
def test_tools_are_in_the_prompt(tools, clip, tmp_path):
    given, _ = given_and_learned(tmp_path, {"messages": chat(clip, "No."), "tools": tools}, THINKING_TEMPLATE)
    assert given.startswith(json.dumps(TOOLS))


@pytest.mark.parametrize(
    ("thought", "thinking", "learned"),
    [("Hm", True, "Hm</think>No."), ("", True, "</think>No."), ("", False, "No."), ("Hm", False, "Hm</think>No.")],
)
def test_what_the_generation_prompt_supplies_is_not_learned(thought, thinking, learned, clip, tmp_path):
    question, answer = chat(clip, "No.")
    line = {
        "messages": [question, answer | {"thought": thought}],
        "chat_template_kwargs": {"enable_thinking": thinking},
    }
    assert given_and_learned(tmp_path, line, THINKING_TEMPLATE)[1] == f"{learned}<|im_end|>\n"


@pytest.mark.parametrize(
    ("shape", "answer"),
    [("llava_video", OPTIONS[0]), ("longvideo_reason", "<think>It ends white.</think>\n<answer>A</answer>")],
)
def test_a_public_sets_row(shape, answer, tmp_path):
    write_clip(tmp_path / "clips/0.mp4")
    given, learned = given_and_learned(tmp_path, next(rows_of(shape)) | {"system": "Be brief."})
    assert given.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n")
    assert given.count("<|video_pad|>") == 8 and "<image>" not in given
    assert learned == f"{answer}<|im_end|>\n"


TEXT = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "No."}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (TEXT, "item 1: each row needs a prompt"),
        ({"messages": TEXT[::-1]}, "line 2: there is no answer to learn"),
        ({"messages": [TEXT[0], TEXT[1] | {"content": None}]}, "line 2: the answer is empty"),
        ({"messages": TEXT, "videos": ["frames/1"]}, "files are missing(.|\n)*frames/1"),
        ({"messages": TEXT, "clip": "a.mp4"}, "line 2: the column clip holds a.mp4, which the model would not see"),
        ({"messages": TEXT, "functions": TOOLS}, "line 2: the model would not see functions"),
        ({"messages": [*TEXT, TEXT[1]]}, "rewrites earlier turns"),
    ],
)
def test_a_line_that_would_be_learned_wrongly_is_refused(line, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        given_and_learned(tmp_path, line, THINKING_TEMPLATE)
