"""The releases of TRL that work, and what the trainer overrides or calls in them."""

from vlkernels.frameworks.hooks import Host
from vlkernels.frameworks.requirements import TRANSFORMERS, Hooks, Package

TRL = Host("trl", ("1.20",))
_TRAINER = "trl.trainer.grpo_trainer.GRPOTrainer"
HOOKS = (
    f"{_TRAINER}._generate_and_score_completions(self, inputs)",
    f"{_TRAINER}._generate(self, prompts)",
    f"{_TRAINER}._tokenize_prompts(self, prompts)",
    f"{_TRAINER}._generate_single_turn(self, prompt_ids, images, multimodal_fields, num_generations, has_tool_images)",
    f"{_TRAINER}._calculate_rewards(self, inputs, prompts, completions, completion_ids_list)",
    f"{_TRAINER}._prepare_inputs(self, generation_batch)",
    f"{_TRAINER}.compute_loss",
    f"{_TRAINER}._compute_loss(self, model, inputs)",
    f"{_TRAINER}._get_per_token_logps_and_entropies",
    f"{_TRAINER}.get_high_entropy_mask(self, entropies, mask, threshold)",
    "trl.trainer.grpo_trainer.add_fused_lm_head",
)
STACK = (TRANSFORMERS, Package(TRL, "trl"), Hooks(TRL, HOOKS))
