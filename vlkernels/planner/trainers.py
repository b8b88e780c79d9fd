"""What the planner must know of each trainer, as the command that it prints sets that trainer up."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TrainerSpec:
    name: str  # as --trainer takes it
    title: str
    on_megatron: bool = False  # or on Transformers
    beta: float = 0.0  # its default coefficient of the KL term
    always_old_pass: bool = False  # without vlkernels, also on a step that is on-policy
    all_logits: bool = False  # without vlkernels, also for the prompt
    caps_packs: bool = False  # whether it reads VLKERNELS_PACK_SAMPLES
    always_colocated: bool = False
    offloads: bool = True  # whether its command has a flag for that
    samples_itself: bool = False  # by `sample_groups`, or without vlkernels `generate`, unless an engine is colocated
    keeps_prompts: bool = False  # whether that sampling and the update can share one pass over the prompts
    shares_videos: bool = False  # whether it draws a video's questions together
    shuffles_samples: bool = False  # of a generation, so that each of its steps has a part of every group
    decodes_ahead: bool = False  # the next generation's videos, during this one
    decodes_on_each_rank: bool = False  # all the videos of its data-parallel replica
    freezes_tower: bool = True  # whether full tuning can leave the tower out

    # Under Megatron
    splits_tower: bool = False  # over TP
    holds_pixels: bool = False  # without vlkernels: those of a whole generation, on the GPU

    # Under Transformers
    has_cp: bool = True
    offers_ddp: bool = False  # beside FSDP2
    fsdp_checkpoints: bool = False  # whether under FSDP2 it wraps every layer in a checkpoint of its own
    offloads_reference: bool = False  # to CPU memory, between its passes
    small_units: bool = False  # whether the tower's blocks and untied tables are gathered apart from the root
    reshards_head: bool = False  # after each of its calls
    fp32_adapters: bool = False
    fp32_reduction: bool = True  # of the gradients of full tuning
    adam_copies: int = 0  # of the trained shards, during the optimizer's step


_SWIFT = TrainerSpec("megatron", "ms-swift on Megatron", beta=0.04, always_old_pass=True, caps_packs=True)
SWIFT = replace(_SWIFT, on_megatron=True, all_logits=True, holds_pixels=True, decodes_on_each_rank=True)
_SWIFT_RLHF = replace(_SWIFT, name="swift-rlhf", title="ms-swift on Transformers", has_cp=False, offers_ddp=True)
SWIFT_RLHF = replace(
    _SWIFT_RLHF, offloads=False, fsdp_checkpoints=True, small_units=True, fp32_adapters=True, fp32_reduction=False
)

FSDP2 = TrainerSpec("fsdp2", "Your own loop on FSDP2", always_old_pass=True, samples_itself=True, shares_videos=True)
TRL = TrainerSpec(
    "trl",
    "TRL",
    samples_itself=True,
    keeps_prompts=True,
    shares_videos=True,
    shuffles_samples=True,
    decodes_ahead=True,
    offers_ddp=True,
    small_units=True,
    fp32_adapters=True,
    fp32_reduction=False,
)

_VERL = TrainerSpec(
    "verl", "verl on FSDP2", always_old_pass=True, all_logits=True, caps_packs=True, always_colocated=True
)
VERL = replace(_VERL, freezes_tower=False, offloads_reference=True, small_units=True, reshards_head=True, adam_copies=1)
VERL_MEGATRON = replace(_VERL, name="verl-megatron", title="verl on Megatron", on_megatron=True, splits_tower=True)

TRAINERS = {trainer.name: trainer for trainer in (SWIFT, SWIFT_RLHF, TRL, VERL, VERL_MEGATRON, FSDP2)}
