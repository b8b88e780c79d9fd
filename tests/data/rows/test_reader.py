"""Rows in the shapes that datasets and other trainers give them, against prompts that are written out."""

import pickle
import shutil
import tarfile

import pytest
import torch
import transformers
from PIL import Image

import vlkernels as vlk
from tests.support.models import processor
from tests.support.processors import PROCESSORS, text_tokenizer
from tests.support.public_rows import OPTIONS, QUESTION, SHAPES, rows_of, write_clip, write_dataset, write_lines
from vlkernels.data.rows import MediaError, RowOptions, RowReader, read_splits
from vlkernels.integrations.rewards import answer_reward


def user(*parts):
    return [{"role": "user", "content": [{"text": part} if isinstance(part, str) else part for part in parts]}]


def read(row, **options):
    return RowReader(RowOptions(**options), processor()).read(row)


def assert_shows(example, messages, using=None, **options):
    prompt, wanted = (vlk.chat_prompt(using or processor(), chat, **options) for chat in (example.chat, messages))
    assert prompt.keys() == wanted.keys()
    assert all(torch.equal(prompt[name], wanted[name]) for name in wanted)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_dataset("video_r1", folder := tmp_path_factory.mktemp("rows"))
    return folder


@pytest.fixture(scope="module")
def clips(folder):
    return [str(folder / f"clips/{number}.mp4") for number in range(2)]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_public_sets_rows(shape, folder):
    rows = list(read_splits(write_lines(folder / f"{shape}.jsonl", rows_of(shape)))["train"])
    text = "\n" * (shape == "llava_video") + "\n".join([QUESTION, *OPTIONS])
    for number, row in enumerate(rows):
        is_image = (shape, number) == ("video_r1", 3)
        kind, path = ("image", folder / "still.png") if is_image else ("video", folder / f"clips/{number}.mp4")
        example = read(row)
        assert_shows(example, user({kind: path}, text))
        columns = example.columns()
        assert example.names == columns["media"] == [str(path)]
        assert columns["prompt"][0]["role"] == "user"
        assert answer_reward(["A", "B"], [columns["solution"]] * 2) == [1, 0]


def test_marks_say_where_each_goes(clips, folder):
    image = str(folder / "still.png")
    row = {"prompt": "Before: <video> Then <image><video>?", "videos": clips, "images": [image]}
    wanted = user("Before: ", {"video": clips[0]}, " Then ", {"image": image}, {"video": clips[1]}, "?")
    assert_shows(read(row), wanted)
    smolvlm = PROCESSORS["smolvlm"]()  # whose own placeholders these marks are
    assert_shows(RowReader(None, smolvlm).read(row), wanted, smolvlm)


def test_a_mark_is_only_text_without_media_columns_or_from_the_assistant(clips):
    assert read({"prompt": "What is <video> in HTML?"}).chat == "What is <video> in HTML?"
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<video>"}, *user("So?")]
    assert read({"prompt": turns, "video": clips[0]}).chat[1]["content"] == [{"type": "text", "text": "<video>"}]


def test_roles_in_any_case_and_format():
    turns = [("SYSTEM", "Be brief."), ("Human", "Go."), ("function_call", '{"name": "go"}'), ("observation", "Done.")]
    example = read({"conversations": [{"From": role, "value": text} for role, text in [*turns, ("GPT", 4)]]})
    assert [message["role"] for message in example.chat] == ["system", "user", "assistant", "tool"]
    assert example.chat[2]["tool_calls"] == [{"type": "function", "function": {"name": "go"}}]
    assert example.answer == {"role": "assistant", "content": "4"} and example.columns()["solution"] == "4"


def test_a_question_with_its_system_turn_and_history():
    row = {"system": "Be brief.", "history": [["Hi", "Hello"]], "query": "Why?", "response": "So.", "reasoning": "Hm"}
    example = read(row, system_prompt="Unused.")
    assert [message["content"] for message in example.chat] == ["Be brief.", "Hi", "Hello", "Why?"]
    assert example.answer["content"] == "<think>Hm</think>\nSo."
    assert read({"prompt": "Why?"}, system_prompt="Think.").chat[0] == {"role": "system", "content": "Think."}


