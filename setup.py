"""Builds the extension with CMake, against the torch that it will run with.

This file is also the build backend, because only a backend can ask for torch on a condition: never for an
sdist, and for a wheel only if the environment that is being installed into has none.
"""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, build_meta, setup
from setuptools.build_meta import *  # noqa: F403 - the hooks that need no change
from setuptools.command.build_ext import build_ext

OLDEST, NEWEST = (2, 13), (2, 15)
TORCH_RANGE = f"torch>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"
DEPENDENCIES = [
    "jinja2>=3.1",
    "numpy>=1.24",
    "pillow>=11.3",
    "rich>=13.8",
    "safetensors>=0.4.3",
    "soundfile>=0.12",
    "typer>=0.16",
]
# The Makefile builds the extension itself, incrementally, and shares the core with the C++ tests.
PREBUILT = os.environ.get("JITQUANT_PREBUILT") == "1"

FIND_TORCH = """
import importlib.metadata, importlib.util
print(importlib.metadata.version("torch"))
print(importlib.util.find_spec("torch").submodule_search_locations[0])
"""


class Torch(NamedTuple):
    version: str  # without a label such as +cpu: the builds of one release share an ABI
    folder: str


def venv_creator() -> str | None:
    """If this build runs in a venv made for it, the interpreter that made it. Python 3.11 records that."""
    settings = Path(sys.prefix, "pyvenv.cfg")
    if "build-env-" not in Path(sys.prefix).name or not settings.exists():
        return None
    found = re.search(r"^command = (.+?) -m venv", settings.read_text("utf-8"), re.MULTILINE)
    return found[1] if found else None


@functools.cache
def find_torch() -> Torch | None:
    # pip isolates a build with these variables. Without them, an interpreter sees its own packages again.
    unisolated = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for python, environment in ((sys.executable, os.environ), (venv_creator() or sys.executable, unisolated)):
        probe = subprocess.run([python, "-c", FIND_TORCH], env=environment, capture_output=True)
        if probe.returncode == 0:
            version, folder = os.fsdecode(probe.stdout).splitlines()[-2:]
            if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
                sys.exit(f"jitquant needs {TORCH_RANGE}, and will not replace the installed torch {version}")
            return Torch(version.partition("+")[0], folder)
    return None


def get_requires_for_build_wheel(config_settings: dict[str, str] | None = None) -> list[str]:
    requirements = build_meta.get_requires_for_build_wheel(config_settings)
    if not PREBUILT:
        requirements += ["cmake>=3.22", "ninja"]
    if find_torch():
        return requirements
    under_uv = Path(sys.prefix).parent.name.startswith("builds-v")
    if under_uv or (Path(sys.prefix).name.startswith("pip-build-env-") and not venv_creator()):
        # Building against another torch would make the installer replace the user's.
        sys.exit(
            "the installer hides the installed torch from this build: "
            "install torch, setuptools, cmake and ninja, then pass --no-build-isolation"
        )
    return [*requirements, TORCH_RANGE]


get_requires_for_build_editable = get_requires_for_build_wheel


def build_jobs() -> int:
    """One a core, as far as memory goes: a compiler that reads libtorch's headers takes up to 2 GB."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, memory // 2**31))


class CMakeBuild(build_ext):
    def run(self) -> None:
        torch = find_torch()
        if torch is None:
            sys.exit(f"jitquant is built against torch: install {TORCH_RANGE} first")
        package = Path(self.get_ext_fullpath("jitquant._C")).resolve().parent
        # A new folder each time, since CMake would remember tools from a build environment that is gone.
        with tempfile.TemporaryDirectory(prefix="build-", dir=".") as folder:
            options = [
                "-DJITQUANT_PYTHON=ON",
                f"-DJITQUANT_TORCH_DIR={torch.folder}",
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package}",
            ]
            jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(build_jobs())
            subprocess.run(["cmake", "-S", ".", "-B", folder, "-G", "Ninja", *options], check=True)
            subprocess.run(["cmake", "--build", folder, "--target", "_C", "--parallel", jobs], check=True)
        (package / "_built_for.txt").write_text(torch.version + "\n")


if __name__ == "__main__":
    installed = find_torch()
    setup(
        install_requires=[f"torch=={installed.version}" if installed else TORCH_RANGE, *DEPENDENCIES],
        ext_modules=[] if PREBUILT else [Extension("jitquant._C", sources=[])],
        cmdclass={} if PREBUILT else {"build_ext": CMakeBuild},
    )
