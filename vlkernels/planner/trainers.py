"""What the planner must know of each trainer, as the command that it prints sets that trainer up."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TrainerSpec:
    name: str  # as --trainer takes it
    title: str
    on_megatron: bool = False  # or on Transformers and FSDP2
    reference: bool = False  # whether a reference model runs on each sample
    always_old_pass: bool = False  # without vlkernels, also on a step that is on-policy
    all_logits: bool = False  # without vlkernels, also for the prompt
    caps_packs: bool = False  # whether it reads VLKERNELS_PACK_SAMPLES
    always_colocated: bool = False
    samples_itself: bool = False  # by `sample_group`, unless an engine is colocated
    freezes_tower: bool = True  # whether full tuning can leave the tower out

    # Under Megatron
    splits_tower: bool = False  # over TP
    holds_pixels: bool = False  # without vlkernels: those of a whole generation, on the GPU

    # Under FSDP2
    small_units: bool = False  # whether the tower's blocks and untied tables are gathered apart from the root
    reshards_head: bool = False  # after each of its calls
    fp32_adapters: bool = False
    fp32_reduction: bool = True  # of the gradients of full tuning
    adam_copies: int = 0  # of the trained shards, during the optimizer's step


_SWIFT = TrainerSpec("megatron", "ms-swift on Megatron", on_megatron=True, holds_pixels=True)
SWIFT = replace(_SWIFT, reference=True, always_old_pass=True, all_logits=True, caps_packs=True)
FSDP2 = TrainerSpec("fsdp2", "Your own loop on FSDP2", always_old_pass=True)
_TRL = TrainerSpec("trl", "TRL on FSDP2", samples_itself=True)
TRL = replace(_TRL, small_units=True, fp32_adapters=True, fp32_reduction=False)
_VERL = replace(FSDP2, name="verl", title="verl on FSDP2", all_logits=True, caps_packs=True, always_colocated=True)
VERL = replace(_VERL, freezes_tower=False, small_units=True, reshards_head=True, adam_copies=1)
VERL_MEGATRON = replace(_VERL, name="verl-megatron", title="verl on Megatron", on_megatron=True, splits_tower=True)

TRAINERS = {trainer.name: trainer for trainer in (SWIFT, TRL, VERL, VERL_MEGATRON, FSDP2)}
