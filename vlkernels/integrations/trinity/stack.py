"""The releases of Trinity-RFT that work, and what the plugin needs of it and of its verl."""

from vlkernels.frameworks.hooks import Host
from vlkernels.frameworks.requirements import TRANSFORMERS, Hooks, Package
from vlkernels.training.verl_engine import ENGINE_HOOKS

TRINITY = Host("trinity-rft", ("0.6",))
VERL = Host("verl", ("0.8",))

TRAINER = "trinity.trainer.verl.trainer"
HOOKS = (
    f"{TRAINER}.VERLTrainer._balance_batch(self, batch, metrics)",
    f"{TRAINER}.TrinityActorRolloutRefWorker.init_model",
    "trinity.trainer.verl.monkey_patch.apply_monkey_patch",
)
STACK = (
    Package(TRINITY, "trinity"),
    Package(VERL, "verl", ">=0.8", "with earlier releases Trinity-RFT runs workers of its own"),
    TRANSFORMERS,
    Hooks(TRINITY, HOOKS),
    Hooks(VERL, ENGINE_HOOKS),
)
