"""The extension of NeMo-RL's worker for `policy.quant_cfg`, whose model has ModelOpt's fake quantisation."""

import ray
from nemo_rl.models.policy.utils import get_runtime_env_for_policy_worker

from vlkernels.frameworks.hooks import NEMO_RL_QUANT_WORKER
from vlkernels.frameworks.requirements import NEMO_RL
from vlkernels.integrations.nemo_rl.worker import WorkerImpl

(_StockImpl,) = NEMO_RL.require(f"{NEMO_RL_QUANT_WORKER}.__ray_actor_class__")  # Ray lets no class extend an actor


@ray.remote(runtime_env=get_runtime_env_for_policy_worker("megatron_quant_policy_worker"))
class QuantWorker(WorkerImpl, _StockImpl):  # type: ignore[misc, valid-type]
    pass
