"""Putting the adapter into one of slime's training actors.

Ray has wrapped the actor's methods by now, so only the functions that they look up in their modules are replaced.
Its hooks for the model and the loss would each cost the user another flag, and it has none for batches.
"""

import logging
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from transformers import AutoConfig

from vlkernels.backends.megatron.advice import reasons_not_to_pack
from vlkernels.backends.megatron.bridge import patch_provider
from vlkernels.backends.megatron.slime_models import adopt_native
from vlkernels.backends.selection import backend_of
from vlkernels.distributed.communicator import Communicator
from vlkernels.frameworks import environment
from vlkernels.frameworks.hooks import SLIME_ACTOR_HOOKS
from vlkernels.frameworks.requirements import SLIME
from vlkernels.frameworks.wrapping import Function, around
from vlkernels.integrations.slime import exchange
from vlkernels.integrations.slime.flags import unsupported_flags
from vlkernels.layout.rules import DEFAULT_CHUNK_PATCHES
from vlkernels.models import architecture_of, megatron_refusal
from vlkernels.training.balancing import PackLimits
from vlkernels.training.cutting import cut_packs
from vlkernels.training.dispatching import micro_batches_by_group, rows_by_key
from vlkernels.training.encoded_frames import EncodedFrames
from vlkernels.training.log import SharingLog
from vlkernels.training.on_policy import needs_old_pass

if TYPE_CHECKING:
    from slime.backends.megatron_utils.data import DataIterator

_logger = logging.getLogger("vlkernels")
_READ_OLD_LOGPROBS = (
    "custom_advantage_function_path",
    "get_mismatch_metrics",
    "keep_old_actor",
    "kl_coef",
    "log_correct_samples",
    "rollout_data_postprocess_path",
    "use_opd",
    "use_rollout_entropy",
)
# A user's functions may weigh a row by the others that they see: those of its micro-batch, or all of its rank's.
_SEE_A_MICRO_BATCH = ("custom_pg_loss_reducer_function_path", "custom_tis_function_path")
_SEE_A_RANK = ("custom_advantage_function_path", "rollout_data_postprocess_path")
_KEEP_GROUPS = (
    "make --global-batch-size a multiple of --n-samples-per-prompt, with at least one group for each data-parallel "
    "rank, or raise --context-parallel-size"
)


def install(args: Namespace) -> None:
    SLIME.check(*SLIME_ACTOR_HOOKS)
    from slime.backends.megatron_utils import actor, loss, model, model_provider

    from vlkernels.integrations.slime import step

    if flags := list(unsupported_flags(args, hasattr(loss, "ROLLOUT_TOP_P_TOKEN_KEYS"))):
        raise ValueError(
            f"vlkernels does not support {'; '.join(flags)}. Change that, or drop --custom-megatron-init-path"
        )
    if loss.get_log_probs_and_entropy is step.get_log_probs_and_entropy:
        return
    adapter = _Adapter(args)
    args.qkv_format = "thd"  # a pack has no padding, so slime must not cut a row's values for CP as if it had
    around(model_provider, "_get_model_provider_func")(adapter.provider)
    around(model, "get_model")(adapter.get_model)
    around(actor, "process_rollout_data")(adapter.process_rollout_data)
    around(actor, "forward_only")(adapter.forward_only)
    model.get_batch = adapter.get_batch
    model.loss_function = partial(step.loss_function, model.loss_function, adapter.averages_micro_batches)
    actor.get_log_probs_and_entropy = loss.get_log_probs_and_entropy = step.get_log_probs_and_entropy


