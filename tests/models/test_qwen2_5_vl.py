"""Qwen2.5-VL against the stock model: its tower's windows, its time axis, and videos that are one run of ids."""

import pickle
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import vlkernels as vlk
from tests.support import models as m
from tests.support.attention import DEVICE
from tests.support.ranks import run_ranks
from vlkernels.backends.transformers.demo_models import with_checkpointing
from vlkernels.backends.transformers.parts import parts_of
from vlkernels.backends.transformers.reference import sample_inputs
from vlkernels.frameworks.transformers_releases import release
from vlkernels.ops.choice import served
from vlkernels.packing.reading import pack_batch
from vlkernels.packing.sample import pack_samples
from vlkernels.packing.tokens import POSITION
from vlkernels.training.payloads import MediaPayloads
from vlkernels.training.store import SampleStore

new_model = m.new_qwen2_5_vl_model


def prompt(*media, **options):
    return m.prompt(*media, using=m.qwen2_5_vl_processor(), **options)


def clip(frames=6, rows=3, columns=5, seed=0):
    """A video of so many tokens a side. A window has 2 x 2, so by default those at two edges are cut."""
    return m.video(frames, 28 * rows, 28 * columns, seed)


@cache
def groups():
    """One video at two rates and under two questions, several media in one prompt, and text alone."""
    prompts = [
        prompt(clip(), fps=0.6),
        prompt(clip(), fps=0.6, text="Why?"),
        prompt(clip(), fps=3.0),
        prompt(clip(3, 2, 4, seed=1), m.image(140, 84), clip(4, 4, 1, seed=2), fps=0.25),
        prompt(text="No pixels here."),
    ]
    return prompts, [m.completions(*sizes, seed=i) for i, sizes in enumerate([(5, 9, 1), (4,), (3, 6), (7, 2), (2,)])]


@cache
def stock_results():
    model = new_model("cpu")
    return m.values_and_gradients(model, m.stock_group_logprobs(model, *groups()))


def packed_results(model):
    model.zero_grad()
    results = m.values_and_gradients(model, vlk.completion_logprobs(model, *groups()))
    return {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in results.items()}


def stock_positions(model, inputs):
    return model.model.get_rope_index(**{name: one for name, one in inputs.items() if "pixel" not in name})[0]


@pytest.mark.parametrize("chunk", [10_000, 130])
def test_logprobs_and_every_gradient_with_each_clip_encoded_once(chunk):
    model = vlk.patch(new_model(), vision_chunk=chunk)
    patches = m.record_rows(model.model.visual.patch_embed)
    with torch.no_grad():
        vlk.completion_logprobs(model, *groups())
    assert sum(patches) == 4 * (3 * 15 + 2 * 8 + 15 + 2 * 4) and max(patches) <= chunk
    m.assert_same(packed_results(model), stock_results())


@pytest.mark.slow
def test_the_triton_kernels():
    model, prompts, answers = new_model(num_hidden_layers=1), [prompt(clip(2, 2, 3), text="")], [m.completions(2, 1)]
    del model.model.visual.blocks[2:]  # the interpreter is slow
    expected = m.values_and_gradients(model, m.stock_group_logprobs(model, prompts, answers))
    served.clear()
    logprobs = vlk.completion_logprobs(vlk.patch(model, backend="triton"), prompts, answers)
    m.assert_same(m.values_and_gradients(model, logprobs), expected)
    assert [served[name] for name in ("rotary", "rms_norm", "swiglu")] == [{"triton"}] * 3


@pytest.mark.parametrize("given", ["tensor", "bfloat16", "list", "absent"])
@pytest.mark.parametrize("tokens_per_second", [2, 25])
def test_positions_are_the_installed_releases(given, tokens_per_second):
    model = new_model("cpu")
    model.config.vision_config.tokens_per_second = tokens_per_second
    architecture = parts_of(model).architecture
    for fps in (0.3, 1.0, 1.5, 2.0, 2.997, 3.0, 24.0):
        inputs = prompt(clip(50, 2, 2), m.image(56, 112), clip(2, 6, 2), clip(7, 2, 3), fps=fps)
        seconds = inputs["second_per_grid_ts"] * torch.tensor([1, 2, 0.7])
        forms = {"tensor": seconds, "bfloat16": seconds.bfloat16(), "list": seconds.tolist(), "absent": None}
        inputs["second_per_grid_ts"] = forms[given]
        batch = pack_batch(inputs, architecture, 1, pytest.fail)
        assert batch.pack.tokens[batch.rows[0], POSITION].T.tolist() == stock_positions(model, inputs)[:, 0].tolist()


