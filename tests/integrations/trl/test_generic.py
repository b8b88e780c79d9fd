"""Our GRPO trainer against TRL's own, on models of no tuned family."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers

import vlkernels as vlk
from instruments.hosts.trl_run import StockWithVideo, join_ranks, save_clip
from instruments.trained_models import VIDEO_MODEL
from tests.integrations.trainers.comparing import assert_small
from tests.integrations.trl.runs import Run, errors_between, lora, ours
from tests.support.processes import ROOT
from tests.support.processors import PROCESSORS, text_tokenizer
from tests.support.ranks import run_ranks

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "initializer_range": 0.1, "vocab_size": 272, "pad_token_id": 257}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 4}
OFF_POLICY = {"num_iterations": 2, "max_steps": 2, "beta": 0.1}
FRAMES = 2


@pytest.fixture(scope="module")
def files(files, tmp_path_factory):
    torch.manual_seed(0)
    processor, folder = PROCESSORS["smolvlm"](), tmp_path_factory.mktemp("generic")
    config = transformers.SmolVLMConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=TOWER,
        image_token_id=processor.image_token_id,
        pad_token_id=TEXT["pad_token_id"],
    )
    models = {
        "llama": (transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)), text_tokenizer()),
        "smolvlm": (transformers.SmolVLMForConditionalGeneration(config), processor),
    }
    for name, (model, its_processor) in models.items():
        model.lm_head.weight.data[256:] = 0  # so that it samples no placeholder, which the stock model dies of
        model.generation_config = transformers.GenerationConfig(eos_token_id=list(range(0, 256, 5)))
        model.save_pretrained(folder / name)
        its_processor.save_pretrained(folder / name)
    return files | {name: str(folder / name) for name in models}


def stock_prompt(processor, row):
    content = [{"type": "text", "text": row["prompt"][0]["content"]}]
    if not row["video"]:
        return processor.apply_chat_template(
            row["prompt"] if isinstance(processor, transformers.PreTrainedTokenizerBase) else user(content),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
    text = processor.apply_chat_template(user([{"type": "video"}, *content]), add_generation_prompt=True)
    return processor(text=[text], return_tensors="pt", **vlk.load_video(row["video"], FRAMES).processor_inputs())


def user(content):
    return [{"role": "user", "content": content}]


def compared(files, model, rows, options=None, with_lora=False, **arguments):
    (run := ours(files, model, rows, with_lora, options, **arguments)).trainer.train()
    prompts = {row["prompt"][0]["content"]: stock_prompt(run.trainer.processing_class, row) for row in rows}
    replay, adapters = iter(run.completions), {"peft_config": lora()} if with_lora else {}

    def rollout(chats, _):
        ids = [prompts[chat[0]["content"]]["input_ids"][0].tolist() for chat in chats]
        return {"prompt_ids": ids, "completion_ids": next(replay), "logprobs": None}

    stock = Run().build(StockWithVideo, files[model], rows, arguments, rollout_func=rollout, **adapters)
    stock.trainer.prompts = [one for one in prompts.values() if "pixel_values" in one]
    if (options or {}).get("freeze_tower"):
        stock.trainer.add_callback(FrozenTower())
    stock.trainer.train()
    assert len({len(ids) for ids in run.completions[0]}) > 1
    return errors_between(run, stock), run


class FrozenTower(transformers.TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        for name, weight in model.named_parameters():
            weight.requires_grad &= "vision_model" not in name and "connector" not in name


def test_a_llama(files, record_property):
    rows = [row | {"video": None} for row in files["rows"]]
    assert_small(compared(files, "llama", rows, **OFF_POLICY)[0], record_property)


def test_a_smolvlm_on_videos_and_text(files, record_property):
    errors, run = compared(files, "smolvlm", files["rows"][1:], {"frames": FRAMES}, gradient_accumulation_steps=6)
    assert_small(errors, record_property)
    assert any("vision_model" in name and one.any() for name, one in run.gradients[0].items())


def test_a_smolvlm_with_adapters_and_a_frozen_tower(files, record_property):
    options = {"frames": FRAMES, "max_pixels": 4096, "freeze_tower": True}
    errors, run = compared(files, "smolvlm", files["rows"], options, with_lora=True, num_iterations=2, max_steps=2)
    assert_small(errors, record_property)
    assert all("text_model" in name for name in run.gradients[0])


def _on_two_ranks(rank, files, cp_size):
    join_ranks(rank, 2)
    options = {"frames": FRAMES, "cp_size": cp_size}
    return compared(files, "smolvlm", files["rows"], options, ddp_backend="gloo", beta=0.1)[0]


@pytest.mark.slow
@pytest.mark.parametrize("cp_size", [1, 2])
def test_a_smolvlm_on_two_ranks(files, cp_size, record_property):
    for errors in run_ranks(2, _on_two_ranks, files, cp_size, check=False):
        assert_small(errors, record_property)


def test_vllm_is_refused_the_media_of_another_processor(files):
    trainer = ours(files, "smolvlm").trainer
    trainer.use_vllm = True  # the refusal comes before any call of the engine
    with pytest.raises(ValueError, match="not those of SmolVLMProcessor; set use_vllm=False"):
        trainer.train()


@pytest.mark.parametrize("how", [{"trust_remote_code": True}, {"model_init_kwargs": {"trust_remote_code": True}}])
def test_a_model_with_its_own_code(files, how, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder := tmp_path / "own").mkdir()
    for file in Path(files["llama"]).iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig): model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM): config_class = OwnConfig\n"
    )
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "architectures": ["OwnModel"]}
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config))
    options = {"processing_class": text_tokenizer()}
    run = ours(files | {"own": str(folder)}, "own", [{"prompt": "What?"}] * 2, options=options, **how)
    run.trainer.train()
    assert type(run.trainer.model).__name__ == "OwnModel" and run.gradients


@pytest.mark.parametrize("own_clips", [False, True])
def test_the_example_on_real_footage_and_on_a_users_folder(own_clips, files, tmp_path, monkeypatch, capsys):
    """A small random model stands under the hub name, so this is of the program, and not of its learning."""
    shutil.copytree(files["smolvlm"], tmp_path / VIDEO_MODEL)
    for seed in range(4 * own_clips):
        save_clip(tmp_path / "clips" / "ab"[seed % 2] / f"{seed}.mp4", 4, seed=seed)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(sys, "argv", ["example", "--steps", "2", *["--clips", "clips"] * own_clips])
    runpy.run_path(str(ROOT / "examples/smolvlm_grpo.py"), run_name="__main__")
    said = capsys.readouterr().out
    assert (
        f"{128 * (2 if own_clips else 3)} rows run as 1 pack" in said
        and f"after; chance is {0.5 if own_clips else 0.33:.2f}." in said
    )
    assert (tmp_path / "output/checkpoint-2/adapter_model.safetensors").exists()
