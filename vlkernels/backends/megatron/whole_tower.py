"""The runner of a model that holds Transformers' own tower, whole on every rank."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from vlkernels.backends.megatron.partitioned import mrope_angles
from vlkernels.backends.megatron.runner import Runner
from vlkernels.backends.transformers.tuned.tower import patch_tower
from vlkernels.packing.architecture import Architecture
from vlkernels.runtime.job import Job
from vlkernels.runtime.settings import Settings
from vlkernels.runtime.tower import TowerWork, is_trained

if TYPE_CHECKING:
    from megatron.core.transformer import MegatronModule


class WholeTowerRunner(Runner):
    """Every rank of TP x CP encodes other frames. `tower_path` has the attributes that lead to the tower."""

    def __init__(self, model: "MegatronModule", architecture: Architecture, vision_chunk: int, tower_path: str) -> None:
        super().__init__(model, architecture, vision_chunk)
        self._tower_path = tower_path.split(".")

    def tower(self) -> Any:
        found = self.model
        for name in self._tower_path:
            found = getattr(found, name, None)
        return found

    def install(self) -> None:
        if (tower := self.tower()) is not None:
            patch_tower(tower, Settings(self.vision_chunk))
        super().install()

    def encode(self, work: TowerWork) -> Sequence[Tensor]:
        tower, ranks = self.tower(), self.gpt.pg_collection.tp.size()
        levels = tower(vlk_work=work)
        if is_trained(tower):
            # Megatron averages the tower's gradients over the tensor-parallel ranks, but each has other frames.
            for parameter in tower.parameters():
                parameter.average_gradients_across_tp_domain = True
            for level in levels:
                if level.requires_grad:
                    level.register_hook(lambda gradient: gradient * ranks)
        return levels

    def angles(self, job: Job) -> Tensor:
        if self.gpt.position_embedding_type != "mrope":
            return super().angles(job)
        return mrope_angles(self.gpt, job.positions[:, None])