def test_the_engines_rule_is_known_from_the_others():
    difference = parts_of(new_model("cpu")).architecture.time_axis.engine_difference()
    assert release() == (5, 26) or (difference is None) == (release() >= (5, 27))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_trainers_padded_batch_and_its_loss(side):
    model, batch = new_model(), m.padded_batch(*groups(), side)
    real = batch["attention_mask"].bool()
    labels = batch["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)

    def results():
        loss = model(**batch, labels=labels, num_items_in_batch=torch.tensor(50), use_cache=False).loss
        return m.values_and_gradients(model, torch.cat([model(**batch).logits[real].flatten(), 100 * loss[None]]))

    expected = results()
    vlk.patch(model)
    tokens = m.record_rows(model.get_input_embeddings())
    m.assert_same(results(), expected)
    assert max(tokens) < real.sum() / 1.5


def test_a_trainers_sequences_keep_their_rates_in_a_store_and_in_another_process():
    model, reply = new_model("cpu"), m.completions(4)[0]
    rows = [sample_inputs(one, reply) for one in groups()[0][:4]]
    store, other = SampleStore(model.config), SampleStore(model.config)
    samples = [store.read(row["input_ids"], [1] * 4, row, group=0) for row in rows]
    kept = [store.sample(store.prompt(one), reply) for one in groups()[0][:4]]
    media = pickle.loads(pickle.dumps([MediaPayloads().media_of(sample) for sample in kept]))
    received = [other.read(sample.ids, [1] * 4, one) for sample, one in zip(kept, media, strict=True)]
    for read in (samples, kept, received):
        packed = pack_samples(read, store.architecture)
        assert len(packed.pack.clips.clips) == 4
        for row, places in zip(rows, packed.rows, strict=True):
            assert packed.pack.tokens[places, POSITION].T.tolist() == stock_positions(model, row)[:, 0].tolist()


@torch.no_grad()
def test_without_token_types_every_entry_gives_the_stock_models_text_positions():
    model, given, (reply,) = new_model(), prompt(clip()), m.completions(4)
    del given["mm_token_type_ids"]
    whole = {name: one.to(DEVICE) for name, one in sample_inputs(given, reply).items()}
    logprobs, length = m.stock_group_logprobs(model, [given], [[reply]]), whole["input_ids"].shape[1]
    expected = {"batch": model(**whole).logits, "completion": logprobs, "trajectory": logprobs}
    with pytest.warns(UserWarning, match="without mm_token_type_ids"):
        found = {
            "batch": vlk.patch(model)(**whole).logits,
            "completion": vlk.completion_logprobs(model, [given], [[reply]]),
            "trajectory": vlk.trajectory_logprobs(model, [whole], [torch.arange(length) >= length - 4]),
        }
    m.assert_same(found, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"second_per_grid_ts": [1.0, 2.0]}, r"for each of the 1 videos, got \[1.0, 2.0\]"),
        ({"second_per_grid_ts": torch.tensor([torch.nan])}, r"got \[nan\]"),
        (
            {"input_ids": prompt(clip(4))["input_ids"], "attention_mask": None, "mm_token_type_ids": None},
            "other frames",
        ),
    ],
)
def test_times_and_ids_that_are_not_the_videos_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        vlk.completion_logprobs(vlk.patch(new_model()), [prompt(clip()) | change], [m.completions(3)])


def _on_a_rank(rank):
    model = vlk.patch(new_model("cpu"), dist.group.WORLD, vision_chunk=130)
    patches = m.record_rows(model.model.visual.patch_embed)
    with torch.no_grad():
        vlk.completion_logprobs(model, *groups())
    share, bare = sum(patches), packed_results(model)
    model = vlk.patch(new_model("cpu"), dist.group.WORLD, vision_chunk=130, activation_budget="off")
    mesh, base = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)), with_checkpointing(model).model
    for module in (*base.visual.blocks, *base.language_model.layers, model.train()):
        fully_shard(module, mesh=mesh)
    return share, bare, packed_results(model)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_each_encode_some_frames_bare_and_under_fsdp2(ranks):
    shares, *by_setup = zip(*run_ranks(ranks, _on_a_rank), strict=True)
    assert max(shares) <= 336 / ranks + 60  # a frame pair over an even share of the patches
    for results in by_setup:
        m.assert_same(m.mean_over_ranks(results), stock_results())


