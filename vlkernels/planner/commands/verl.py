"""verl's command, as Hydra overrides."""

import json
import shlex
from collections.abc import Iterator, Mapping

from vlkernels.models.sizes import Size
from vlkernels.planner.commands.shell import (
    REWARDS,
    example_media,
    exports,
    lora_targets,
    our_variables,
    row_comments,
    script,
)
from vlkernels.planner.layouts import RankLayout
from vlkernels.planner.rollout_memory import command_engine_tp, context_length
from vlkernels.planner.run import RunSpec

_MEGATRON_TARGETS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")


def verl_overrides(run: RunSpec, layout: RankLayout, dataset: str | None) -> list[str]:
    prompts, files = run.global_batch // run.group, dataset or "train.parquet"
    data: dict[str, object] = {"train_files": files, "val_files": files}
    data |= {"train_batch_size": prompts * run.steps_per_generation}
    data |= {"max_prompt_length": context_length(run) - run.tail_tokens, "max_response_length": run.tail_tokens}
    if run.prompt.tower and run.has_media:  # the rows give the sizes, which the processor must leave as they are
        data |= {"image_patch_size": run.prompt.tower.patch, "+mm_processor_kwargs.do_resize": False}
    rollout: dict[str, object] = {"name": "vllm", "n": run.group, "max_model_len": context_length(run)}
    rollout |= {"tensor_model_parallel_size": command_engine_tp(run), "gpu_memory_utilization": run.engine_share}
    rollout |= {"free_cache_engine": run.engine_sleeps, "log_prob_micro_batch_size_per_gpu": 1}
    if run.lora_rank:
        rollout["load_format"] = "safetensors"
    if run.turns > 1:
        rollout |= {"multi_turn.enable": True, "multi_turn.max_assistant_turns": run.turns}
        rollout |= {"agent.default_agent_loop": "tool_agent"}
    model, actor = (_on_megatron if run.trainer.on_megatron else _on_fsdp2)(run, layout)
    actor |= {"ppo_mini_batch_size": prompts, "ppo_micro_batch_size_per_gpu": 1}
    actor["optim.lr"] = f"{run.learning_rate:g}"
    roles: dict[str, object] = {"model": {"path": run.model.name} | model, "actor": actor, "rollout": rollout}
    if run.beta:
        actor |= {"use_kl_loss": True, "kl_loss_coef": f"{run.beta:g}"}
        roles["ref.log_prob_micro_batch_size_per_gpu"] = 1
        if not run.trainer.on_megatron:  # only on Megatron does verl give the reference the actor's layout
            roles["ref.fsdp_config.ulysses_sequence_parallel_size"] = layout.cp
    trainer = {"nnodes": run.nodes, "n_gpus_per_node": min(run.gpus, run.gpus_per_node)}
    settings = {
        "algorithm.adv_estimator": "grpo",
        "data": data,
        "reward.custom_reward_function.path": f"pkg://{REWARDS}",
        "actor_rollout_ref": roles,
        "trainer": trainer | {"logger": "console", "val_before_train": False},
    }
    return [*["model_engine=megatron"] * run.trainer.on_megatron, *_overrides(settings)]


def _on_fsdp2(run: RunSpec, layout: RankLayout) -> tuple[dict[str, object], dict[str, object]]:
    model: dict[str, object] = {"enable_gradient_checkpointing": run.recompute == "full"}
    engine: dict[str, object] = {"ulysses_sequence_parallel_size": layout.cp}
    if run.offloads_checkpoints:
        model["enable_activation_offload"] = True
    if run.lora_rank:
        targets, tower = lora_targets(run), run.model.tower
        model |= {"lora_rank": run.lora_rank, "lora_alpha": run.lora_rank}
        model["target_modules"] = targets[0] if run.model.is_generic else targets
        if tower and not run.train_tower and {*targets} & {*tower.linear_modules}:
            model["exclude_modules"] = f".*{tower.attribute}.*"
        engine["model_dtype"] = "bf16"
    return model, {"strategy": "fsdp2", "fsdp_config": engine}