class _Adapter:
    """Holds what the replaced functions share, for the life of one actor."""

    def __init__(self, args: Namespace) -> None:
        self._args, self._frames = args, EncodedFrames()
        self._model: Any = None
        self._limits = PackLimits(stages=args.pipeline_model_parallel_size)  # later those of the last packs
        self._chunk, self._max_sequences = environment.vision_chunk(), environment.pack_samples()
        self._config = config = AutoConfig.from_pretrained(args.hf_checkpoint, trust_remote_code=True)
        if refusal := megatron_refusal(config):
            raise ValueError(f"a pack cannot run under slime: {refusal}")
        self._is_padded = getattr(args, "qkv_format", None) == "bshd"
        self._by_bridge = getattr(args, "megatron_to_hf_mode", None) == "bridge"
        self._has_tower = architecture_of(config).geometry is not None
        if self._has_tower and not (self._by_bridge or args.spec or args.custom_model_provider_path):
            raise ValueError(
                f"slime builds {config.model_type}'s tower only from a --spec or through Megatron-Bridge, which it "
                "dropped after v0.3.0; name the model's spec, or use that release with --megatron-to-hf-mode bridge"
            )
        self._log = SharingLog.to_logger("slime", _KEEP_GROUPS, _logger, speaks=dist.get_rank() == 0)
        # slime does not pass this flag on to Bridge's model, so Megatron averages each micro-batch's tokens apart.
        has_provider = self._by_bridge and not args.custom_model_provider_path
        self.averages_micro_batches = has_provider and args.calculate_per_token_loss
        self._pinned_by = [name for name in _SEE_A_RANK if getattr(args, name, None)]
        if self._pinned_by and args.data_parallel_size > 1 and dist.get_rank() == 0:
            _logger.warning(
                "vlkernels: a rank shares only among the rows that slime gives it, because the function of "
                f"--{self._pinned_by[0].replace('_', '-')} may depend on which rows a rank has"
            )

    def provider(self, stock: Function, args: Namespace, role: str = "actor") -> Any:
        provide = stock(args, role)
        if not self._by_bridge or args.custom_model_provider_path:
            return provide
        provider = patch_provider(provide.__self__, self._chunk)
        # slime passes neither flag on. Bridge's Qwen3-VL needs the first under CP, and slime's scaling allows for it.
        if self._has_tower and args.context_parallel_size > 1:
            provider.calculate_per_token_loss, provider.moe_aux_loss_coeff = True, args.moe_aux_loss_coeff
        return provider.provide

    def get_model(self, stock: Function, *args: object, **kwargs: object) -> Any:
        from megatron.core.utils import unwrap_model

        chunks = stock(*args, **kwargs)
        bare = unwrap_model(chunks[0])
        if reasons := reasons_not_to_pack(vars(bare.config), joined=True):
            raise ValueError(f"a pack cannot run, because {' and '.join(reasons)}; change that, or drop vlkernels")
        if not hasattr(bare, "vlk_runner"):
            adopt_native(bare, self._config, self._chunk or DEFAULT_CHUNK_PATCHES)
        if self._is_padded and backend_of(chunks[0]).has_balance_loss:
            raise ValueError(
                "under --qkv-format bshd a MoE's balance loss or z-loss counts each sample's padding, and a pack has "
                "none; pass --qkv-format thd, or drop vlkernels"
            )
        self._model = chunks[0]
        return chunks

    def process_rollout_data(self, stock: Function, args: Namespace, *rest: object) -> dict[str, Any]:
        """Return slime's data for this actor, with whole groups for its rows and packs for its micro-batches."""
        from megatron.core import mpu

        from vlkernels.integrations.slime.step import PackIndexes

        self._frames.clear()
        data, architecture = stock(args, *rest), backend_of(self._model).architecture
        comm = Communicator(mpu.get_data_parallel_group(with_context_parallel=False))
        rows, keeps = exchange.take_rows(data, architecture, comm.rank), self._keeps_micro_batches()
        if not self._pinned_by:
            rows = exchange.exchange_rows(rows, comm, keeps, self._limits)
        ordered: list[exchange.Row] = []
        data["micro_batch_indices"], data["num_microbatches"] = [], []
        for step in range(len(data["global_batch_sizes"])):
            mine = [row for row in rows if row.step == step]
            samples = exchange.read_rows(mine, architecture)
            batches = rows_by_key([row.micro_batch for row in mine]) if keeps else _micro_batches(args, mine)
            plan = cut_packs(self._model, samples, batches, most_samples=self._max_sequences, sums_rows=not keeps)
            self._limits = plan.limits
            self._log.note(plan, args.n_samples_per_prompt)
            data["num_microbatches"].append(len(plan.packs))
            for pack in plan.packs:
                indexes = range(len(ordered), len(ordered) + len(pack.rows))
                data["micro_batch_indices"].append(PackIndexes(indexes, pack))
                ordered += [mine[row] for row in pack.rows]
        exchange.put_rows(data, ordered)
        return data

    def _keeps_micro_batches(self) -> bool:
        """Tell whether a row's weight may depend on its micro-batch. slime's own losses are sums over rows."""
        is_custom = any(getattr(self._args, name, None) for name in _SEE_A_MICRO_BATCH)
        return is_custom or self.averages_micro_batches or backend_of(self._model).has_balance_loss

    def get_batch(self, iterator: "DataIterator", keys: Sequence[str], *_: object) -> dict[str, Any]:
        from vlkernels.integrations.slime import step

        with self._frames.serving(self._model):
            return step.get_batch(self._args, self._model, iterator, keys)

    def forward_only(
        self,
        stock: Function,
        read: Function,
        args: Namespace,
        chunks: object,
        iterators: list["DataIterator"],
        counts: list[int],
        **options: object,
    ) -> dict[str, Any]:
        """Skip the old policy's pass on an on-policy step of GSPO. For other estimators slime does that itself."""
        is_old = args.advantage_estimator == "gspo" and not options.get("store_prefix")
        read_early = any(getattr(args, name) for name in _READ_OLD_LOGPROBS)
        can_size = "rollout_log_probs" in iterators[0].rollout_data  # the advantages take their shape from these
        if is_old and can_size and not needs_old_pass(self._model, len(counts), read_early):
            return {}
        return stock(read, args, chunks, iterators, counts, **options)


def _micro_batches(args: Namespace, rows: list[exchange.Row]) -> list[list[int]]:
    groups = [row.group for row in rows]
    if args.use_dynamic_batch_size:
        max_tokens = args.max_tokens_per_gpu * args.context_parallel_size
        return micro_batches_by_group(groups, [row.length for row in rows], max_tokens)
    return micro_batches_by_group(groups, [1] * len(rows), args.micro_batch_size)
