"""What each attention kernel costs: as `vlkernels doctor` measured it on the device, or else as it is assumed."""

from dataclasses import replace

import torch
from torch import Tensor

from vlkernels.ops import findings
from vlkernels.ops.attention.split import Prices
from vlkernels.ops.findings import Cost

ATOMIC = "triton_atomic"  # our five-product backward
PRODUCTS = {"forward": 2, "backward": 5}

# Forward and backward TFLOP/s of an H100 at head size 128. The libraries' follow published charts of FlashAttention-3,
# of SDPA on cuDNN, and of FlashAttention-2. Ours are no measurements: they are set just below the slowest library.
_ASSUMED_RATES = {
    "flash-attn 4": (680, 585),
    "flash-attn 3": (680, 585),
    "cudnn": (605, 515),
    "flash-attn 2": (335, 300),
    "torch": (335, 300),
    "triton": (300, 220),
    ATOMIC: (300, 250),
}
_ASSUMED_CALL_MS, _ASSUMED_PLAN_MS = 0.08, 150.0
# A plan lasts as long as the process. A step makes about 100 calls of each of its shapes, and rounding leaves so few
# shapes that a run of 1,000 steps meets each in about 20 of them.
_CALLS_PER_PLAN = 2000
_MERGE_BYTES, _BYTES_PER_SECOND = 10, 2.5e12  # moved for each value of a slice's result


def cost_of(name: str, direction: str, q: Tensor, label: str = "") -> Cost:
    measured = findings.load(q.device).costs.get(findings.case_name(q.dtype, q.shape[2], direction), {})
    if name in measured:
        return measured[name]
    before_hopper = q.is_cuda and torch.cuda.get_device_capability(q.device)[0] < 9  # there the libraries are alike
    rates = _ASSUMED_RATES["torch" if before_hopper and name in ("flash", "cudnn") else label or name]
    cost = Cost(rates[direction == "backward"], _ASSUMED_CALL_MS, _ASSUMED_PLAN_MS * (name == "cudnn"))
    return replace(cost, tflops=cost.tflops / 16) if q.element_size() == 4 else cost  # fp32 has no tensor cores


def prices_of(library: Cost, ours: Cost, direction: str, q: Tensor) -> Prices:
    values = q.shape[1] * q.shape[2]
    return Prices(
        pair=2e-12 * PRODUCTS[direction] * values * (1 / ours.tflops - 1 / library.tflops),
        row=values * _MERGE_BYTES / _BYTES_PER_SECOND,
        call=1e-3 * (library.call_ms + library.plan_ms / _CALLS_PER_PLAN),
        rounded=library.plan_ms > 0,
    )
