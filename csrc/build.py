"""Compiles the plain C libraries. `setup.py` uses this; run it directly to build into a checkout, offline."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

SOURCES = {"cpu": "csrc/pack_frames_cpu.cpp", "cuda": "csrc/pack_frames_cuda.cu"}


def compile_library(source: str, library: Path) -> None:
    """Raises FileNotFoundError if the compiler is absent, and CalledProcessError if it fails."""
    if source.endswith(".cpp"):
        command = [*shlex.split(os.environ.get("CXX", "c++")), "-fPIC", "-pthread"]
    else:
        toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
        nvcc = os.environ.get("NVCC") or shutil.which("nvcc") or f"{toolkit}/bin/nvcc"
        # Machine code for Ampere and Hopper, and PTX for what came after.
        targets = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"]
        command = [nvcc, "-Xcompiler=-fPIC", *targets]
    library.parent.mkdir(parents=True, exist_ok=True)
    library.unlink(missing_ok=True)
    subprocess.run([*command, "-O3", "-std=c++17", "-shared", source, "-o", str(library)], check=True)


if __name__ == "__main__":
    root = Path(__file__).parents[1]
    for device, source in SOURCES.items():
        try:
            compile_library(str(root / source), root / "vlkernels" / "native" / f"libpack_{device}.so")
        except FileNotFoundError as error:
            print(f"{source} is not built: {error}")
