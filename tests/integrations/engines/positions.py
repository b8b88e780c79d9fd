"""Qwen2.5-VL's positions as vLLM and SGLang have them, which only some releases of Transformers do."""

from itertools import groupby

import torch


def engine_positions(model, prompt):
    """Return [3, 1, tokens]. A frame pair's first axis is its time, and text goes on from the largest position."""
    vision, parts, start = model.config.vision_config, [], 0
    grids = {1: iter(prompt.get("image_grid_thw", ())), 2: iter(prompt.get("video_grid_thw", ()))}
    seconds = iter(prompt.get("second_per_grid_ts", ()))
    for kind, run in groupby(prompt["mm_token_type_ids"][0].tolist()):
        if kind:
            pairs, rows, columns = next(grids[kind]).tolist()
            times = torch.arange(pairs) * (float(next(seconds)) * vision.tokens_per_second if kind == 2 else 0)
            part = torch.cartesian_prod(times.long(), torch.arange(rows // 2), torch.arange(columns // 2)).T
        else:
            part = torch.arange(len(list(run))).expand(3, -1)
        parts.append(start + part)
        start += int(part.max()) + 1
    return torch.cat(parts, dim=1)[:, None]
