"""The README's first screen, from an installed wheel or git URL: ENVIRONMENT/bin/python tests/docs/installed.py

It works in an empty folder, with a small model under the quickstart's hub name. Arguments go to `vlkernels demo`.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import vlkernels
from vlkernels.cli.workload import write_sample_video
from vlkernels.models.small import small_model, small_processor

ROOT = Path(__file__).resolve().parents[2]


def main():
    assert Path(sys.prefix) in Path(vlkernels.__file__).parents, f"{vlkernels.__file__} is not an installed copy"
    readme = (ROOT / "README.md").read_text()
    quickstart = re.search(r"```python\n(.*?)```", readme, re.S)[1]
    plan = shlex.split(re.search(r"^vlkernels (plan .*)", readme, re.M)[1], comments=True)
    name, processor = re.search(r'"(Qwen/[^"]+)"', quickstart)[1], small_processor()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME="hf", VLKERNELS_CACHE_DIR="cache")
        small_model(processor, width=64).save_pretrained(name)
        processor.save_pretrained(name)
        for frames, label in enumerate(("short", "long"), start=1):
            Path("clips", label).mkdir(parents=True)
            write_sample_video(Path("clips", label, "clip.mp4"), 2 * frames)

        for arguments in (plan, ["demo", *sys.argv[1:]], ["doctor"]):
            subprocess.run([Path(sys.executable).with_name("vlkernels"), *arguments], check=True)
        subprocess.run([sys.executable, "-c", quickstart], check=True)
        assert list(Path("output").glob("checkpoint-*/adapter_model.safetensors"))


if __name__ == "__main__":
    main()
