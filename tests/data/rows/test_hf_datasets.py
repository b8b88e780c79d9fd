"""Rows that come through the `datasets` library, whose videos are never opened by it."""

import json
import pickle
import zipfile

import pytest
from PIL import Image

from tests.data.rows.test_reader import assert_shows, user
from tests.support.models import processor
from tests.support.public_rows import SHAPES, write_clip, write_dataset, write_lines
from vlkernels.data.rows import MediaError, RowReader, load_splits

datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


def examples(dataset):
    reader = RowReader(None, processor())
    dataset = reader.undecoded(dataset)
    assert reader.check(dataset) == []
    return [reader.read(row) for row in dataset]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_data_file_or_its_folder(shape, streaming, tmp_path):
    file = write_dataset(shape, tmp_path)
    for name in (file, tmp_path):
        dataset = pickle.loads(pickle.dumps(load_splits(name, streaming=streaming)["train"]))
        assert isinstance(dataset, datasets.IterableDataset if streaming else datasets.Dataset)
        names = [example.names for example in examples(dataset)]
        assert len(names) == 4 and names[1] == [str(tmp_path / "clips/1.mp4")]


def test_rows_of_different_types_keep_their_values(tmp_path):
    rows = [{"prompt": "Why?", "solution": "1.0"}, {"prompt": user("How?"), "solution": [1, 2], "hint": True}]
    dataset = load_splits(write_lines(tmp_path / "a.jsonl", rows))["train"]
    assert [{key: row[key] for key in rows[1]} for row in dataset] == [rows[0] | {"hint": None}, rows[1]]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_zip_of_clips_and_their_metadata(streaming, tmp_path):
    clip, folder = write_clip(tmp_path / "a.mp4"), tmp_path / "set"
    folder.mkdir()
    with zipfile.ZipFile(folder / "train.zip", "w") as archive:
        archive.write(clip, "a.mp4")
        archive.writestr("metadata.jsonl", json.dumps({"file_name": "a.mp4", "prompt": "Why?"}))
    for splits in (
        datasets.load_dataset(str(folder), streaming=streaming),
        load_splits(folder, streaming=streaming),
        load_splits(folder / "train.zip", streaming=streaming),
    ):
        assert_shows(*examples(splits["train"]), user({"video": clip}, "Why?"))


@pytest.mark.parametrize("column", ["file_name", "clip_file_name"])
def test_a_stream_that_has_been_mapped(column, tmp_path):
    clip = write_clip(tmp_path / "a.mp4")
    write_lines(tmp_path / "metadata.jsonl", [{column: "a.mp4", "ask": "Why?"}])
    stream = datasets.load_dataset(str(tmp_path), streaming=True)["train"]
    mapped = stream.map(lambda row: {"prompt": row["ask"]}).filter(bool).shuffle(seed=0).map(dict)
    assert_shows(*examples(mapped), user({"video": clip}, "Why?"))
    assert all(getattr(feature, "decode", True) for feature in stream.features.values())


def test_rewards_get_images_and_a_broken_one_is_a_media_error(tmp_path):
    Image.new("L", (64, 64), 7).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_bytes(b"\x89PNG")
    features = datasets.Features(prompt=datasets.Value("string"), images=datasets.List(datasets.Image()))
    columns = {"prompt": ["Why?"] * 2, "images": [[str(tmp_path / name)] for name in ("a.png", "b.png")]}
    good, broken = examples(dataset := datasets.Dataset.from_dict(columns, features))
    assert good.columns()["images"][0].tobytes() == dataset[0]["images"][0].tobytes()
    with pytest.raises(MediaError, match=r"b\.png"):
        broken.columns()


def test_an_empty_row_that_datasets_kept(tmp_path):
    write_clip(tmp_path / "a.mp4")
    (tmp_path / "metadata.csv").write_text("file_name,prompt\na.mp4,Why?\n,\n")
    kept = datasets.Dataset.from_dict({"video": [str(tmp_path / "a.mp4"), None], "prompt": ["Why?", None]})
    with pytest.raises(ValueError, match=r"row 1 .*prompt is empty"):
        examples(kept.cast_column("video", datasets.Video()))
    assert len(examples(load_splits(tmp_path)["train"])) == 1
