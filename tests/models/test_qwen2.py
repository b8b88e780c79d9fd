"""Qwen2.5: attention with biases and without a norm of its queries and keys."""

import pytest
import torch

import vlkernels as vlk
from tests.support import models as m
from vlkernels.backends.transformers.parts import parts_of
from vlkernels.models import megatron_refusal

PROMPTS = [{"input_ids": m.noise(1, length, seed=length).long()} for length in (19, 7)]
GROUPS = [m.completions(5, 9, 1), m.completions(4, seed=1)]


@pytest.mark.parametrize("lora", [False, True])
def test_logprobs_and_gradients_are_the_stock_models(lora):
    model = m.with_lora(m.new_qwen2_model(), "all-linear") if lora else m.new_qwen2_model()
    expected = m.values_and_gradients(model, m.stock_group_logprobs(model, PROMPTS, GROUPS))
    vlk.patch(model)
    tokens = m.record_rows(model.get_input_embeddings())
    m.assert_same(m.values_and_gradients(model, vlk.completion_logprobs(model, PROMPTS, GROUPS)), expected)
    assert sum(tokens) <= 19 + 7 + 19


def test_sliding_layers_take_the_generic_path_which_refuses_a_sequence_past_the_window():
    assert not parts_of(m.new_qwen2_model(use_sliding_window=True, max_window_layers=2)).architecture.is_generic
    model = m.new_qwen2_model(use_sliding_window=True, sliding_window=16, max_window_layers=1)
    assert "sliding_attention" in megatron_refusal(model.config)
    expected = m.values_and_gradients(model, m.stock_group_logprobs(model, PROMPTS[1:], GROUPS[1:]))
    vlk.patch(model)
    m.assert_same(m.values_and_gradients(model, vlk.completion_logprobs(model, PROMPTS[1:], GROUPS[1:])), expected)
    with pytest.raises(ValueError, match="past 16"):
        vlk.completion_logprobs(model, PROMPTS, GROUPS)
    with torch.no_grad(), vlk.shared_prompts(model, PROMPTS[1:]) as kept:
        for prompts in (PROMPTS[1:], kept):
            with pytest.raises(ValueError, match="17 tokens, and past 16"):
                vlk.sample_groups(model, prompts, 1, 10)
            assert len(vlk.sample_groups(model, prompts, 1, 9, stop_tokens=[])[0].tokens[0]) == 9


def test_a_dynamic_rotary_embedding_takes_the_generic_path():
    model = m.new_qwen2_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert parts_of(vlk.patch(model)).architecture.is_generic
    assert "rotary embedding changes with the length" in megatron_refusal(model.config)
