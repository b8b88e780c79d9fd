#!/usr/bin/env bash
# GRPO on videos with verl: 8 prompts x 16 completions a step on 8 GPUs, each prompt spread over two of them.
#
#   DATA=clips.parquet REWARD=reward.py examples/verl_grpo_video.sh [more of verl's overrides]
#
# DATA has verl's columns: prompt (messages with <video>), videos, data_source, reward_model and extra_info.
# Each video is as qwen-vl-utils takes it, such as {"video": "a.mp4", "nframes": 180, "max_pixels": 501760}.
# REWARD defines compute_score. VLKERNELS_ENABLE is the only line that is ours.
set -euo pipefail
export VLKERNELS_ENABLE="${VLKERNELS_ENABLE-1}"

exec python3 -m verl.trainer.main_ppo \
  algorithm.adv_estimator=grpo \
  data.train_files="${DATA:?name a parquet file}" \
  data.val_files="$DATA" \
  data.train_batch_size=8 \
  data.max_prompt_length=49152 \
  data.max_response_length=1024 \
  +data.mm_processor_kwargs.do_resize=False \
  reward.custom_reward_function.path="${REWARD:?name a Python file that defines compute_score}" \
  actor_rollout_ref.model.path="${MODEL:-Qwen/Qwen3-VL-8B-Instruct}" \
  actor_rollout_ref.model.lora_rank=32 \
  actor_rollout_ref.model.lora_alpha=32 \
  "actor_rollout_ref.model.exclude_modules='.*visual.*'" \
  actor_rollout_ref.actor.strategy=fsdp2 \
  actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size=2 \
  actor_rollout_ref.actor.ppo_mini_batch_size=8 \
  actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1 \
  actor_rollout_ref.actor.use_kl_loss=True \
  actor_rollout_ref.actor.optim.lr=1e-5 \
  actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=1 \
  actor_rollout_ref.rollout.name=vllm \
  actor_rollout_ref.rollout.n=16 \
  actor_rollout_ref.rollout.max_model_len=50176 \
  actor_rollout_ref.rollout.load_format=safetensors \
  actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1 \
  trainer.n_gpus_per_node=8 \
  trainer.logger=console \
  trainer.val_before_train=False \
  "$@"
