"""The extension, the build and the installed torch must agree."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jitquant

ROOT = Path(__file__).parents[3]


def python(*arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": os.getcwd(), **variables}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def test_import_beside_another_torch_names_both():
    shutil.copytree(Path(jitquant.__file__).parent, "jitquant", ignore=shutil.ignore_patterns("*.so"))
    Path("jitquant/_built_for.txt").write_text("2.12.7\n")
    message = python("-c", "import jitquant").stderr.splitlines()[-1]
    assert message.startswith("ImportError: jitquant was built for torch 2.12.7, but torch 2.")


def metadata_beside(torch_version):
    """Makes the package's metadata in an environment whose torch has this version."""
    pytest.importorskip("setuptools", "77")
    for name in ("setup.py", "pyproject.toml", "LICENSE"):
        shutil.copy(ROOT / name, name)
    for name in ("README.md", "python/jitquant/__init__.py", "torch/__init__.py", "torch.dist-info/METADATA"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("torch.dist-info/METADATA").write_text(f"Name: torch\nVersion: {torch_version}\n")
    return python("setup.py", "egg_info")


def test_a_wheel_requires_the_torch_it_is_built_for():
    assert metadata_beside("2.14.1+cu130").returncode == 0
    assert "torch==2.14.1" in Path("python/jitquant.egg-info/requires.txt").read_text().splitlines()


def test_an_unsupported_torch_is_not_replaced():
    run = metadata_beside("2.12.0")
    assert run.returncode != 0
    assert "will not replace the installed torch 2.12.0" in run.stderr
