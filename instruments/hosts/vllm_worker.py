"""A vLLM worker for the official CUDA wheel on a CPU, with PyTorch standing in for the compiled ops that it lacks.

It runs vLLM's FlashAttention back end, so the cache, the block tables and the metadata are those of a GPU. It never
imports the plugin: that has to arrive through its entry point.
"""

from collections import defaultdict
from itertools import pairwise

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import _resolve_layer_name
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.cpu_worker import CPUWorker

from vlkernels.ops.decode import kernel as decode_kernel
from vlkernels.ops.delta_net import naive


def map_slots(query_starts, positions, table, slots, page_size):
    requests = torch.repeat_interleave(query_starts.diff().long())
    page, slot = positions[: len(requests)] // page_size, positions[: len(requests)] % page_size
    slots[: len(requests)] = table[requests, page] * page_size + slot


def write_cache(key, value, key_cache, value_cache, slots, *_):
    (tokens,) = torch.where(slots >= 0)
    place = slots[tokens] // key_cache.shape[1], slots[tokens] % key_cache.shape[1]
    key_cache[place], value_cache[place] = key[tokens], value[tokens]


def paged_attention(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **_):
    for (start, stop), length, pages in zip(
        pairwise(cu_seqlens_q.tolist()), seqused_k.tolist(), block_table, strict=True
    ):
        used = pages[: -(-length // k.shape[1])]
        rows = q[start:stop], k[used].flatten(0, 1)[:length], v[used].flatten(0, 1)[:length]
        out[start:stop] = scaled_dot_product_attention(
            *(x.transpose(0, 1)[None] for x in rows),
            causal_lower_right(stop - start, length),
            scale=softmax_scale,
            enable_gqa=True,
        )[0].transpose(0, 1)


def run_experts(output, hidden, gate_up, down, _bias, _down_bias, weights, experts, *_):
    output.zero_()
    for expert in range(len(down)):
        rows, choice = torch.where(experts == expert)
        gate, up = (hidden[rows] @ gate_up[expert].T).chunk(2, dim=1)
        output.index_add_(0, rows, weights[rows, choice, None] * ((silu(gate) * up) @ down[expert].T))


def delta_net(qkv, b, a, out, name):
    """On the slots that vLLM's own metadata names, in the pages that the layer shares with attention."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    batch, (rows, matrices) = context.attn_metadata[layer.prefix], layer.kv_cache
    rows, lengths = rows.mT if is_conv_state_dim_first() else rows, batch.non_spec_query_start_loc.diff().tolist()
    slots, tokens = batch.non_spec_state_indices_tensor[: len(lengths)].long(), sum(lengths)
    history, state = rows[slots], matrices[slots].mT.contiguous()
    if batch.has_initial_state is not None:
        history[~batch.has_initial_state], state[~batch.has_initial_state] = 0, 0
    mixed = naive.convolve(qkv[:tokens], layer.conv1d.weight.squeeze(1), history, lengths)
    q, k, v = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=1)
    q, k, v = (
        x.unflatten(1, (-1, dim)) for x, dim in ((q, layer.head_k_dim), (k, layer.head_k_dim), (v, layer.head_v_dim))
    )
    g = -layer.A_log.exp() * softplus(a[:tokens] + layer.dt_bias)
    out[:tokens], state = naive.delta_rule(q, k, v, g, b[:tokens].sigmoid(), state, lengths)
    matrices[slots] = state.mT
    for slot, old, new in zip(slots, history, qkv[:tokens].split(lengths), strict=True):
        rows[slot] = torch.cat([old, new])[-len(old) :]


def draw(logits, seeds):
    generator = torch.Generator().manual_seed(int(seeds[0]))
    return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]


def install_stand_ins():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
    torch.ops._C.fused_gumbel_argmax = draw
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
    cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
    cpu_moe.cpu_fused_moe = run_experts
    gdn_attention.register_cpu_gdn_attention_ops = lambda: None
    torch.ops.vllm.cpu_gdn_attention_core = delta_net
    flash_attn.get_flash_attn_version = lambda **_: 2
    flash_attn.reshape_and_cache_flash = write_cache
    flash_attn.flash_attn_varlen_func = paged_attention
    # The CPU platform would ignore the user's choice.
    type(current_platform).get_attn_backend_cls = classmethod(
        lambda _, chosen, *args, **kwargs: (chosen or AttentionBackendEnum.FLASH_ATTN).get_path()
    )


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        install_stand_ins()
        super().__init__(*args, **kwargs)

    def watch(self):
        """From now on, note the patches of each tower call, and what each launch of the decode kernel is given."""
        self._seen = defaultdict(list)
        embedding, decode = self.model_runner.get_model().visual.patch_embed.proj, decode_kernel.decode
        embedding.register_forward_pre_hook(lambda _, args: self._seen["patches"].append(len(args[0])))

        def watched(*arguments):
            tasks, parts = arguments[6:8]
            self._seen["tasks"].append([task for task in tasks.tolist() if task[0] < task[1]])
            self._seen["addresses"].append((tasks.data_ptr(), parts.data_ptr()))
            layers = get_forward_context().attn_metadata.values()
            self._seen["mixed"].append(any(getattr(metadata, "prefills", False) for metadata in layers))
            decode(*arguments)

        decode_kernel.decode = watched

    @torch.inference_mode()
    def profile_memory(self):
        """What a GPU worker runs at start-up."""
        self.model_runner.profile_run()

    def seen(self):
        """What has been noted since the last call."""
        seen, self._seen = self._seen, defaultdict(list)
        return {name: seen[name] for name in ("patches", "tasks", "addresses", "mixed")}
