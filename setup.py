"""Builds the CPU extension, and the CUDA one where nvcc works. The library runs without either.

DUDLEY_FAST_CPU and DUDLEY_FAST_CUDA: 1 makes a failed build an error, and 0 skips the build.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).parent.resolve()


def find_nvcc() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    candidates = (os.environ.get("CUDACXX", "nvcc"), f"{toolkit}/bin/nvcc")
    return next(filter(None, map(shutil.which, candidates)), None)


class BuildWithCMake(build_ext):
    def build_extension(self, ext: Extension) -> None:
        destination = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        try:
            import pybind11

            settings = {
                "DUDLEY_MODULE": ext.name.rpartition(".")[2],
                "CMAKE_BUILD_TYPE": "Release",
                "CMAKE_CUDA_COMPILER": find_nvcc() or "nvcc",
                "CMAKE_LIBRARY_OUTPUT_DIRECTORY": destination,
                "Python_EXECUTABLE": sys.executable,
                "pybind11_DIR": pybind11.get_cmake_dir(),
            }
            options = [f"-D{name}={value}" for name, value in settings.items()]
            configure = "cmake", "--no-warn-unused-cli", "-GNinja", "-S", ROOT
            # A fresh folder: CMake's cache would point into pip's last, deleted, build environment.
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run([*configure, "-B", folder, *options], check=True)
                subprocess.run(["cmake", "--build", folder], check=True)
        except (ImportError, OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"{ext.name} did not build: {error}") from error


def extension(name: str, variable: str, possible: bool) -> list[Extension]:
    choice = os.environ.get(variable)
    wanted = choice == "1" or (choice != "0" and possible)
    return [Extension(f"dudley_fast.{name}", [], optional=choice != "1")] if wanted else []


setup(
    ext_modules=extension("_cpu", "DUDLEY_FAST_CPU", True)
    + extension("_C", "DUDLEY_FAST_CUDA", find_nvcc() is not None),
    cmdclass={"build_ext": BuildWithCMake},
)
