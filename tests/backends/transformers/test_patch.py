"""`patch` and `unpatch` leave a model that still does everything else that it did."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import vlkernels as vlk
from tests.support.attention import DEVICE
from tests.support.models import (
    assert_same,
    completions,
    mixed_groups,
    new_model,
    padded_batch,
    prompt,
    record_rows,
    stock_group_logprobs,
    video,
    with_lora,
)
from vlkernels.frameworks import transformers_releases as releases


def attributes(model):
    return [(type(module), sorted(vars(module))) for module in model.modules()], model.config.to_dict()


def small_batch():
    return padded_batch([prompt(video())], [completions(3, 3)])


@pytest.mark.parametrize("moe", [False, True])
def test_patching_twice_and_unpatching_restores_everything(moe):
    model = new_model(moe)
    logits, before, signature = model(**small_batch()).logits, attributes(model), inspect.signature(model.forward)
    assert vlk.patch(vlk.patch(model, vision_chunk=24)) is model
    assert inspect.signature(model.forward) == signature
    patches = record_rows(model.model.visual.blocks[0])
    with torch.no_grad():
        model(**small_batch())
    assert patches == [24] * 3, "the second call keeps the first one's options"
    assert vlk.unpatch(vlk.unpatch(model)) is model
    assert attributes(model) == before
    assert torch.equal(model(**small_batch()).logits, logits)


def test_only_this_instance_changes():
    other = new_model()
    logits = other(**small_batch()).logits
    vlk.patch(new_model())
    assert torch.equal(other(**small_batch()).logits, logits)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(clone):
    model = vlk.patch(new_model())
    expected = vlk.completion_logprobs(model, *mixed_groups())
    reference = clone(model)
    for parameter in vlk.unpatch(model).parameters():
        parameter.data.zero_()
    assert torch.equal(vlk.completion_logprobs(reference, *mixed_groups()), expected)


def test_lora_added_after_patching_and_switched_off():
    model = with_lora(vlk.patch(new_model()), "all-linear", task_type="CAUSAL_LM")
    expected = stock_group_logprobs(with_lora(new_model(), "all-linear"), *mixed_groups())
    assert_same({"": vlk.completion_logprobs(model, *mixed_groups())}, {"": expected})
    with model.disable_adapter():
        actual = vlk.completion_logprobs(model, *mixed_groups())
    assert_same({"": actual}, {"": stock_group_logprobs(new_model(), *mixed_groups())})


@pytest.mark.parametrize("moe", [False, True])
def test_generate_gives_the_stock_tokens_with_a_chunked_tower(moe):
    model = new_model(moe).eval()
    batch = padded_batch([prompt(video()), prompt(video(4))], [completions(1)] * 2, "left")
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**batch, **options)
    patches = record_rows(vlk.patch(model, vision_chunk=48).model.visual.blocks[0])
    assert torch.equal(model.generate(**batch, **options), expected)
    assert patches == [48, 48, 24]


def test_the_towers_own_call_keeps_its_outputs():
    model, batch = new_model(), small_batch()

    def outputs():
        output = model.model.visual(batch["pixel_values_videos"], batch["video_grid_thw"])
        return dict(enumerate([output.last_hidden_state, output.pooler_output, *output.deepstack_features]))

    expected = outputs()
    vlk.patch(model, vision_chunk=50)
    assert_same(outputs(), expected)


@pytest.mark.parametrize("moe", [False, True])
def test_save_pretrained_writes_the_same_files(moe, tmp_path):
    new_model(moe).save_pretrained(tmp_path / "stock")
    vlk.patch(new_model(moe)).save_pretrained(tmp_path / "patched")
    stock, patched = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("stock", "patched")
    )
    assert "model.safetensors" in stock
    assert stock == patched


def test_compiled_layers_keep_deepstack():
    model = new_model()
    expected = stock_group_logprobs(model, *mixed_groups())
    for layer in vlk.patch(model).model.language_model.layers:
        layer.compile(backend="aot_eager")
    compiled = torch.compile(model, backend="aot_eager")
    assert_same({"": vlk.completion_logprobs(compiled, *mixed_groups())}, {"": expected})


@pytest.fixture
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_transformers_trainer_takes_the_same_steps(tmp_path, fresh_accelerate):
    def losses(model):
        batch = padded_batch([prompt(video())], [completions(3, 3)], device="cpu")
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, logging_steps=1, learning_rate=0.05, optim="sgd", report_to=[], save_strategy="no",
            gradient_checkpointing=True, disable_tqdm=True, dataloader_pin_memory=False,
        )  # fmt: skip
        data = [{"input_ids": 0}] * 8
        trainer = transformers.Trainer(model, arguments, lambda _: batch | {"labels": batch["input_ids"]}, data)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected = losses(new_model())
    assert expected[2] < expected[0]
    assert losses(vlk.patch(new_model())) == pytest.approx(expected, rel=1e-4)


def test_accelerate_may_wrap_after_patching_but_not_before(fresh_accelerate):
    accelerator = Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu")
    with pytest.raises(TypeError, match=r"before accelerator\.prepare"):
        vlk.patch(accelerator.prepare(new_model()))
    model = accelerator.prepare(vlk.patch(new_model()))
    dtypes = []
    model.lm_head.register_forward_hook(lambda _, __, logits: dtypes.append(logits.dtype))
    tokens = record_rows(model.model.language_model.layers[0])
    model(**small_batch())
    vlk.unpatch(model)(**small_batch())
    assert dtypes == [torch.bfloat16] * 2
    assert tokens[0] < tokens[1] == small_batch()["input_ids"].numel()


@pytest.mark.parametrize("model", [torch.nn.Linear(2, 2), "Qwen/Qwen3-VL-8B-Instruct", None])
def test_unsupported_model(model):
    with pytest.raises(TypeError, match=f"language-model head.*got {type(model).__name__}"):
        vlk.patch(model)


def _wrap_last_attention(model):
    attention = model.model.visual.blocks[-1].attn
    attention.forward = lambda *args, stock=attention.forward, **kwargs: 2 * stock(*args, **kwargs)


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (_wrap_last_attention, {}, "Qwen3VLVisionAttention.forward"),
        (lambda model: model.config.text_config.rope_parameters.update(rope_type="dynamic"), {}, "'dynamic'"),
        (lambda model: setattr(model, "hf_device_map", {"model": 0, "lm_head": "cpu"}), {}, "one device"),
        (id, {"vision_chunk": 0}, "at least 1"),
        (id, {"vision_chunk": 1.5}, "integer"),
        (id, {"backend": "quick"}, "'quick'"),
        (id, {"cp_group": "world"}, "torchrun"),
        (id, {"all_to_all": 2}, "1 ranks"),
    ],
)
def test_a_failed_patch_changes_nothing(spoil, options, message):
    model = new_model()
    spoil(model)
    before = attributes(model)
    with pytest.raises((TypeError, ValueError), match=message):
        vlk.patch(model, **options)
    assert attributes(model) == before


def test_transformers_version_is_checked(monkeypatch):
    model, module = new_model(), releases.transformers  # Transformers may have replaced itself in sys.modules since
    monkeypatch.setattr(module, "__version__", "5.4.1")
    with pytest.raises(ValueError, match=r"5\.5 or later, but 5\.4\.1"):
        vlk.patch(model)
    monkeypatch.setattr(module, "__version__", "6.0.0")
    with pytest.warns(UserWarning, match="newest that was tested"):
        vlk.patch(model)
