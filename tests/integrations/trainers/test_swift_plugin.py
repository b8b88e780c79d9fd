"""What the plugin saves, what it says, and what it refuses."""

import gc
import logging
import os
import pickle
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from instruments.hosts.swift_run import FLAGS, Rollouts, Run, pipeline_for, processor, words_of
from tests.integrations.trainers.comparing import assert_small, differences
from tests.integrations.vision_spans import assert_only_a_sampled_span_is_text
from tests.support.ranks import run_ranks
from vlkernels.cli.plugins import plugin_path
from vlkernels.integrations.swift.samples import Media
from vlkernels.packing.frames import Frames
from vlkernels.packing.pack import padded

VIDEO_PATCHES = [5 * 32, 3 * 32, 3 * 32, 16]


def listening():
    heard = []
    handler = logging.Handler()
    handler.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("swift").addHandler(handler)
    return heard


def counting(holder, name):
    calls, stock = [], getattr(holder, name)
    setattr(holder, name, lambda *args, **kwargs: calls.append(1) or stock(*args, **kwargs))
    return calls


def sixty_four_samples(_, folder, flags):
    import qwen_vl_utils

    os.environ["VLKERNELS_VISION_CHUNK"] = "64"
    run = Run(folder, plugin=True, **flags)
    decoded = counting(qwen_vl_utils, "fetch_video")
    processed = counting(type(run.trainer.template.processor.video_processor), "_preprocess")
    (model,), seen = run.trainer.unwrapped_models, {"patches": [], "embedded": [], "tokens": [], "logits": []}
    text = model.language_model
    model.visual.visual.patch_embed.register_forward_hook(lambda _, __, out: seen["patches"].append(len(out)))
    text.embedding.register_forward_hook(lambda _, __, out: seen["embedded"].append(len(out)))
    text.decoder.register_forward_hook(lambda _, __, out: seen["tokens"].append(len(out)))
    text.output_layer.register_forward_hook(lambda _, __, out: seen["logits"].append(tuple(out[0].shape)))
    run.step()
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, Frames) and not x.is_meta]
    tensors = [x for x in tensors if x.shape[-1:] == (1536,) or (x.ndim == 4 and x.shape[1] == 3)]
    pixel_bytes = sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())
    packs = list({batch["pack"]: padded(batch["pack"].packed.pack, 4) for batch in run.micro_batches()}.values())
    return len(decoded), len(processed), pixel_bytes, seen, [pack.uses for pack in packs]