def test_a_prompt_column_is_taken_as_trl_takes_it():
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because"}]
    assert read({"prompt": turns, "options": OPTIONS, "system": "For the reward."}).chat == turns
    assert RowReader(None, text_tokenizer()).read({"prompt": "Why?"}).columns() == {"prompt": "Why?", "media": []}


def test_columns_that_are_named(clips):
    row = {"Q": QUESTION, "problem": "Not this.", "film": clips[0], "gold": {"text": "A"}, "answer": "B"}
    example = read(row, prompt_column="Q", solution_column="gold.text", media_columns=["film"])
    assert_shows(example, user({"video": clips[0]}, QUESTION))
    assert example.columns()["solution"] == "A"


def test_media_as_parts_frames_or_stored_files(clips, folder):
    still, keys = str(folder / "still.png"), {"fps": 4, "video_end": 1}
    for column, wanted in (
        ({"videos": [{"type": "video", "video": clips[0], "nframes": None, **keys}]}, {"video": clips[0], **keys}),
        ({"video": {"video": clips[0], **keys}}, {"video": clips[0], **keys}),
        ({"videos": clips[:1], "chat_template_kwargs": keys}, {"video": clips[0], **keys}),
        ({"video": clips[0], "video_end": float("nan"), "num_frames": 2}, {"video": clips[0]}),
        ({"video": clips[0], "nframes": "2", "video_end": "NaN"}, {"video": clips[0], "nframes": 2}),
        ({"videos": [[still] * 4]}, {"video": [still] * 4}),
        ({"videos": [still] * 4}, {"video": [still] * 4}),
        ({"videos": [{"video": [still] * 4, "sample_fps": 1}]}, {"video": [still] * 4, "sample_fps": 1}),
        ({"images": [{"image": still, "max_pixels": 1024}]}, {"image": still, "max_pixels": 1024}),
        ({"images": [{"bytes": (folder / "still.png").read_bytes(), "path": "gone.png"}]}, {"image": still}),
    ):
        assert_shows(read({"prompt": QUESTION} | column), user(wanted, QUESTION))


def test_where_a_relative_path_starts(clips, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    (row,) = read_splits(write_lines(tmp_path / "a.jsonl", [{"prompt": user({"video": "clips\\0.mp4"})}]))["train"]
    assert read(row).names == ["clips/0.mp4"]
    write_clip(tmp_path / "clips/0.mp4")
    assert read(row).names == [str(tmp_path / "clips/0.mp4")]
    assert read(row, media_root=folder).names == [clips[0]]
    with pytest.raises(ValueError, match="media_root must be a folder or an archive"):
        RowOptions(media_root="nowhere")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_clips_in_an_archive(kind, clips, folder, tmp_path):
    archive = shutil.make_archive(tmp_path / "media", kind, folder, "./clips")
    assert_shows(read({"prompt": "?", "video": "./clips/1.mp4"}, media_root=archive), user({"video": clips[1]}, "?"))
    reader = RowReader(RowOptions(media_root=archive), processor())
    rows = [{"prompt": "?", "video": f"clips/{name}.mp4"} for name in ("0", "9")]
    assert reader.check(rows, allow_missing=True) == [f"{archive}/clips/9.mp4"]


def test_every_missing_file_is_named(clips):
    reader = RowReader(None, processor())
    rows = [{"prompt": "?", "video": path} for path in ("a.mp4", clips[0], "a.mp4", ["b.png", "c.png"])]
    with pytest.raises(MediaError, match=r"3 of the dataset's 4 files are missing(.*\n)a.mp4\nb.png\nc.png"):
        reader.check(rows)
    assert reader.check(rows, allow_missing=True) == ["a.mp4", "b.png", "c.png"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": None, "video": None}, "its column prompt is empty"),
        ({"ask": "Why?"}, r"the columns are \['ask'\]; name its column in prompt_column"),
        ({"prompt": "<video><video>", "videos": ["a.mp4"]}, "2 video parts without data, but its row has 1"),
        ({"prompt": "<video>Why?", "video": None}, "1 video parts without data, but its row has 0"),
        ({"messages": [{"speaker": "me"}]}, "a turn must have role and content, or from and value"),
        ({"messages": [{"role": "assistant", "content": "A"}]}, "messages has no question"),
        ({"messages": [{"role": "user", "content": " "}], "video": "a.mp4"}, "messages has no question"),
        ({"prompt": [{"role": "user", "content": None}], "video": "a.mp4"}, "a user's turn has no content"),
        ({"prompt": "Why?", "video": "a.mp4", "video_end": "1,5"}, "video_end must hold a plain number.*'1,5'"),
        ({"prompt": "Why?", "videos": [{"video": "a.mp4", "frames": 4}]}, "frames would do nothing"),
        ({"prompt": "Why?", "video_path": "a.mp4"}, "video_path holds a.mp4, which the model would not see"),
        ({"prompt": "<audio>Why?", "audios": ["a.wav"]}, "would not hear"),
    ],
)
def test_a_bad_row_is_named_before_the_first_step(row, message):
    with pytest.raises(ValueError, match=rf"row 1 \(counting from 0\): .*{message}") as caught:
        RowReader(None, processor()).check([{"prompt": "Fine."}, row])
    assert not isinstance(caught.value, MediaError)