def test_checkpointed_lora_on_every_linear_layer():
    model = m.with_lora(with_checkpointing(new_model()), "all-linear").train()
    expected = m.values_and_gradients(model, m.stock_group_logprobs(model, *groups()))
    m.assert_same(packed_results(vlk.patch(model, activation_budget="off", vision_chunk=130)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(autocast):
    m.assert_bfloat16_within_twice_stocks_error(new_model(), *groups(), autocast)


@torch.no_grad()
def test_the_tower_by_itself_and_generate():
    model, inputs = new_model().eval(), {name: one.to(DEVICE) for name, one in groups()[0][3].items()}

    def results():
        output = model.model.visual(inputs["pixel_values_videos"], grid_thw=inputs["video_grid_thw"])
        return {**output, "ids": model.generate(**inputs, max_new_tokens=4, do_sample=False, pad_token_id=0)}

    expected = results()
    vlk.patch(model, vision_chunk=40)
    m.assert_same(results(), expected)


def test_sampling_from_kept_prompts_and_their_one_backward_pass():
    model, prompts = new_model(), groups()[0]
    with vlk.shared_prompts(vlk.patch(model), prompts) as kept:
        sampled = vlk.sample_groups(model, kept, n=2, max_new_tokens=4)
        answers = [group.tokens for group in sampled]
        logprobs = vlk.completion_logprobs(model, kept, answers)
        m.weighted_sum(logprobs).backward()
    results, stock = {"values": logprobs.detach(), **m.gradients(model)}, new_model()
    expected = m.values_and_gradients(stock, m.stock_group_logprobs(stock, prompts, answers))
    m.assert_same(results, expected)
    own = torch.stack([row for group in sampled for row in group.logprobs])
    m.assert_same({"values": own}, {"values": expected["values"]})


def test_encoded_prompts_keep_their_rates():
    model = vlk.patch(new_model().requires_grad_(False))
    encoded = [vlk.encode_prompt(model, one) for one in groups()[0]]
    m.assert_same({"x": vlk.completion_logprobs(model, encoded, groups()[1])}, {"x": stock_results()["values"]})
    assert not any(one["pixel_values_videos"].numel() for one in encoded[:4])


@pytest.mark.parametrize("sliding", [False, True], ids=["tuned", "generic"])
def test_uint8_frames_from_chat_prompt(sliding):
    media = clip(5), m.image(140, 84), clip(4, 2, 2)
    parts = [{"video": one, "fps": 0.5} if one.ndim == 4 else {"image": one} for one in media]
    ours = vlk.chat_prompt(m.qwen2_5_vl_processor(), [{"role": "user", "content": [*parts, {"text": "What happens?"}]}])
    theirs, answers = prompt(*media, fps=0.5), [m.completions(3, 5)]
    assert ours["pixel_values"].dtype == ours["pixel_values_videos"].dtype == torch.uint8
    m.assert_same({name: one.to(theirs[name].dtype) for name, one in ours.items()}, theirs, tolerance=0)
    model = new_model(use_sliding_window=sliding, max_window_layers=2)
    assert parts_of(model).architecture.is_generic == sliding
    expected = m.values_and_gradients(model, m.stock_group_logprobs(model, [theirs], answers))
    m.assert_same(m.values_and_gradients(model, vlk.completion_logprobs(vlk.patch(model), [ours], answers)), expected)


def _with_a_subclass(model):
    class Sharper(type(model)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = 2 * output.logits
            return output

    model.__class__ = Sharper


def _with_a_wrapped_block(model):
    block, stock = model.model.visual.blocks[0], model.model.visual.blocks[0].forward
    block.forward = lambda *args, **kwargs: 0.5 * stock(*args, **kwargs)


@pytest.mark.parametrize("modify", [_with_a_subclass, _with_a_wrapped_block])
def test_a_model_with_its_users_code_takes_the_generic_path(modify):
    modify(model := new_model())
    expected = m.values_and_gradients(model, m.stock_group_logprobs(model, *groups()))
    with pytest.warns(UserWarning, match=r"code of its own in \w+.forward, so it takes the generic path"):
        vlk.patch(model)
    m.assert_same(packed_results(model), expected)
