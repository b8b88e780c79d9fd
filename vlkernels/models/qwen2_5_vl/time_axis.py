"""The positions of a video's frame pairs, read off the installed Transformers, since its releases differ in them.

Some round a pair's seconds down to a whole number, and some let the text after a video start before its last pair.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from torch._subclasses.fake_tensor import unset_fake_temporarily

from vlkernels.layout.spans import Ints
from vlkernels.packing.architecture import PairSeconds, VideoTimes
from vlkernels.packing.clips import as_given

_TEXT, _VIDEO = 0, 2  # in mm_token_type_ids


@dataclass(frozen=True)
class StockTimeAxis:
    """This is a `TimeAxis`."""

    tokens_per_second: int

    def times(self, pairs: int, seconds: PairSeconds) -> VideoTimes:
        times, _, _ = self._stock_positions(0, pairs, 1, seconds)
        later_times, rows, _ = self._stock_positions(1, 2, 2, seconds)
        return VideoTimes(times[:-1], int(later_times[0] - times[0]), int(times[-1]), bool(rows[0] != rows[1]))

    def _stock_positions(self, start: int, pairs: int, rows: int, seconds: PairSeconds) -> Ints:
        """Return the [3, tokens] positions of a video of one column, after `start` words, and of the next word."""
        model = object.__new__(transformers.Qwen2_5_VLModel)  # its positions need the config, and no weights
        vision = SimpleNamespace(spatial_merge_size=1, tokens_per_second=self.tokens_per_second)
        vars(model)["config"] = SimpleNamespace(vision_config=vision)
        with unset_fake_temporarily(), torch.device("cpu"):
            types = torch.tensor([[_TEXT] * start + [_VIDEO] * pairs * rows + [_TEXT]])
            positions, _ = model.get_rope_index(
                torch.zeros_like(types),
                mm_token_type_ids=types,
                video_grid_thw=torch.tensor([[pairs, rows, 1]]),
                second_per_grid_ts=[as_given(seconds)],
            )
            return positions[:, 0, start:].numpy()

    def engine_difference(self) -> str | None:
        pairs, seconds = 8, 1.5
        ours, theirs = self.times(pairs, PairSeconds(seconds)), np.arange(pairs) * seconds * self.tokens_per_second
        if ours.pairs.tolist() == theirs.astype(int).tolist() and ours.length == ours.pairs[-1] + 1:
            return None
        return (
            f"transformers {transformers.__version__} gives Qwen2.5-VL's videos other positions than vLLM and SGLang "
            "do, so their samples are off-policy; upgrade to transformers 5.27, or pass the engine's as position_ids"
        )
