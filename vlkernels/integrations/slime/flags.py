"""slime's flags that packs do not support."""

from argparse import Namespace
from collections.abc import Iterator

_MUST_BE_OFF = ("allgather_cp", "enable_mtp_training", "use_routing_replay", "use_rollout_routing_replay")


def unsupported_flags(args: Namespace, replays_top_p: bool) -> Iterator[str]:
    """Name those that are set, apart from Megatron's own. `replays_top_p` if this release normalises in the nucleus."""
    yield from (f"--{name.replace('_', '-')}" for name in _MUST_BE_OFF if getattr(args, name, False))
    if args.use_critic:
        yield f"--advantage-estimator {args.advantage_estimator}, since a pack gives a critic no values"
    if args.loss_type not in ("policy_loss", "sft_loss"):
        yield f"--loss-type {args.loss_type}, since a pack gives log-probs and no logits"
    if replays_top_p and args.rollout_top_p != 1:
        yield f"--rollout-top-p {args.rollout_top_p}, since a pack normalises over the whole vocabulary"
    if getattr(args, "qkv_format", "thd") == "bshd" and args.normalize_advantages and args.context_parallel_size > 1:
        yield "--normalize-advantages with --qkv-format bshd under CP, where slime's result depends on its padding"
