"""The name under which a prompt that the first release pickled holds its pixels."""

from vlkernels.packing.frames import Frames

__all__ = ["Frames"]
