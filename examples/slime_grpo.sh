#!/usr/bin/env bash
# GRPO with slime on 8 GPUs, from a checkout of slime, on a running Ray cluster. See docs/slime.md.
#   slime_grpo.sh /models/Qwen3-8B train.jsonl [flags]
#   slime_grpo.sh /models/Qwen3-VL-8B-Instruct train.parquet --multimodal-keys '{"image": "images"}'    # slime v0.3.0
# Further flags replace those below. SIZES names another of slime's scripts/models.
set -euo pipefail
model="${1:?name the folder of the model, and then the prompts}" prompts="${2:?name the file of prompts}"
shift 2
vlkernels doctor --host slime

ours=(--custom-megatron-init-path vlkernels.integrations.slime.init)
if grep -q vision_config "$model/config.json"; then
  MODEL_ARGS_ROTARY_BASE=5000000
  ours+=(--custom-generate-function-path vlkernels.integrations.slime.generate)
  ours+=(--megatron-to-hf-mode bridge --freeze-params-name-list vision_model --rotary-base 5000000)
fi
source "scripts/models/${SIZES:-qwen3-8B}.sh"

variables="\"PYTHONPATH\": \"${MEGATRON:-/root/Megatron-LM}\", \"CUDA_DEVICE_MAX_CONNECTIONS\": \"1\", \"VLKERNELS_ENABLE\": \"1\""
ray job submit --runtime-env-json "{\"env_vars\": {$variables}}" -- python train.py "${MODEL_ARGS[@]}" "${ours[@]}" \
  --hf-checkpoint "$model" --ref-load "$model" --load "$model" \
  --prompt-data "$prompts" --input-key prompt --label-key label --apply-chat-template --rm-type math \
  --num-rollout 100 --rollout-batch-size 8 --n-samples-per-prompt 16 --global-batch-size 128 \
  --rollout-max-response-len 1024 --advantage-estimator grpo --lr 1e-6 --lr-decay-style constant \
  --actor-num-nodes 1 --actor-num-gpus-per-node 8 --colocate --rollout-num-gpus-per-engine 2 \
  --tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 2 \
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 \
  --use-dynamic-batch-size --max-tokens-per-gpu 8192 --attention-dropout 0 --hidden-dropout 0 "$@"
