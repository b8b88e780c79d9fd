"""The releases of verl that work, and what the plugin needs of each of its modules."""

from vlkernels.frameworks.hooks import Host
from vlkernels.frameworks.requirements import TRANSFORMERS, EntryPoint, Hooks, OwnEnvironment, Package
from vlkernels.training.verl_engine import ENGINE_HOOKS

VERL = Host("verl", ("0.9",))

ENGINES = "verl.workers.engine"
WORKERS = "verl.workers.engine_workers"
TRAINER = "verl.trainer.ppo.v1.trainer_base"
LEGACY_TRAINER = "verl.trainer.ppo.ray_trainer"
AGENT_LOOP = "verl.experimental.agent_loop.agent_loop"
LAUNCHER = "verl.trainer.constants_ppo"

HOOKS = {
    ENGINES: (
        *ENGINE_HOOKS,
        f"{ENGINES}.base.BaseEngine.train_batch(self, data, loss_function)",
        f"{ENGINES}.base.BaseEngine.infer_batch(self, data, loss_function)",
        "verl.workers.utils.padding.response_from_nested(tensor, response_mask)",
    ),
    WORKERS: (f"{WORKERS}.ActorRolloutRefWorker",),
    TRAINER: (
        f"{TRAINER}.PPOTrainer._balance_batch",
        f"{TRAINER}.PPOTrainer._compute_old_log_prob(self, batch, metrics)",
        f"{TRAINER}.PPOTrainer._compute_advantage(self, batch, metrics)",
        f"{TRAINER}.PPOTrainer._update_actor(self, batch, metrics)",
        "transfer_queue.async_kv_batch_put",
        "transfer_queue.kv_batch_get",
        "transfer_queue.kv_batch_put",
    ),
    LEGACY_TRAINER: (f"{LEGACY_TRAINER}.RayPPOTrainer._balance_batch",),
    AGENT_LOOP: (
        f"{AGENT_LOOP}.AgentLoopBase.process_multi_modal_info(self, messages)",
        f"{AGENT_LOOP}.AgentLoopBase.ct_build_initial_tokens"
        "(self, messages, tools, images, videos, audios, mm_inputs_out)",
        f"{AGENT_LOOP}.AgentLoopManager",
        f"{AGENT_LOOP}.AgentLoopWorker._run_agent_loop",
        f"{AGENT_LOOP}.AgentLoopWorker._compute_multi_modal_inputs(self, output, input_ids)",
    ),
    LAUNCHER: (f"{LAUNCHER}.get_ppo_ray_runtime_env",),
}
STACK = (
    Package(VERL, "verl"),
    TRANSFORMERS,
    EntryPoint("verl.plugins"),
    OwnEnvironment(
        "uv launch",
        "VERL_USE_UV",
        "verl's example scripts launch through `uv run --frozen`, in an environment that lacks vlkernels, where "
        "VLKERNELS_ENABLE does nothing",
        "Set VERL_USE_UV=0 to launch in this one, or run `uv add PATH/TO/vlkernels` in verl's checkout.",
    ),
    Hooks(VERL, tuple(hook for hooks in HOOKS.values() for hook in hooks), 'pip install "verl[verl-core]==0.9.*"'),
)
