"""The command of TRL's own GRPO script, with our trainer in it or without."""

from vlkernels.memory.checkpoint_levels import OFF
from vlkernels.planner.commands.shell import (
    REWARDS,
    budget_variable,
    example_media,
    exports,
    lora_targets,
    row_comments,
    script,
    words,
)
from vlkernels.planner.layouts import RankLayout
from vlkernels.planner.prompt_size import frame_token_budget, image_token_budget
from vlkernels.planner.rollout_memory import command_engine_tp, context_length
from vlkernels.planner.run import RunSpec


def trl_flags(run: RunSpec, layout: RankLayout) -> dict[str, object]:
    steps = run.global_batch // run.gpus  # every rank has rows of its own, also under CP
    flags: dict[str, object] = {
        "dtype": "bfloat16",
        **({} if layout.ddp else {"fsdp": []}),
        "learning_rate": f"{run.learning_rate:g}",
        "beta": f"{run.beta:g}",
        "num_generations": run.group,
        "max_completion_length": run.completion_tokens,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": steps,
        "steps_per_generation": steps * run.steps_per_generation,
    }
    if run.lora_rank:
        flags |= {"use_peft": "true", "lora_r": run.lora_rank, "lora_dropout": 0}
        flags |= {"lora_target_modules": lora_targets(run)}
    if run.model.experts:  # or the MLP would not run in tiles
        flags |= {"router_aux_loss_coef": 0}
    if run.recompute != "full":
        flags |= {"activation_checkpointing": "false"}
    if run.engine_share:
        flags |= {"use_vllm": "true", "vllm_mode": "colocate", "vllm_gpu_memory_utilization": run.engine_share}
        flags |= {"vllm_tensor_parallel_size": command_engine_tp(run), "vllm_max_model_length": context_length(run)}
        flags |= {"vllm_enable_sleep_mode": str(run.engine_sleeps).lower()}
    return flags | (_our_flags(run, layout) if run.packed else {})


def _our_flags(run: RunSpec, layout: RankLayout) -> dict[str, object]:
    prompt, flags = run.prompt, dict[str, object](cp_size=layout.cp)
    if prompt.tower and run.has_media:
        tokens = frame_token_budget(prompt) if prompt.frames else image_token_budget(prompt)
        flags["max_pixels"] = tokens * prompt.tower.token_side**2
    if prompt.frames:
        flags["frames"] = prompt.frames
    if prompt.sample_fps:
        flags["sample_fps"] = f"{prompt.sample_fps:g}"
    if run.prompts_per_video > 1:
        flags["prompts_per_video"] = run.prompts_per_video
    if run.budget == OFF and not run.engine_share:  # without a budget, nothing would check that they fit
        flags["keep_prompts"] = "false"
    if (run.model.tower or run.model.has_unknown_tower) and not run.train_tower:
        flags["freeze_tower"] = "true"
    if run.offloads_checkpoints:
        flags["offload"] = "true"
    return flags


def trl_command(run: RunSpec, layout: RankLayout, dataset: str | None) -> str:
    nodes = f'--nnodes {run.nodes} --rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR"'
    ranks = f"{nodes if run.nodes > 1 else '--standalone'} --nproc-per-node {min(run.gpus, run.gpus_per_node)}"
    launch = f"torchrun {ranks} -m {'vlkernels.integrations.trl' if run.packed else 'trl.scripts.grpo'}"
    inputs = {"model_name_or_path": run.model.name, "dataset_name": dataset or "data", "output_dir": "output"}
    inputs["reward_funcs"] = f"{REWARDS}.answer_reward"
    lines = [*exports(budget_variable(run)), *_row_comments(run, dataset)]
    return script(lines, [launch, *words(inputs | trl_flags(run, layout))])


def _row_comments(run: RunSpec, dataset: str | None) -> list[str]:
    _, media = example_media(run)
    row = {"prompt": [{"role": "user", "content": "Which way?"}], "solution": "left"}
    if media and not run.packed:  # TRL's own script reads images only through the datasets library
        file, paths = dataset or "data/metadata.jsonl", "The images are in that file's folder"
        return row_comments(file, {"file_name": "0.png"} | row, paths)
    paths = "Relative paths start in that file's folder"
    return row_comments(dataset or "data/train.jsonl", media | row, paths if media else None)


def trl_objection(run: RunSpec) -> str | None:
    if run.turns > 1:
        return "TRL takes several turns only from a rollout_func, which its command line cannot name"
    if run.prompt.frames and not run.packed:
        return "without vlkernels TRL samples with a video but trains without it"
    return None
