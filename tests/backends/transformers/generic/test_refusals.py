"""What the generic path cannot do exactly is refused by name, also in models that nobody has seen yet."""

from types import MethodType

import pytest
import torch
import transformers as tf

import vlkernels as vlk
from instruments.generic_models import IMAGE, TEXT, VIT, generic_model, generic_prompt
from vlkernels.backends.transformers.generic import UnsupportedModel

GROUP = [[torch.arange(10, 15), torch.arange(20, 23)]]


def score(model, prompt=None, **options):
    return vlk.completion_logprobs(vlk.patch(model), [prompt or generic_prompt("llama")], GROUP, **options)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lambda: tf.Gemma2Config(**TEXT, head_dim=16), r"gemma2: its attention caps its scores \(softcap\)"),
        (lambda: tf.GptOssConfig(**TEXT, head_dim=16, num_local_experts=4, num_experts_per_tok=2), "has sinks"),
        (lambda: tf.Lfm2Config(**TEXT, layer_types=["conv", "full_attention"]), "Conv1d, which mixes tokens"),
        (lambda: tf.BloomConfig(vocab_size=128), "does not go through Transformers' AttentionInterface"),
        (lambda: tf.LlamaConfig(**TEXT, is_causal=False), "mask is not plainly causal"),
        (lambda: tf.LlamaConfig(**TEXT, attention_dropout=0.1), "attention dropout; set that to 0"),
        (
            lambda: tf.Llama4TextConfig(
                **TEXT, head_dim=16, intermediate_size_mlp=64, num_local_experts=2, no_rope_layers=[1, 0]
            ),
            "each token's index in the batch",
        ),
    ],
)
def test_published_architectures(config, reason):
    with pytest.raises(UnsupportedModel, match=reason):
        score(generic_model(config(), attn_implementation="eager").train())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"sliding_window": 25}, "past 25 its attention has a sliding window"),
        ({"max_position_embeddings": 26, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic rotary"),
    ],
)
def test_a_limit_holds_for_each_call_and_for_tokens_yet_to_be_sampled(options, reason):
    model = generic_model(tf.MistralConfig(**TEXT, **{"sliding_window": None} | options))
    score(model)  # 25 tokens
    with pytest.raises(UnsupportedModel, match=f"a sequence has 26 tokens.*{reason}"):
        score(model, generic_prompt("llama", words=7))
    with pytest.raises(UnsupportedModel, match=reason):
        vlk.sample_group(model, generic_prompt("llama"), 2, 8)


def test_a_window_that_is_set_after_the_first_use():
    score(model := generic_model(tf.MistralConfig(**TEXT, sliding_window=None)))
    model.config.sliding_window = 16
    with pytest.raises(UnsupportedModel, match="sliding window"):
        vlk.completion_logprobs(model, [generic_prompt("llama")], GROUP)


def test_an_image_whose_tokens_see_one_another_is_refused_while_text_runs():
    config = tf.Gemma3Config(
        text_config=TEXT | {"head_dim": 16}, vision_config=VIT, mm_tokens_per_image=4, image_token_index=IMAGE
    )
    model, prompt = generic_model(config), generic_prompt("internvl", frames=1)
    assert score(model).isfinite().all()
    with pytest.raises(UnsupportedModel, match="tokens of an image all see one another"):
        score(model, prompt | {"token_type_ids": (prompt["input_ids"] == IMAGE).long()})


def before(module, change):
    module.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))


def shift_behind_a_gate_of_zero(model):
    before(model.model.layers[1].mlp, lambda x: x + 0 * x.roll(1, 1))


def scale_by_the_batchs_largest_value(model):
    before(model.model.layers[0].mlp, lambda x: (x / (unit := x.abs().max() / 2**20)).round() * unit)


def table_by_index(model):
    table = torch.randn(99, 64, dtype=model.dtype)
    before(model.model.layers[0], lambda x: x + table[: x.shape[1]])


