"""Everything about a training run except its parallel layout."""

from dataclasses import dataclass
from functools import cached_property

from vlkernels.memory.checkpoint_levels import AUTO, OFF
from vlkernels.models.sizes import ModelSizes
from vlkernels.planner.prompt_size import PromptSize
from vlkernels.planner.trainers import TrainerSpec

BF16, FP32, GIB = 2, 4, 2**30  # in bytes
_LORA_LEARNING_RATE, _FULL_LEARNING_RATE = 1e-5, 1e-6  # as GRPO recipes commonly have them


@dataclass(frozen=True)
class Rates:
    """One GPU's speeds, used only to rank layouts. The defaults are assumptions for an H100, not measurements."""

    tflops: float = 400.0  # sustained, in bf16
    memory_gbytes: float = 2500.0  # a second, from the GPU's own memory
    node_gbytes: float = 300.0  # a second, to GPUs of the same node
    network_gbytes: float = 40.0  # a second, to other nodes
    cpu_gbytes: float = 25.0  # a second, to CPU memory
    op_microseconds: float = 2.0  # for each small kernel of a decoding step, within a CUDA graph
    eager_op_microseconds: float = 30.0  # the same without a graph
    video_fps: float = 1800.0  # frames of a 720p file that one rank's CPU threads decode in a second


@dataclass(frozen=True)
class RunSpec:
    model: ModelSizes
    prompt: PromptSize
    trainer: TrainerSpec
    packed: bool  # with vlkernels

    gpus: int
    gpus_per_node: int
    gpu_bytes: float
    margin: float  # the share of a GPU left to the allocator's slack, the CUDA context and NCCL
    rates: Rates

    group: int  # completions of a prompt
    prompts_per_video: int  # questions on one video that run together
    completion_tokens: int  # of each turn
    turns: int
    turn_tokens: int  # of the text that the environment gives between two turns
    turn_images: int  # and its images
    given_batch: int | None  # samples in a step
    steps_per_generation: int
    pack_samples: int | None  # the most in a pack

    lora_rank: int  # 0 tunes every weight
    train_tower: bool
    beta: float  # the KL term's coefficient; with 0 no reference model runs
    given_learning_rate: float | None
    recompute: str  # "full", "selective" or "none"
    offload: bool  # FSDP2's checkpoints, or Megatron's optimizer
    given_budget: int | str | None  # as `read_budget` gives it

    engine_share: float  # of each GPU, for a colocated engine
    engine_sleeps: bool

    @cached_property
    def global_batch(self) -> int:
        """Count the samples in a step. By default one video for each GPU, which every layout can divide."""
        return self.given_batch or self.video_samples * self.gpus

    @cached_property
    def video_samples(self) -> int:
        """Count the samples that share one video."""
        return self.group * self.prompts_per_video

    @cached_property
    def generation_samples(self) -> int:
        return self.global_batch * self.steps_per_generation

    @cached_property
    def video_prompt_tokens(self) -> int:
        """Count the tokens of one video's prompts. Each further question adds its own text."""
        return self.prompt.tokens + (self.prompts_per_video - 1) * self.prompt.text_tokens

    @cached_property
    def learning_rate(self) -> float:
        return self.given_learning_rate or (_LORA_LEARNING_RATE if self.lora_rank else _FULL_LEARNING_RATE)

    @cached_property
    def has_reference_model(self) -> bool:
        """LoRA needs none, as it turns its adapters off."""
        return self.beta > 0 and not self.lora_rank

    @cached_property
    def fused(self) -> bool:
        """Whether norms and MLPs are vlkernels' own, and the MLP runs in tiles. A generic model keeps its own."""
        return self.packed and not self.model.is_generic

    @cached_property
    def stays_quantized(self) -> bool:
        """Whether a quantised checkpoint is trained as it is stored: frozen under LoRA, and whole on each GPU."""
        known = self.model.quantization is not None and self.model.quantization.bits is not None
        return known and self.lora_rank > 0 and self.trainer.offers_ddp

    @cached_property
    def splits_tower(self) -> bool:
        """Whether the tower is tensor-parallel. Otherwise the TP ranks share its frames."""
        return self.trainer.splits_tower and self.model.tower is not None and self.model.tower.splits_under_bridge

    @cached_property
    def uses_engine(self) -> bool:
        return self.engine_share > 0 or not self.trainer.samples_itself

    @cached_property
    def uses_our_sampler(self) -> bool:
        return self.packed and not self.uses_engine

    @cached_property
    def budget(self) -> int | str:
        """To ask for less than full recomputation is to choose what is kept, so the default then stays out of it."""
        return (self.given_budget or (AUTO if self.recompute == "full" else OFF)) if self.packed else OFF

    @cached_property
    def offloads_checkpoints(self) -> bool:
        return self.offload and self.packed and not self.trainer.on_megatron and self.recompute == "full"

    @cached_property
    def loss_tokens(self) -> int:
        return self.turns * self.completion_tokens  # of one sample

    @cached_property
    def tail_tokens(self) -> int:
        """Count all the tokens that follow a sample's prompt."""
        between = self.turn_tokens + self.turn_images * self.prompt.marked_image_tokens
        return self.loss_tokens + (self.turns - 1) * between

    @cached_property
    def tail_images(self) -> int:
        return (self.turns - 1) * self.turn_images

    @cached_property
    def has_media(self) -> bool:
        return bool(self.prompt.patches or self.tail_images)

    @cached_property
    def sample_tokens(self) -> int:
        return self.prompt.tokens + self.tail_tokens

    @cached_property
    def usable_bytes(self) -> float:
        return self.gpu_bytes * (1 - self.margin)

    @cached_property
    def engine_bytes(self) -> float:
        return self.engine_share * self.gpu_bytes

    @cached_property
    def awake_engine_bytes(self) -> float:
        return 0.0 if self.engine_sleeps else self.engine_bytes  # during the update

    @cached_property
    def nodes(self) -> int:
        return max(1, self.gpus // self.gpus_per_node)

    def in_one_node(self, ranks: int) -> bool:
        """Say whether every block of so many consecutive ranks lies within a node."""
        return self.nodes == 1 or self.gpus_per_node % ranks == 0
