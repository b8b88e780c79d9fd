"""Keeping `datasets` from opening a row's videos and images, which needs torchcodec and fails on a broken file."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy, deepcopy
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datasets import Dataset, Features, Image, IterableDataset, Video


def undecoded(dataset: Dataset | IterableDataset) -> tuple[Dataset | IterableDataset, dict[str, Video | Image]]:
    """Return a copy whose rows give files, and the original feature of each column of type Video or Image."""
    typed: dict[str, Video | Image] = {}

    def without_decoding(features: Features, kinds: tuple[str, ...]) -> Features:
        typed.update({name: feature for name, feature in _media_features(features) if name not in typed})
        features = deepcopy(features)
        for _, feature in _media_features(features):
            feature.decode = feature.decode and feature._type not in kinds
        return features

    dataset = copy(dataset)
    dataset._info = dataset.info.copy()
    is_transformed = getattr(dataset, "_format_type", None) == "custom"
    if dataset.info.features:  # a user's function may need its images open
        dataset.info.features = without_decoding(
            dataset.info.features, ("Video",) if is_transformed else ("Video", "Image")
        )
    # A stream that has been mapped decodes in an inner step, which no public call reaches.
    outer, link = dataset, "_ex_iterable"
    steps = [(outer, link)] if hasattr(outer, link) else []
    for outer, link in steps:
        inner = getattr(outer, link)
        copies = [copy(step) for step in (inner if isinstance(inner, list) else [inner])]
        setattr(outer, link, copies if isinstance(inner, list) else copies[0])
        for step in copies:
            if getattr(step, "_features", None):
                step._features = without_decoding(step._features, ("Video",))
            steps += [(step, name) for name in ("ex_iterable", "ex_iterables") if name in vars(step)]
    return dataset, typed


def _media_features(features: Features) -> Iterator[tuple[str, Video | Image]]:
    for name, feature in features.items():
        while hasattr(feature, "feature"):  # a list
            feature = feature.feature
        if getattr(feature, "_type", None) in ("Video", "Image"):
            yield name, feature