def test_each_unreadable_file_raises_one_type_that_names_it(clips, tmp_path):
    (tmp_path / "cut.mp4").write_bytes((tmp_path / clips[0]).read_bytes()[:600])
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    (tmp_path / "cut.zip").write_bytes(b"PK")
    (tmp_path / "empty").mkdir()
    tarfile.open(tmp_path / "empty.tar", "w").close()
    for name in ("cut.mp4", "cut.png", "cut.zip/a.mp4", "empty", "empty.tar/a.mp4", "gone.mp4", clips[0]):
        part = {"image": tmp_path / name} if "png" in name else {"video": tmp_path / name, "video_start": 60}
        with pytest.raises(MediaError) as caught:
            vlk.chat_prompt(processor(), user(part))
        assert name in str(pickle.loads(pickle.dumps(caught.value)))


@pytest.mark.parametrize(
    "options", [{"frames": 6}, {"sample_fps": 1.5, "max_pixels": 4096}, {"frames": 4, "max_pixels": 4096}], ids=str
)
def test_a_saved_processor_gives_the_prompt_that_was_trained_on(options, tmp_path):
    clip, reader = (
        str(write_clip(tmp_path / "a.mp4", 16, size=(128, 192))),
        RowReader(RowOptions(**options), processor()),
    )
    before = processor().video_processor.to_dict()
    reader.processor_to_save().save_pretrained(tmp_path)
    saved = transformers.AutoProcessor.from_pretrained(tmp_path)
    assert processor().video_processor.to_dict() == before
    image = {"image": Image.new("RGB", (200, 100))}
    for part in ({"video": clip, "max_frames": 12}, {"video": clip, "fps": 0.25}, image, {"video": clip}):
        chat = reader.read({"prompt": user(part, QUESTION)}).chat
        trained, again = (
            vlk.chat_prompt(processor(), chat, keep_size=reader.keep_size),
            vlk.chat_prompt(saved, user(part, QUESTION)),
        )
        assert all(torch.equal(again[name], trained[name]) for name in trained)
    whole, text = vlk.load_video(clip), saved.apply_chat_template(chat, add_generation_prompt=True)
    stock = saved(text=[text], videos=[whole.frames], video_metadata=[whole.metadata], return_tensors="pt")
    if "frames" in options or hasattr(transformers.Qwen3VLVideoProcessor, "cap_pixels_per_frame"):
        assert torch.equal(stock["input_ids"], trained["input_ids"])


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_any_processor_records_the_settings(name, clips, tmp_path):
    own = PROCESSORS[name]()
    RowReader(RowOptions(frames=4), own).processor_to_save().save_pretrained(tmp_path)
    saved = transformers.AutoProcessor.from_pretrained(tmp_path)
    grids = [vlk.chat_prompt(one, user({"video": clips[1]}))["video_grid_thw"][0, 0] for one in (own, saved)]
    assert grids == [6, 2]
    if name == "qwen2_5_vl":  # a tuned family's own settings follow
        whole = vlk.load_video(clips[1])
        assert saved.video_processor([whole.frames], video_metadata=[whole.metadata])["video_grid_thw"][0, 0] == 2
