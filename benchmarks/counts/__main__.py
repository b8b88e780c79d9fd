"""FLOPs issued and bytes moved on the reference workload. Run: python -m benchmarks.counts"""

import vlkernels as vlk
from instruments.counts import attention_flops_issued, block_bytes, decode_bytes
from instruments.reference_workload import COMPLETION_TOKENS, GRID, GROUP
from vlkernels.layout.mask import spans_of
from vlkernels.layout.spans import visible_pairs


def main() -> None:
    decoder = vlk.Mask.shared_prefix([(42_610, [COMPLETION_TOKENS] * GROUP)])
    for name, mask, dim in (("decoder", decoder, 128), ("tower", vlk.Mask.bidirectional([GRID[0] * GRID[1]] * 90), 72)):
        ratio = attention_flops_issued(mask, dim) / (4 * dim * visible_pairs(spans_of(mask)))
        print(f"Attention FLOPs issued over needed, {name} forward: {ratio:.3f}")
    stock, patched = block_bytes(patched=False), block_bytes(patched=True)
    print(f"Bytes moved by a tower block: {patched >> 20} MiB, stock {stock >> 20} MiB ({patched / stock:.3f})")
    for new_tokens in (1, COMPLETION_TOKENS):
        shared, separate, parts = (size / 2**20 for size in decode_bytes(new_tokens))
        print(
            f"KV loaded by a layer at token {new_tokens}: {shared:.0f} MiB, separately {separate:,.0f} MiB "
            f"(1/{separate / shared:.1f}; 1/{separate / (shared + parts):.1f} with {parts:.0f} MiB of partial results)"
        )


if __name__ == "__main__":
    main()
