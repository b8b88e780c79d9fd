"""ms-swift's commands: `megatron rlhf`, and `swift rlhf` on Transformers."""

import json
from math import ceil

from vlkernels.planner.commands.shell import example_media, exports, our_variables, row_comments, script, words
from vlkernels.planner.layouts import RankLayout
from vlkernels.planner.prompt_size import PromptSize, frame_token_budget, image_token_budget
from vlkernels.planner.rollout_memory import command_engine_tp, context_length
from vlkernels.planner.run import RunSpec

# The defaults of ms-swift's video reader. Its minimum of tokens is for a frame, and its maximum for a clip.
_SWIFT_FPS, _SWIFT_MIN_FRAMES, _SWIFT_MIN_TOKENS, _SWIFT_MAX_TOKENS, _SWIFT_CLIP_SHARE = 2.0, 4, 128, 128_000, 0.9


def swift_flags(run: RunSpec, layout: RankLayout) -> dict[str, object]:
    flags: dict[str, object] = {"rlhf_type": "grpo", "model": run.model.name, "torch_dtype": "bfloat16"}
    flags |= {"tuner_type": "lora" if run.lora_rank else "full"}
    if run.lora_rank:
        flags |= {"lora_rank": run.lora_rank, "lora_dropout": 0}
    if run.train_tower:
        flags |= {"freeze_vit": "false", "freeze_aligner": "false"}
    flags |= (_megatron_flags if run.trainer.on_megatron else _transformers_flags)(run, layout)
    return flags | _rollout_flags(run)


def _transformers_flags(run: RunSpec, layout: RankLayout) -> dict[str, object]:
    steps = run.global_batch // run.gpus
    flags: dict[str, object] = {} if layout.ddp else {"fsdp": "fsdp2"}
    if run.recompute != "full":
        flags |= {"gradient_checkpointing": "false"}
    flags |= {"learning_rate": f"{run.learning_rate:g}", "output_dir": "output"}
    flags |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": steps}
    return flags | {"steps_per_generation": steps * run.steps_per_generation}


def _megatron_flags(run: RunSpec, layout: RankLayout) -> dict[str, object]:
    flags: dict[str, object] = {
        "tensor_model_parallel_size": layout.tp,
        "sequence_parallel": str(layout.tp > 1).lower(),
        "context_parallel_size": layout.cp,
        "pipeline_model_parallel_size": layout.pp,
    }
    if run.model.experts:
        flags |= {"expert_model_parallel_size": layout.ep, "expert_tensor_parallel_size": 1}
    flags |= {"recompute_granularity": run.recompute}
    if run.recompute == "full":
        flags |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    if run.offload:
        flags |= {"optimizer_cpu_offload": "true", "use_precision_aware_optimizer": "true"}
    if run.model.tower:
        flags |= {"vit_attn_impl": "sdpa"}
    flags |= {"lr": f"{run.learning_rate:g}", "micro_batch_size": 1, "global_batch_size": run.global_batch}
    return flags | {"steps_per_generation": run.steps_per_generation}


def _rollout_flags(run: RunSpec) -> dict[str, object]:
    flags: dict[str, object] = {
        "beta": f"{run.beta:g}",
        "num_generations": run.group,
        "max_completion_length": run.completion_tokens,
        "max_length": context_length(run),
        "num_train_epochs": 1,
        "use_vllm": "true",
    }
    if run.turns > 1:
        flags |= {"max_turns": run.turns}
    if not run.engine_share:
        return flags | {"vllm_mode": "server", "vllm_server_host": "127.0.0.1", "vllm_server_port": 8000}
    flags |= {"vllm_mode": "colocate", "vllm_gpu_memory_utilization": run.engine_share}
    if not run.engine_sleeps:
        return flags | _engine_flags(run) | {"sleep_level": 0}
    return flags | _engine_flags(run) | {"sleep_level": 2, "offload_model": "true", "offload_optimizer": "true"}


def _engine_flags(run: RunSpec) -> dict[str, object]:
    flags: dict[str, object] = {
        "vllm_tensor_parallel_size": command_engine_tp(run),
        "vllm_max_model_len": context_length(run),
    }
    tower = run.prompt.tower
    if run.prompt.frames and tower and not tower.processor.bounds_each_frame:  # vLLM sizes its encoder cache by this
        pixels = run.prompt.pairs * tower.pair * frame_token_budget(run.prompt) * tower.token_side**2
        size = {"shortest_edge": tower.processor.min_clip_pixels, "longest_edge": pixels}
        engine = {"mm_processor_kwargs": {"videos_kwargs": {"size": size, "cap_pixels_per_frame": True}}}
        flags["vllm_engine_kwargs"] = json.dumps(engine, separators=(",", ":"))
    return flags


def swift_environment(run: RunSpec) -> dict[str, object]:
    variables: dict[str, object] = {"NPROC_PER_NODE": min(run.gpus, run.gpus_per_node)}
    if run.nodes > 1:
        variables["NNODES"] = run.nodes
    if run.prompt.frames:
        variables |= _video_variables(run.prompt)
    if run.prompt.image_size:
        variables["IMAGE_MAX_TOKEN_NUM"] = image_token_budget(run.prompt)
    variables |= our_variables(run)
    return variables | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def _video_variables(prompt: PromptSize) -> dict[str, object]:
    assert prompt.tower is not None
    frames, tokens = prompt.pairs * prompt.tower.pair, frame_token_budget(prompt)
    variables: dict[str, object] = {"FPS_MAX_FRAMES": frames, "VIDEO_MAX_TOKEN_NUM": tokens}
    if prompt.sample_fps not in (None, _SWIFT_FPS):
        variables["FPS"] = f"{prompt.sample_fps:g}"
    if frames < _SWIFT_MIN_FRAMES:
        variables["FPS_MIN_FRAMES"] = frames
    if min(prompt.pair_tokens, tokens / 1.05) < _SWIFT_MIN_TOKENS:  # or it would enlarge the frames
        variables["VIDEO_MIN_TOKEN_NUM"] = 1
    if (clip_tokens := ceil(prompt.pairs * tokens / _SWIFT_CLIP_SHARE)) > _SWIFT_MAX_TOKENS:  # or shrink them
        variables["MODEL_SEQ_LEN"] = clip_tokens
    return variables


def swift_command(run: RunSpec, layout: RankLayout, dataset: str | None) -> str:
    lines = exports(swift_environment(run))
    if run.nodes > 1:
        lines.append("# On each node, also export NODE_RANK and MASTER_ADDR.")
    plugin = ['--external_plugins "$(vlkernels plugin-path swift)"'] if run.packed else []
    if not run.engine_share:
        server = " ".join([*plugin, *words({"model": run.model.name} | _engine_flags(run))])
        lines.append(f"# On other GPUs, with the same variables: swift rollout {server}")
    question, media = example_media(run)
    row = {"messages": [{"role": "user", "content": question}], **media, "solution": "left"}
    lines += row_comments(dataset or "train.jsonl", row, "Relative paths start where you run this" if media else None)
    if run.turns > 1:
        lines.append("# Add the --multi_turn_scheduler that plays your environment.")
    data = {"dataset": dataset or "train.jsonl", "reward_funcs": "vlkernels_answer" if run.packed else "accuracy"}
    if not run.packed:
        lines.append("# That reward needs: pip install math_verify")
    program = "megatron rlhf" if run.trainer.on_megatron else "swift rlhf"
    return script(lines, [program, *plugin, *words(data | swift_flags(run, layout))])
