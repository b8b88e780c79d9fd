"""Builds `csrc/` as plain C libraries. They need neither torch's headers nor Python's, and both are optional."""

import os
import runpy
import subprocess
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

build = runpy.run_path("csrc/build.py")


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        try:
            build["compile_library"](*ext.sources, Path(self.get_ext_fullpath(ext.name)))
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"{error}; pack_frames will run on PyTorch instead") from error


class WithDataFiles(Distribution):
    has_data = Distribution.has_data_files  # an editable install asks by this name, or leaves out the `.pth` file


setup(
    distclass=WithDataFiles,
    ext_modules=[
        Extension(f"vlkernels.native.libpack_{device}", [source], depends=["csrc/pack_frames.h"], optional=True)
        for device, source in build["SOURCES"].items()
    ],
    cmdclass={"build_ext": BuildLibraries},
)
