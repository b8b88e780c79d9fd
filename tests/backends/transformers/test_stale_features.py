"""Kept features are those that the tower would give now. Otherwise it runs again, or the prompt is refused."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.nn.modules.module import register_module_forward_hook

import vlkernels as vlk
from instruments.generic_models import generic_model, generic_prompt
from tests.backends.transformers.test_encode_prompt import ANSWERS, asked, frozen, tower_rows
from tests.support.attention import DEVICE
from tests.support.models import new_model, with_lora
from vlkernels.backends.transformers.parts import find_lm
from vlkernels.integrations.regroup import EncodedFrames


def new():
    """Its tower has a frozen adapter with dropout."""
    model = with_lora(new_model(), r".*visual.*qkv", lora_dropout=0.5)
    return vlk.patch(model.requires_grad_(False).eval())


def merger(model):
    return find_lm(model).model.visual.merger


def score(model, prompt):
    torch.manual_seed(0)
    return vlk.completion_logprobs(model, [prompt], ANSWERS)


@contextmanager
def training(model):
    yield model.train()
    model.eval()


def scale_in_place(_, __, output):
    output.mul_(2)


def global_hook(model):
    target = merger(model)
    return register_module_forward_hook(lambda module, _, output: 2 * output if module is target else None)


def class_forward(model):
    kind = type(merger(model))
    return mock.patch.object(kind, "forward", lambda self, x, stock=kind.forward: 2 * stock(self, x))


CONDITIONS = {
    "autocast": lambda model: torch.autocast(DEVICE, torch.bfloat16),
    "dropout": training,
    "hook": lambda model: merger(model).register_forward_hook(lambda _, __, output: 2 * output),
    "hook in place": lambda model: merger(model).register_forward_hook(scale_in_place),
    "pre-hook": lambda model: merger(model).register_forward_pre_hook(lambda _, args: (args[0].flip(1),)),
    "global hook": global_hook,
    "class forward": class_forward,
    "instance forward": lambda model: mock.patch.object(merger(model).act_fn, "forward", lambda x: x),
    "number": lambda model: mock.patch.object(merger(model).norm, "eps", 10.0),
    "module": lambda model: mock.patch.dict(merger(model)._modules, act_fn=torch.nn.Tanh()),
}


@pytest.mark.parametrize("at_first", [False, True])
@pytest.mark.parametrize("condition", CONDITIONS)
def test_features_are_not_carried_into_or_out_of_a_condition(condition, at_first):
    model, store = new(), EncodedFrames()
    with CONDITIONS[condition](model) if at_first else nullcontext():
        encoded = vlk.encode_prompt(model, asked())
        with store.serving(model):
            before = score(model, asked())
    with nullcontext() if at_first else CONDITIONS[condition](model):
        expected = score(model, asked())
        assert not torch.equal(expected, before)
        with store.serving(model):
            assert torch.equal(score(model, asked()), expected)
        if encoded is not asked():
            with pytest.raises(ValueError, match="encode_prompt"):
                score(model, encoded)
    assert (encoded is asked()) == (at_first and condition not in ("autocast", "number", "module"))


@pytest.mark.parametrize("condition", ["autocast", "hook"])
def test_a_generic_models_features_are_not_carried_into_one_either(condition):
    model, store = vlk.patch(generic_model("qwen2_vl").to(DEVICE).requires_grad_(False)), EncodedFrames()
    given, answers = generic_prompt("qwen2_vl"), [[torch.arange(3, 6)]]
    encoded = vlk.encode_prompt(model, given)
    with store.serving(model):
        vlk.completion_logprobs(model, [given], answers)
    assert store.bytes
    with CONDITIONS[condition](model):
        expected = vlk.completion_logprobs(model, [given], answers)
        with store.serving(model):
            assert torch.equal(vlk.completion_logprobs(model, [given], answers), expected)
        with pytest.raises(ValueError, match="encode_prompt"):
            vlk.completion_logprobs(model, [encoded], answers)


def test_a_hook_that_is_switched_off_for_now_is_not_taken_for_an_observer():
    model, store, switch = new(), EncodedFrames(), []
    merger(model).register_forward_hook(lambda _, __, output: 2 * output if switch else output)
    assert vlk.encode_prompt(model, asked()) is asked()
    with store.serving(model):
        score(model, asked())
    assert store.bytes == 0


def test_a_mode_or_an_autocast_that_changes_nothing_keeps_the_features():
    model = frozen(new_model().bfloat16().eval())
    seen, encoded = tower_rows(model), vlk.encode_prompt(model, asked())
    seen.clear()
    with torch.autocast(DEVICE, torch.bfloat16):
        score(model.train(), encoded)
    assert not seen


def test_accelerates_autocast_counts_although_it_starts_inside_the_call():
    try:
        model = Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu").prepare(frozen())
        reference, store = frozen(), EncodedFrames()
        expected, seen = [score(one, asked()) for one in (model, reference)], tower_rows(model)
        encoded = vlk.encode_prompt(model, asked())
        with store.serving(model, reference):
            for _ in range(2):
                assert all(map(torch.equal, [score(one, asked()) for one in (model, reference)], expected))
        assert torch.equal(score(model, encoded), expected[0])
        model(**encoded)
        assert len(seen) == 2
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
