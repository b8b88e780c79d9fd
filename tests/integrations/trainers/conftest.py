"""Run these with a host's own Python: see `.ci/trainers`."""

from importlib import import_module
from importlib.util import find_spec

import pytest

STAND_INS = ["instruments.hosts.megatron_environment"] if find_spec("megatron") else []
for name in STAND_INS:
    import_module(name)

# ruff: noqa: E402
from instruments.hosts.text_models import small_text_model
from tests.support import ranks
from vlkernels.models.small import small_model, small_processor

# The experts are not square, because the hosts tell a transposed one by its shape.
MOE = {"experts": 4, "moe_intermediate_size": 48, "norm_topk_prob": True}


def pytest_collection_finish(session):
    modules = {item.module.__name__ for item in session.items}
    if any("swift" in name for name in modules) and not all("swift" in name for name in modules):
        raise pytest.UsageError("run the ms-swift tests apart: importing mcore-bridge changes Megatron's RoPE")
    ranks.preload(*STAND_INS, "tests.conftest", *sorted(modules))


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        if errors := [error for _, error in report.user_properties]:
            terminalreporter.write_line(f"largest error {max(errors):.1e}: {report.nodeid.rpartition('/')[2]}")


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Checkpoints and datasets for ms-swift."""
    from instruments.hosts.swift_run import save_dataset, save_model, save_text_model, save_video

    folder = tmp_path_factory.mktemp("swift")
    sizes = [(10, (64, 128)), (6, (128, 64)), (6, (128, 64)), (2, (64, 64))]
    videos = [save_video(folder / f"video{seed}", *size, seed) for seed, size in enumerate(sizes)]
    mixed = [("<image><video>Both?", {"images": videos[1][:1], "videos": videos[3:]}), ("Only text?", {})]
    return {
        "dense": save_model(folder / "dense"),
        "tied": save_model(folder / "tied", tied=True),
        "moe": save_model(folder / "moe", **MOE),
        "text moe": save_text_model(folder / "text-moe", **MOE),
        "questions": save_dataset(folder / "questions.jsonl", [(f"Is {n} a prime number?", {}) for n in range(4)]),
        "videos": save_dataset(folder / "videos.jsonl", [("<video>What?", {"videos": [video]}) for video in videos]),
        "mixed": save_dataset(folder / "mixed.jsonl", mixed),
    }


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """For Megatron-Bridge."""
    folder = tmp_path_factory.mktemp("bridge")
    for name, options in (("dense", {}), ("moe", MOE)):
        model = small_model(small_processor(), 64, vocab_size=384, **options)
        model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = False
        model.save_pretrained(folder / name)
        small_text_model(vocab_size=384, **options).save_pretrained(folder / f"text-{name}")
    return folder