def late_scale_by_index(model):
    before(model.model.layers[0].mlp, lambda x: x * (1 + torch.arange(x.shape[1]) // 5000)[:, None])


def mask_of_its_own(model):
    def causal(_, args, kwargs):
        size = args[0].shape[1]
        return args, kwargs | {"attention_mask": torch.ones(1, 1, size, size).tril().bool()}

    model.model.layers[1].register_forward_pre_hook(causal, with_kwargs=True)


def unknown_keyword(model):
    hook = lambda _, args, kwargs: (args, kwargs | {"slopes": 1.0})  # noqa: E731
    model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)


def looped_layers(model):
    model.model.layers[1] = model.model.layers[0]


def capacity(model):
    model.model.layers[0].mlp.expert_capacity = 64


def work_between_the_embedding_and_the_decoder(model):
    def forward(self, input_ids, **kwargs):
        return type(self).forward(self, inputs_embeds=2 * self.get_input_embeddings()(input_ids), **kwargs)

    model.forward = MethodType(forward, model)


@pytest.mark.parametrize(
    ("invention", "reason"),
    [
        (shift_behind_a_gate_of_zero, "mix outside attention"),
        (scale_by_the_batchs_largest_value, "mix outside attention"),
        (table_by_index, "by its index in the batch"),
        (late_scale_by_index, "each token's index in the batch"),
        (mask_of_its_own, "do not run on a pack|does not get the mask"),
        (unknown_keyword, r"unknown argument \(slopes\)"),
        (looped_layers, "once each"),
        (capacity, "expert_capacity drops tokens"),
        (work_between_the_embedding_and_the_decoder, "logits differ"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inventions(invention, reason, dtype):
    model, prompt = generic_model("llama").to(dtype), generic_prompt("llama")
    invention(model)
    stock = model(**prompt).logits
    with pytest.raises(UnsupportedModel, match=reason):
        score(model)
    assert torch.equal(model(**prompt).logits, stock)


def test_an_eager_attention_that_does_more_than_it_says(monkeypatch):
    llama = tf.models.llama.modeling_llama
    eager = llama.eager_attention_forward
    capped = lambda module, q, *rest, **options: eager(module, q.clamp(-5, 5), *rest, **options)  # noqa: E731
    monkeypatch.setattr(llama, "eager_attention_forward", capped)
    with pytest.raises(UnsupportedModel, match="not a plain softmax"):
        score(generic_model("llama", attn_implementation="eager").bfloat16())


def test_a_model_that_leaves_its_media_on_its_layers():
    model, prompt = generic_model("smolvlm"), generic_prompt("smolvlm")
    mlp = model.get_decoder().layers[0].mlp
    mlp.condition = 0
    before(mlp, lambda x: x + mlp.condition)
    model.model.connector.register_forward_hook(lambda _, __, features: setattr(mlp, "condition", features.mean()))
    with pytest.raises(UnsupportedModel, match="changes its decoder's modules"):
        score(model, prompt)


def test_a_balance_loss_of_another_form(monkeypatch):
    mixtral = tf.models.mixtral.modeling_mixtral
    monkeypatch.setattr(mixtral, "load_balancing_loss_func", lambda logits, *_, **__: logits[0].sigmoid().mean())
    model = generic_model(tf.MixtralConfig(**TEXT, num_local_experts=4))
    assert score(model).isfinite().all()
    with pytest.raises(UnsupportedModel, match=r"load-balancing loss.*leave return_aux_loss out"):
        score(model, return_aux_loss=True)


def test_prompts_whose_ids_and_pixels_do_not_belong_together():
    model, prompt = generic_model("smolvlm"), generic_prompt("smolvlm")
    with pytest.raises(ValueError, match="8 placeholders of images or videos that are not scored, but no pixels"):
        score(model, {"input_ids": prompt["input_ids"]})
    with pytest.raises(ValueError, match="has pixel_values, but its ids have no placeholder"):
        score(model, generic_prompt("llama") | {"pixel_values": prompt["pixel_values"]})
    with pytest.raises(ValueError, match="on text only"):
        score(generic_model("llama"), prompt)
    with pytest.raises(ValueError, match="call the processor once for each prompt"):
        score(model, {name: torch.cat([value, value]) for name, value in prompt.items()})


def test_a_model_without_a_head_is_not_a_language_model():
    with pytest.raises(TypeError, match=r"language-model head.*got LlamaModel"):
        vlk.patch(generic_model("llama").model)
