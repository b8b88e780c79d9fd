"""Datasets as people write them: from a folder, a data file or the Hub to one conversation for each row."""

from vlkernels.data.options import RowOptions
from vlkernels.data.rows.names import place_of
from vlkernels.data.rows.reader import Example, RowReader
from vlkernels.data.rows.splits import load_splits, read_splits
from vlkernels.data.rows.turns import has_media
from vlkernels.data.video.sources import MediaError

__all__ = ["Example", "MediaError", "RowOptions", "RowReader", "has_media", "load_splits", "place_of", "read_splits"]
