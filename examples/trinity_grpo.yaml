# GRPO with Trinity-RFT on 8 GPUs: 4 explore, and 4 train with each prompt spread over two of them.
# Nothing here is ours. The switch is on the command line:
#
#   ray start --head
#   DATA=tasks/ trinity run --config examples/trinity_grpo.yaml --plugin-dir "$(vlkernels plugin-path trinity)"
project: vlkernels
name: video-grpo
checkpoint_root_dir: ./checkpoints
algorithm:
  algorithm_type: grpo
  repeat_times: 16
  optimizer:
    lr: 1.0e-6
model:
  model_path: ${oc.env:MODEL,Qwen/Qwen3-VL-8B-Instruct}
  max_prompt_tokens: 15360
  max_response_tokens: 1024
cluster:
  node_num: 1
  gpu_per_node: 8
buffer:
  total_epochs: 1
  batch_size: 8
  explorer_input:
    taskset:
      name: clips
      storage_type: file
      path: ${oc.env:DATA}
      format:
        prompt_key: problem
        response_key: answer
        video_key: videos
    default_workflow_type: simple_mm_workflow
    default_reward_fn_type: math_boxed_reward
explorer:
  rollout_model:
    engine_num: 4
    tensor_parallel_size: 1
synchronizer:
  sync_method: nccl
  sync_interval: 1
trainer:
  trainer_strategy: fsdp2
  ulysses_sequence_parallel_size: 2
