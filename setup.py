"""Builds `csrc/` as plain C libraries. They need neither torch's headers nor Python's, and both are optional."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


def compile_command(source: str) -> list[str]:
    if source.endswith(".cpp"):
        return [*shlex.split(os.environ.get("CXX", "c++")), "-O3", "-std=c++17", "-shared", "-fPIC", "-pthread"]
    nvcc = (
        os.environ.get("NVCC") or shutil.which("nvcc") or f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"
    )
    # Machine code for Ampere and Hopper, and PTX for what came after.
    targets = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"]
    return [nvcc, "-O3", "-std=c++17", "-shared", "-Xcompiler=-fPIC", *targets]


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        (source,), library = ext.sources, Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        library.unlink(missing_ok=True)
        try:
            subprocess.run([*compile_command(source), source, "-o", str(library)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"{error}; pack_frames will run on PyTorch instead") from error


setup(
    ext_modules=[
        Extension(f"vlkernels.native.libpack_{device}", [source], depends=["csrc/pack_frames.h"], optional=True)
        for device, source in {"cpu": "csrc/pack_frames_cpu.cpp", "cuda": "csrc/pack_frames_cuda.cu"}.items()
    ],
    cmdclass={"build_ext": BuildLibraries},
)
