"""Data files as people and their spreadsheets save them."""

import json

import pytest

from tests.support.public_rows import write_lines
from vlkernels.data.rows import read_splits

CSV = 'file_name,prompt,solution,video_end\na.mp4,"What moves, and why?",007,1.5\nb b.mp4,Où?,NA,\n'
ROWS = [
    {"video": {"bytes": None, "path": "a.mp4"}, "prompt": "What moves, and why?", "solution": "007", "video_end": 1.5},
    {"video": {"bytes": None, "path": "b b.mp4"}, "prompt": "Où?", "solution": "NA", "video_end": None},
]
LINES = [json.dumps({"file_name": row["video"]["path"], **{k: row[k] for k in list(row)[1:]}}) for row in ROWS]


def rows_in(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    rows = read_splits(folder)["train"]
    return [{key: value for key, value in row.items() if not key.startswith("data_")} for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.replace(",", ";").replace("moves;", "moves,"),
        CSV.replace(",", "\t").replace("moves\t", "moves,").replace('"', ""),
        CSV.replace(",", ", ").replace("moves, ", "moves,"),
        CSV.replace("file_name,prompt,solution,video_end", " File Name ,PROMPT,Solution,Video-End"),
        "\n,,,\n" + CSV.replace("\n", "\n\n,,,\n"),
        CSV.replace("\n", ",,\n"),
        CSV.replace("NA,\n", "NA"),
        "sep=;\n" + CSV.replace(",", ";").replace("moves;", "moves,"),
    ],
    ids=[
        "plain",
        "Excel",
        "CR",
        "semicolons",
        "tabs",
        "spaces",
        "header",
        "empty rows",
        "empty columns",
        "short",
        "sep",
    ],
)
def test_a_table(text, tmp_path):
    assert rows_in(tmp_path, "metadata.csv", text) == ROWS


@pytest.mark.parametrize("name", ["metadata.jsonl", "train.jsonl", "train.json"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n{}\r\n".join(LINES),
        "\n".join(LINES).replace('"prompt"', '"Prompt "').replace("file_name", "fileName"),
        json.dumps(list(map(json.loads, LINES)), indent=2),
    ],
    ids=["plain", "Windows and empty rows", "keys", "one list"],
)
def test_json(name, text, tmp_path):
    assert rows_in(tmp_path, name, text) == ROWS


def test_a_tables_numbers_and_lists(tmp_path):
    text = 'prompt,solution,options,mixed\n1,2,"[\'A. x\', \'B. y\']",3\n4,0.5,"[""A""]","[0, 1)"\n'
    assert rows_in(tmp_path, "a.csv", text) == [
        {"prompt": "1", "solution": 2, "options": ["A. x", "B. y"], "mixed": "3"},
        {"prompt": "4", "solution": 0.5, "options": ["A"], "mixed": "[0, 1)"},
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metadata.csv", CSV.replace('"', ""), "line 2 has 5 cells, but the header has 4.*quote a text"),
        ("metadata.csv", "My clips\n" + CSV, r"line 2 has 4 cells.*\(My clips\); start the file with its header"),
        ("metadata.csv", CSV + 'c.mp4,"Why\n', "line 4 cannot be read.*close its quotes"),
        ("metadata.csv", CSV.replace("solution", "Prompt"), "line 1 has two columns named prompt"),
        ("metadata.csv", CSV.encode("cp1252"), "not UTF-8 text.*save it as UTF-8"),
        ("metadata.csv", "file_name,prompt\n", "holds no rows"),
        ("train.jsonl", f"{LINES[0]}\n\n{LINES[1][:-1]}\n", "line 3 is not JSON"),
        ("train.jsonl", f'{LINES[0]}\n"text"\n', "line 2 must be an object"),
        ("train.json", '[\n{"prompt": "a"},\n{prompt}]', "line 3 is not JSON"),
    ],
)
def test_a_message_names_the_cause_and_the_row(name, text, message, tmp_path):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        rows_in(tmp_path, name, text)


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        (["train/metadata.jsonl", "val/metadata.jsonl", "notes.json"], {"train": 1, "validation": 1}),
        (["a/metadata.jsonl", "b/metadata.jsonl", ".cache/metadata.jsonl"], {"train": 2}),
        (["train_0.jsonl", "train_1.jsonl", "my-test.jsonl", "contest.json"], {"train": 2, "test": 1}),
        (["data/part0.jsonl", "data/part1.jsonl"], {"train": 2}),
    ],
)
def test_a_folders_splits(files, wanted, tmp_path):
    for name in files:
        write_lines(tmp_path / name, [{"prompt": "Why?"}])
    assert {split: len(list(rows)) for split, rows in read_splits(tmp_path).items()} == wanted
