"""verl's real worker, engines and loss on CPU ranks, without Ray. Import `verl_environment` first."""

import importlib
import os
from functools import partial

import torch
import torch.distributed as dist
from verl.utils import tensordict_utils as tu
from verl.workers import config
from verl.workers.engine_workers import TrainingWorker
from verl.workers.utils.losses import ppo_loss

from instruments.hosts.text_models import small_text_model
from vlkernels.models.qwen2_5_vl import small as qwen2_5_vl
from vlkernels.models.small import small_model, small_processor

TEMPERATURE = 0.7
_VIDEO_KEYS = ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts")
_FUSIONS = ("apply_rope", "bias_activation", "bias_dropout", "gradient_accumulation", "masked_softmax")


def save_model(folder, text=False, width=64, **options):
    processor = small_processor()
    model = (
        small_text_model(vocab_size=384, **options)
        if text
        else small_model(processor, width, vocab_size=384, **options)
    )
    if not text:
        model.config.vision_config.deepstack_visual_indexes = [0, 2]  # all on the first of two pipeline stages
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    torch.manual_seed(0)
    type(model)(model.config).save_pretrained(folder)
    (processor.tokenizer if text else processor).save_pretrained(folder)
    return str(folder)


def save_qwen2_5_vl(folder):
    processor = qwen2_5_vl.small_processor()
    qwen2_5_vl.small_model(processor, 64, vocab_size=384).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def switch_on():
    """As `VLKERNELS_ENABLE=1` would have, in a process that has already imported verl."""
    os.environ["VLKERNELS_ENABLE"] = "1"
    importlib.reload(importlib.import_module("vlkernels.integrations.verl"))


def as_ray_would():
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def new_worker(folder, strategy="fsdp2", model=None, **engine):
    """At a learning rate of zero, so that one worker serves many comparisons."""
    as_ray_would()
    model = config.HFModelConfig(path=folder, override_config={"attn_implementation": "sdpa"}, **model or {})
    engine = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 1, "infer_micro_batch_size_per_gpu": 1} | engine
    if strategy == "megatron":
        options = {f"{name}_fusion": False for name in (*_FUSIONS, "cross_entropy_loss", "moe_permute")}
        options |= {"use_cpu_initialization": True, "batch_p2p_comm": True} | engine.pop(
            "override_transformer_config", {}
        )
        engine = config.McoreEngineConfig(
            use_distributed_optimizer=False, override_transformer_config=options, **engine
        )
        vars(engine)["dtype"] = "float32"  # the config takes only half precision
        optimizer = config.McoreOptimizerConfig(lr=0.0, total_training_steps=100, clip_grad=0.0)
    else:
        engine = config.FSDPEngineConfig(strategy=strategy, **{"mixed_precision": {"param_dtype": "fp32"}} | engine)
        optimizer = config.FSDPOptimizerConfig(lr=0.0, total_training_steps=100, clip_grad=1e9)
    roles = {"model_config": model, "engine_config": engine, "optimizer_config": optimizer}
    worker = TrainingWorker(config.TrainingWorkerConfig(model_type="language_model", **roles))
    if strategy == "megatron":  # verl sums this view of the batch in place, after a move that copies only to a GPU
        count = worker.engine._routed_num_tokens
        worker.engine._routed_num_tokens = lambda data: count(data).clone()
    torch.manual_seed(0)
    worker.reset()
    set_loss(worker)
    return worker


def set_loss(worker, mode="token-mean", **options):
    options = {"use_kl_loss": True, "kl_loss_coef": 0.1, "entropy_coeff": 0.01} | options
    actor = config.FSDPActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True, loss_agg_mode=mode, **options)
    worker.set_loss_fn(partial(ppo_loss, config=actor))


def group_rows(model, uid, size, frames=4, sides=(64, 96), answer=None, tool=False, fps=2.0):
    """What verl's agent loop stores for the completions of one prompt. `model` is verl's `HFModelConfig`.

    With `tool`, the second row has a turn that is not scored, and an image in it if the model has a tower.
    """
    random, processor = torch.Generator().manual_seed(uid), model.processor
    text, media = (
        f"<|im_start|>user\n{{}}What is it that happens in number {uid}?<|im_end|>\n<|im_start|>assistant\n",
        {},
    )
    if frames and processor:
        video = torch.randint(256, (frames, 3, *sides), generator=random, dtype=torch.uint8)
        timing = [{"total_num_frames": frames, "fps": fps, "frames_indices": list(range(frames))}]
        text = text.format("<|vision_start|><|video_pad|><|vision_end|>")
        made = processor(
            text=[text], videos=[video], video_metadata=timing, do_sample_frames=False, return_tensors="pt"
        )
        prompt, media = made["input_ids"][0], {name: made[name] for name in _VIDEO_KEYS if name in made}
    else:
        prompt = model.tokenizer(text.format(f"{uid} " * 20), return_tensors="pt")["input_ids"][0]

    rows = []
    for sibling in range(size):
        response = torch.randint(256, (answer or 3 + 2 * (sibling % 4) + uid % 3,), generator=random)
        mask, clips = torch.ones_like(response), dict(media)
        if tool and sibling == 1:
            turn = torch.randint(256, (6,), generator=random)
            if processor:
                image = torch.randint(256, (3, 64, 64), generator=random, dtype=torch.uint8)
                made = processor(
                    text=["<|vision_start|><|image_pad|><|vision_end|>"], images=[image], return_tensors="pt"
                )
                turn, clips = (
                    made["input_ids"][0],
                    clips | {name: made[name] for name in ("pixel_values", "image_grid_thw")},
                )
            response, mask = torch.cat([response, turn, response]), torch.cat([mask, 0 * turn, mask])
        if (len(prompt) + len(response)) % 2:  # verl's Megatron engine rounds each CP rank's token count down
            response, mask = torch.cat([response, response[:1]]), torch.cat([mask, mask[:1]])
        ids, noise = torch.cat([prompt, response]), torch.randn(3, len(response), generator=random)
        row = {"uid": f"group{uid}", "prompts": prompt, "responses": response, "input_ids": ids}
        row |= {"advantages": noise[0], "old_log_probs": noise[1] / 2 - 6, "ref_log_prob": noise[2] / 2 - 6}
        row |= {"response_mask": mask, "loss_mask": mask, "multi_modal_inputs": clips}
        rows.append(row | {"position_ids": _positions(processor, ids, clips)})
    return rows


def _positions(processor, ids, clips):
    """As verl's agent loop, which leaves out a video's rate."""
    if not processor:
        return torch.arange(len(ids))
    types = (ids == processor.image_token_id) + 2 * (ids == processor.video_token_id)
    grids = {name: grid for name, grid in clips.items() if name.endswith("thw")}
    return torch.cat([torch.arange(len(ids))[None], processor.get_rope_index(ids[None], types[None], **grids)[0][:, 0]])


def batch_of(rows, worker, **settings):
    """One rank's, as the V1 trainer dispatches it."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    columns = {
        name: tu.nested_tensor_from_tensor_list(v) if torch.is_tensor(v[0]) else v for name, v in columns.items()
    }
    size = len(rows) * worker.engine.get_data_parallel_size()
    defaults = {"temperature": TEMPERATURE, "calculate_entropy": True, "global_batch_size": size, "num_mini_batch": 1}
    return tu.get_tensordict(columns, defaults | settings)
