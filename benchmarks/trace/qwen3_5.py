"""An update at Qwen3.5-9B's sizes, alone and on 8 ranks. Run: python -m benchmarks.trace.qwen3_5"""

import sys
from typing import Any

import transformers

from benchmarks.trace.tables import header, row
from instruments.reference_workload import LORA_RANK, config_8b, random_model
from instruments.traces import GIB, trace_update
from vlkernels.backends.transformers.demo_models import with_checkpointing, with_lora

RANKS, MOST_IMBALANCE = 8, 1.1


def config_9b() -> Any:
    """Transformers' default sizes are the 9B's. The placeholders keep the reference workload's ids."""
    marks = {name: value for name, value in vars(config_8b()).items() if name.endswith("_token_id")}
    return transformers.Qwen3_5Config(vision_config={"out_hidden_size": 4096}, **marks)


def main() -> None:
    model = with_lora(with_checkpointing(random_model(config_9b(), "meta")), LORA_RANK).train()
    alone, ranks = trace_update(model, 180), [trace_update(model, 180, rank, RANKS) for rank in range(RANKS)]
    header("Ranks", "Busiest rank (TFLOP)", "Over the mean", "Peak (GiB)", "Sent (GiB)")
    for meters in ([alone], ranks):
        flops = [meter.flops for meter in meters]
        imbalance = max(flops) * len(flops) / sum(flops)
        peak, sent = (max(getattr(meter, name) for meter in meters) / GIB for name in ("peak", "sent"))
        row(len(meters), max(flops) / 1e12, f"{imbalance:.3f}", peak, sent)
    # Against the work of one device too, since work that every rank repeated would raise the mean with it.
    if max(imbalance, max(flops) * RANKS / alone.flops) > MOST_IMBALANCE:
        sys.exit(f"the busiest rank does more than {MOST_IMBALANCE} times its share")


if __name__ == "__main__":
    main()
