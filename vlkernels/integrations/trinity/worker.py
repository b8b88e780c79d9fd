"""Trinity's workers load no plugins. Ray imports this in each of them, to find the class."""

from trinity.trainer.verl.workers import TrinityActorRolloutRefWorker

from vlkernels.frameworks.requirements import TRINITY_VERL
from vlkernels.integrations.trinity.losses import row_weights
from vlkernels.training.verl_engine import unsupported
from vlkernels.training.verl_engine.install import install_engines
from vlkernels.training.verl_engine.trainer_info import TrainerInfo

_USE_FSDP2 = "set trainer.trainer_strategy to fsdp2"
_TRAINER = TrainerInfo(
    "Trinity-RFT",
    TRINITY_VERL,
    use_fsdp2=_USE_FSDP2,
    use_bridge=_USE_FSDP2,
    keep_groups=(
        "keep trainer.balance_batch on, make buffer.train_batch_size a multiple of algorithm.repeat_times times the "
        "data-parallel size, and read the buffer in order"
    ),
    row_weights=row_weights,
)


class SharingWorker(TrinityActorRolloutRefWorker):
    def __init__(self, *args: object, **kwargs: object) -> None:
        install_engines(_TRAINER)
        super().__init__(*args, **kwargs)
        unsupported.read_worker(self)