def _on_megatron(run: RunSpec, layout: RankLayout) -> tuple[dict[str, object], dict[str, object]]:
    engine: dict[str, object] = {"tensor_model_parallel_size": layout.tp, "sequence_parallel": layout.tp > 1}
    engine |= {"pipeline_model_parallel_size": layout.pp, "context_parallel_size": layout.cp}
    if run.model.experts:
        engine |= {"expert_model_parallel_size": layout.ep, "expert_tensor_parallel_size": 1}
    config: dict[str, object] = {} if run.recompute == "none" else {"recompute_granularity": run.recompute}
    if run.recompute == "full":
        config |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    frozen = run.model.tower is not None and not run.train_tower
    if run.model.tower:  # Megatron-Bridge's defaults for a MoE would freeze its decoder
        config |= {"+freeze_language_model": False, "+freeze_vision_model": frozen, "+freeze_vision_projection": frozen}
    actor: dict[str, object] = {"megatron": engine | {"override_transformer_config": config}}
    if run.offload:
        switches = {"+optimizer_cpu_offload": True, "+use_precision_aware_optimizer": True}
        actor["optim.override_optimizer_config"] = switches | {"+optimizer_offload_fraction": 1}
    targets = [f"*language_model.*.{name}" if frozen else name for name in _MEGATRON_TARGETS]
    lora = {"rank": run.lora_rank, "alpha": run.lora_rank, "target_modules": targets}
    return {"lora": lora} if run.lora_rank else {}, actor


def _overrides(settings: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    """Flatten nested settings. A name that starts with + is not among verl's defaults."""
    for name, value in settings.items():
        path = f"+{prefix}{name[1:]}" if name.startswith("+") else f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _overrides(value, f"{path}.")
        elif isinstance(value, list):
            yield f"{path}=[{','.join(value)}]"
        else:
            is_plain = not isinstance(value, str) or (shlex.quote(value) == value and not {*",=@%+"} & {*value})
            yield f"{path}={value if is_plain else json.dumps(value, ensure_ascii=False)}"


def media_entries(run: RunSpec) -> dict[str, dict[str, object]]:
    """Return the sizes that each row of the dataset must give, since verl has no flag for them."""

    def sized(size: Size | None) -> dict[str, object]:
        return {"resized_height": size[0], "resized_width": size[1]} if size else {}

    prompt, entries = run.prompt, {}
    if prompt.tower and prompt.frames:
        limit = {"max_pixels": prompt.pair_tokens * prompt.tower.token_side**2}
        frames = prompt.pairs * prompt.tower.pair
        entries["videos"] = {"video": "/data/clips/0.mp4", "nframes": frames} | (sized(prompt.size) or limit)
    if prompt.images:
        entries["images"] = {"image": "/data/images/0.png"} | sized(prompt.image_size)
    return entries


def verl_command(run: RunSpec, layout: RankLayout, dataset: str | None) -> str:
    lines = exports(our_variables(run))
    if run.nodes > 1:
        lines.append("# Run it once, on a Ray cluster of all the nodes.")
    media = {column: [entry] for column, entry in media_entries(run).items()}
    row = {"prompt": [{"role": "user", "content": example_media(run)[0]}], **media, "data_source": "mine"}
    row |= {"reward_model": {"ground_truth": "left"}}
    lines += row_comments(dataset or "train.parquet", row, "Paths are absolute, for Ray's workers" if media else None)
    if run.prompt.frames:
        lines.append("# verl needs torchcodec or decord to read video files.")
    if run.turns > 1:
        lines.append("# Add actor_rollout_ref.rollout.multi_turn.tool_config_path, which names your tools.")
    return script(lines, ["python3 -m verl.trainer.main_ppo", *map(shlex.quote, verl_overrides(run, layout, dataset))])
