"""The source keeps the shape that docs/architecture.md describes."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CORE, PACKAGE = ROOT / "csrc", ROOT / "python" / "jitquant"

# Each may include only itself and those before it.
FOLDERS = [
    "runtime",
    "runtime/vec",
    "runtime/kernels/common",
    "runtime/microkernels",
    "runtime/kernels",
    "runtime/operators",
    "runtime/binding",
    "ir",
    "analysis",
    "ops",
    "layers",
    "observe",
    "transforms",
    "transforms/canonical",
    "transforms/speed",
    "backend",
    "quant",
    "backend/torch",
    "backend/xnnpack",
    "backend/native/graph",
    "backend/native/passes",
    "backend/native",
    "compat",
    "profiling",
    "pipeline",
    "ondevice",
    ".",
]
PACKAGES = [
    "_base",
    "_backend",
    "_reports",
    "_files",
    "_judging",
    "_quantizing",
    "_profiling",
    "fx",
    "_export",
    "cli",
]
TORCH_KERNELS = re.compile(
    r"quantized::|aten::quantized_|QEngine|qnnpack|fbgemm|onednn|backends\.quantized", re.I
)


def core_files():
    return [path for path in CORE.rglob("*") if path.suffix in (".h", ".cpp") and "include" not in path.parts]


def folder_of(path):
    return path.parent.relative_to(CORE).as_posix()


def test_folders_include_one_way():
    backwards = [
        f"{path.relative_to(CORE)} includes {header}"
        for path in core_files()
        for header in re.findall(r'#include "(.*)"', path.read_text())
        if FOLDERS.index(folder_of(CORE / header)) > FOLDERS.index(folder_of(path))
    ]
    assert backwards == []


@pytest.mark.parametrize("package", PACKAGES)
def test_packages_import_one_way(package):
    text = "".join(path.read_text() for path in (PACKAGE / package).rglob("*.py"))
    imported = set(re.findall(r"from jitquant\.(\w+)", text))
    assert imported <= set(PACKAGES[: PACKAGES.index(package) + 1])


def test_only_the_torch_backend_and_compat_name_its_kernels_and_engines():
    others = [path for path in core_files() if folder_of(path) not in ("backend/torch", "compat")]
    others += [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "_backend" / "torch.py"]
    assert [path.relative_to(ROOT) for path in others if TORCH_KERNELS.search(path.read_text())] == []


def test_only_the_bindings_of_the_runtime_know_torch_and_one_only_its_stable_abi():
    includes = {
        (path.relative_to(CORE).as_posix(), header.rpartition("/")[0])
        for path in core_files()
        for header in re.findall(r"#include <((?:torch|ATen|c10)/.*)>", path.read_text())
        if folder_of(path).startswith("runtime") and path != CORE / "runtime/binding/torch_library.cpp"
    }
    assert includes == {("runtime/binding/stable_abi.cpp", "torch/csrc/stable")}