def test_each_piece_of_work_is_done_once_on_one_rank(files, tmp_path):
    flags = {"model": files["dense"], "dataset": files["videos"], "tuner_type": "lora", "vllm_max_model_len": 999}
    flags |= {"num_generations": 16, "global_batch_size": 16, "steps_per_generation": 4}
    flags |= {"tensor_model_parallel_size": 2, "sequence_parallel": True, "context_parallel_size": 2}
    decoded, processed, pixel_bytes, seen, uses = zip(*run_ranks(4, sixty_four_samples, tmp_path, flags), strict=True)
    assert decoded == processed == (4,) * 4
    assert pixel_bytes == (sum(VIDEO_PATCHES) * 1536,) * 4  # as uint8

    # Once, for the reference, the old policy and the update. A rank without frames has a spare.
    patches = [count for rank in seen for count in rank["patches"] if count != 4]
    assert sum(patches) == sum(VIDEO_PATCHES) and max(patches) == 64
    completion_tokens = 4 * sum(Rollouts.lengths)
    for index, pack_uses in enumerate(uses[0]):
        assert pack_uses[pack_uses != 16].sum() == completion_tokens  # all of the prompt is shared by all 16
        assert (pack_uses == 0).sum() < 4 and pack_uses[: -(pack_uses == 0).sum() or None].all()
        assert all(rank["tokens"][2 * index] == len(pack_uses) // 4 >= rank["embedded"][2 * index] for rank in seen)
        logits = [rank["logits"][2 * index] for rank in seen[::2]]
        assert sum(rows for rows, _, _ in logits) <= completion_tokens + 2
        assert all(width == len(processor().tokenizer) // 2 for _, _, width in logits)


def one_update(_, folder, flags, environment, plugin=True, rollouts=None):
    os.environ.update(environment)
    heard = listening()
    run = Run(folder, plugin, rollouts, **flags)
    before, logs = run.weights(), run.step()
    update = {name: weight - before[name] for name, weight in run.weights().items()}
    packs = len({batch.get("pack") for batch in run.micro_batches()})
    return update, logs, packs, [message for message in heard if message.startswith("vlkernels")]


@pytest.fixture(scope="module")
def full(files):
    return {"model": files["dense"], "dataset": files["videos"], "tuner_type": "full"}


@pytest.fixture(scope="module")
def stock_update(full, tmp_path_factory):
    return run_ranks(1, one_update, tmp_path_factory.mktemp("stock"), full, {}, False)[0][0]


def test_smaller_packs_give_the_same_update(full, stock_update, tmp_path, record_property):
    ((update, _, packs, heard),) = run_ranks(1, one_update, tmp_path, full, {"VLKERNELS_PACK_SAMPLES": "3"})
    assert packs == 4  # 3 and 1 of each group of 4
    assert len(heard) == 1 and heard[0].startswith("vlkernels is on: up to 3 samples")
    assert_small(differences(update, stock_update), record_property)


def hooks():
    import swift.megatron.trainers as trainers
    from mcore_bridge.model.register import MODEL_MAPPING
    from swift.template.templates.qwen import Qwen3VLTemplate

    return trainers.MegatronGRPOTrainer, MODEL_MAPPING["qwen3_vl"].loader, Qwen3VLTemplate.replace_tag


def unserved_commands(_, folder, flags):
    from swift.arguments import RLHFArguments
    from swift.megatron.arguments import MegatronRLHFArguments
    from swift.utils import parse_args

    stock, heard = hooks(), listening()
    assert type(Run(folder, True, **flags, moe_expert_capacity_factor=2).trainer) is stock[0]
    flags = flags | {"external_plugins": plugin_path("swift"), "model_type": "qwen3_vl", "output_dir": folder}
    plain = {name: FLAGS[name] for name in ("rlhf_type", "template", "check_model", "reward_funcs", "torch_dtype")}
    plain |= {"use_cpu": True, "rlhf_type": "dpo"}
    for kind, more in ((MegatronRLHFArguments, FLAGS | {"use_ray": True}), (RLHFArguments, plain)):
        parse_args(kind, words_of(flags | more))[0].get_template()
    assert hooks() == stock
    return [message for message in heard if message.startswith("vlkernels")]


def test_a_command_that_cannot_share_says_why_and_stays_stock(full, tmp_path):
    (heard,) = run_ranks(1, unserved_commands, tmp_path, full)
    for message, cause in zip(
        heard, ("--moe_expert_capacity_factor", "--use_ray", "only GRPO has groups"), strict=True
    ):
        assert "prompts are not shared" in message and cause in message


def in_a_loader_worker(_, pickled):
    stock = hooks()
    pickle.loads(pickled)
    return hooks()[2] is not stock[2]


def sent_to_a_loader(_):
    from vlkernels.integrations.swift.template import install_videos

    install_videos(template := SimpleNamespace())
    return pickle.dumps(template)


def test_a_spawned_loader_worker_gets_the_videos_with_its_template():
    assert run_ranks(1, in_a_loader_worker, *run_ranks(1, sent_to_a_loader)) == [True]


def test_a_vision_span_without_pixels_is_text_only_if_the_policy_sampled_it():
    def read(store, ids, mask):
        media = Media(SimpleNamespace(config=store.architecture, processor=processor()), torch.float32)
        return media.read({"input_ids": ids.tolist(), "labels": ids.where(mask != 0, -100).tolist()})

    assert_only_a_sampled_span_is_text(read)


def with_little_memory(rank, *arguments):
    from vlkernels.backends.megatron import advice

    advice._MANY_ACTIVATIONS = 2**10
    return one_update(rank, *arguments)


def test_settings_that_hurt_or_do_nothing_get_one_warning_each(full, tmp_path):
    flags = full | {"tuner_type": "lora", "lora_dropout": 0.05, "global_batch_size": 2, "steps_per_generation": 4}
    # With Adam, bf16, and a policy that samples a video placeholder.
    flags |= {"optimizer": "adam", "use_distributed_optimizer": True, "torch_dtype": "bfloat16", "bf16": True}
    rollouts = Rollouts(first_token=processor().video_token_id)
    variables = {"MAX_PIXELS": "501760", "VLKERNELS_ACTIVATION_BUDGET": "off"}  # a budget would choose to recompute
    ((update, logs, _, heard),) = run_ranks(1, with_little_memory, tmp_path, flags, variables, True, rollouts)
    cures = ["is on", "--lora_dropout 0 ", "--global_batch_size 4", "VIDEO_MAX_TOKEN_NUM=490", "granularity full"]
    assert len(heard) == len(cures) and all(cure in message for cure, message in zip(cures, heard, strict=True))
    assert all(value.isfinite().all() for value in update.values()) and any(value.any() for value in update.values())
    assert logs["completions/max_length"] == 3  # the mean over two micro-batches


def prompt_too_long(_, folder, flags):
    run = Run(folder, plugin=True, **flags)
    with pytest.raises(ValueError, match="--vllm_max_model_len is 90") as error:
        run.step()
    return str(error.value)


def evaluated(_, folder, plugin, flags):
    run = Run(folder, plugin, **flags)
    samples = run.recording_samples()
    return run.trainer.evaluate(run.validation_data), max(sum(x == -100 for x in s["labels"]) for s in samples)


def test_evaluation_and_the_engine_length_that_a_prompt_needs(full, tmp_path):
    flags = full | {"val_dataset": full["dataset"], "eval_iters": 1, "num_generations_eval": 2}
    flags |= {"kl_in_reward": True}  # which reads the old log-probs before the loss does
    ((ours, prompt),), ((stock, _),) = (run_ranks(1, evaluated, tmp_path, plugin, flags) for plugin in (True, False))
    assert ours == pytest.approx(stock, abs=1e-5) and len(ours) > 3

    # Only the first of the two ranks has the long prompt.
    for message in run_ranks(
        2, prompt_too_long, tmp_path, full | {"vllm_max_model_len": 90, "context_parallel_size": 2}
    ):
        assert f"pass --vllm_max_model_len {prompt + 16} or more" in message


def host_that_differs(_, folder, flags):
    from swift.rlhf_trainers.utils import resolve_reward_funcs

    def install():
        pipeline_for(folder, True, **FLAGS | flags)

    stock = hooks()
    with pytest.MonkeyPatch.context() as change:
        change.setenv("VLKERNELS_PACK_SAMPLES", "many")
        with pytest.raises(ValueError, match="VLKERNELS_PACK_SAMPLES"):
            install()
    with pytest.MonkeyPatch.context() as change:
        change.delattr(stock[0], "_maybe_compute_logps")
        with pytest.raises(ImportError, match=r"_maybe_compute_logps.*ms-swift that work are 4\.6"):
            install()
    version = metadata.version
    metadata.version = lambda name: {"vllm": "0.35.0", "datasets": "4.1.1"}.get(name) or version(name)
    with pytest.raises(ImportError, match=r'(?s)vllm 0\.35\.0 is unfit.*datasets 4\.1\.1.*pip install "\.\[swift\]"'):
        install()
    assert hooks() == stock

    metadata.version = lambda name: "4.9.0" if name == "ms-swift" else version(name)
    with pytest.warns(UserWarning, match=r"ms-swift 4\.9\.0 has not been tested"):
        install()
        ours = hooks()
        install()
    assert hooks() == ours and all(new is not old for new, old in zip(ours, stock, strict=True))
    (reward,), _ = resolve_reward_funcs(["vlkernels_answer"])
    assert reward(["<answer>B</answer>", "C"], solution=["b", "b"]) == [1, 0]


def test_a_host_that_differs_is_named_and_left_unpatched(full, tmp_path):
    run_ranks(1, host_that_differs, tmp_path, full)
