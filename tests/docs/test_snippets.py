"""Runs each of the manual's snippets by itself, in a folder that has a small model under the hub name."""

import ast
import os
import pkgutil
import re
import shlex
import warnings
from string import Template

import pytest
import torch
from PIL import Image
from transformers import LlamaConfig

from instruments.generic_models import TEXT, generic_model
from instruments.trained_models import TEXT_MODEL
from tests.docs.pages import PAGES, blocks
from tests.support.processes import ROOT, run
from tests.support.processors import text_tokenizer
from tests.support.ranks import run_ranks
from vlkernels.cli.main import main
from vlkernels.cli.workload import write_sample_video
from vlkernels.models.small import small_model, small_processor

pytestmark = pytest.mark.slow

RANKS = {"context-parallelism.md": 2}
NEEDS_A_GPU = re.compile(r"^from (vllm|sglang|vlkernels\.integrations\.megatron) import", re.M)


def is_excerpt(block):
    """Of a file that has tests of its own."""
    return any(block in path.read_text() for path in [*ROOT.glob("examples/*.py"), *ROOT.glob("vlkernels/**/*.py")])


def snippets(page):
    return [block for block in blocks(page, "python") if not (NEEDS_A_GPU.search(block) or is_excerpt(block))]


def commands():
    script = "".join(block for page in PAGES for block in blocks(page, "bash")).replace("\\\n", " ")
    variables = dict(re.findall(r'^(\w+)="(.*?)"', script, re.M | re.S))
    lines = [Template(line).substitute(variables) for line in re.findall(r"^vlkernels (.*)", script, re.M)]
    return sorted({shlex.join(shlex.split(line, comments=True)) for line in lines})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, processor = tmp_path_factory.mktemp("snippets"), small_processor()
    for name, recurrent in (("Qwen/Qwen3-VL-2B-Instruct", False), ("Qwen/Qwen3.5-9B", True)):
        small_model(processor, width=64, recurrent=recurrent).save_pretrained(folder / name)
        processor.save_pretrained(folder / name)
    for part in (generic_model(LlamaConfig(**TEXT | {"vocab_size": 272})), text_tokenizer()):
        part.save_pretrained(folder / TEXT_MODEL)
    write_sample_video(folder / "clip.mp4", 6)
    (folder / "train.jsonl").write_text('{"video": "clip.mp4", "question": "Which way?", "answer": "right"}\n')
    Image.new("RGB", (96, 64), "teal").save(folder / "screen.png")
    return folder


def run_page(_, folder, page):
    os.chdir(folder)
    for program in snippets(page):
        names = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "vlkernels")
            exec(compile(program, page.name, "exec"), names)
        assert all(value.isfinite().all() for value in names.values() if isinstance(value, torch.Tensor))
        assert "logprobs" not in names or names["logprobs"].requires_grad


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_python(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    if page.name not in RANKS:
        run_page(0, folder, page)
    elif torch.cuda.is_available():
        pytest.skip("its ranks would share one GPU")
    else:
        run_ranks(RANKS[page.name], run_page, folder, page)


def test_the_snippets_that_need_a_gpu_import_what_exists():
    trees = [ast.parse(block) for page in PAGES for block in blocks(page, "python") if NEEDS_A_GPU.search(block)]
    imports = [node for tree in trees for node in tree.body if isinstance(node, ast.ImportFrom)]
    ours = [f"{node.module}:{name.name}" for node in imports if "vlkernels" in node.module for name in node.names]
    assert ours and all(callable(pkgutil.resolve_name(name)) for name in ours)


@pytest.mark.parametrize("command", commands())
def test_commands(command, folder, monkeypatch, capfd, first_use):
    monkeypatch.chdir(folder)
    arguments = shlex.split(command)
    if arguments[0] == "demo":
        arguments += ["--frames", "4", "--group", "2"]
    if arguments == ["doctor"]:  # in a process of its own, since a user has no interpreter switched on
        result = run("-m", "vlkernels", "doctor")
        status, out, err = result.returncode, result.stdout, result.stderr
    else:
        status, (out, err) = main(arguments), capfd.readouterr()
    assert out and "vlkernels: error" not in err
    assert status == 0 or "--host" in arguments  # a host that is not installed here is reported, with status 1
