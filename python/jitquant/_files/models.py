"""Loads and saves TorchScript files, and names what is wrong with a bad one."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.jit import ScriptModule

from jitquant._backend import native
from jitquant._base.calls import submodules
from jitquant._base.errors import QuantizationError, gist
from jitquant._base.notes import no_deprecation_warnings
from jitquant._base.weights import require_room_to_save
from jitquant._files.archive import Archive, is_flatbuffer, pickles_a_module
from jitquant._files.writing import staged

_HOW_TO_SCRIPT = (
    'save it with torch.jit.script(model.eval()).save("model.pt") '
    'or torch.jit.trace(model.eval(), example).save("model.pt")'
)
_SAVE_PLAINLY = (
    "save the scripted or traced model with torch.jit.save, and quantize that file to --format mobile"
)
_WEIGHTS_ONLY = f"load the weights into the model's class in Python, then {_HOW_TO_SCRIPT}"


def load_model(path: str | os.PathLike[str]) -> tuple[ScriptModule, dict[str, bytes]]:
    """A TorchScript file's module, on the CPU, and its extra files."""
    path = Path(path)
    try:
        if not path.is_dir() and is_flatbuffer(path):
            return _load_flatbuffer(path)
        _check_signature(path)
        extra_files = _read_extra_files(path, Archive(path))
    except OSError as error:
        raise QuantizationError(f"cannot read {path}: {error.strerror}") from None
    return _load(path, {}), extra_files


def save_model(
    module: ScriptModule,
    path: str | os.PathLike[str],
    extra_files: Mapping[str, bytes] | None = None,
    *,
    force: bool = False,
) -> None:
    """Writes a temporary file, loads it back, and only then gives it the name `path`."""
    with staged(Path(path), force=force) as temporary:
        write_model(module, temporary, extra_files or {})


def write_model(module: ScriptModule, path: Path, extra_files: Mapping[str, bytes]) -> None:
    """Writes in place and loads back."""
    require_room_to_save(module._c)
    # Python does the writing, because torch's own writer aborts the process on a full disk.
    buffer = io.BytesIO()
    with no_deprecation_warnings():
        torch.jit.save(module, buffer, dict(extra_files))
    path.write_bytes(buffer.getbuffer())
    buffer.close()
    load_model(path)


class _BytesPath(os.PathLike[bytes]):
    """Torch takes a path as a str only if it is UTF-8, and copies an open file several times."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __fspath__(self) -> bytes:
        return os.fsencode(self._path)


def _load(path: Path, extra_files: dict[str, Any]) -> ScriptModule:
    native.load()
    try:
        with no_deprecation_warnings():
            module: ScriptModule = torch.jit.load(_BytesPath(path), "cpu", extra_files)
    except Exception as error:  # a malformed file surfaces as almost any type
        raise QuantizationError(_why_not_loaded(path, error)) from None
    return module


def _load_flatbuffer(path: Path) -> tuple[ScriptModule, dict[str, bytes]]:
    extra_files: dict[str, Any] = {}
    module = _load(path, extra_files)
    if not any(owner._method_names() for owner in submodules(module._c).values()):
        raise QuantizationError(
            f"{path} is a flatbuffer with only the lite interpreter's bytecode, and no TorchScript "
            f"code: {_SAVE_PLAINLY}"
        )
    return module, extra_files


def _check_signature(path: Path) -> None:
    if path.is_dir():
        raise QuantizationError(f"{path} is a folder, not a TorchScript file")
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"PK"):
        return
    if not head:
        problem = "is empty"
    elif head.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer, not the model: run `git lfs pull`"
    elif head[8:9] == b"{":
        problem = f"holds safetensors weights, not TorchScript: {_WEIGHTS_ONLY}"
    elif head.startswith(b"\x80"):
        problem = f"is a Python pickle, not TorchScript: load the model in Python, then {_HOW_TO_SCRIPT}"
    else:
        problem = f"is not a TorchScript file: given the model in Python, {_HOW_TO_SCRIPT}"
    raise QuantizationError(f"{path} {problem}")


def _read_extra_files(path: Path, archive: Archive) -> dict[str, bytes]:
    try:
        if archive.is_torchscript and archive.is_intact():
            return {
                name.removeprefix("extra/"): archive.read(name)
                for name in archive.names
                if name.startswith("extra/") and not name.endswith("/")
            }
        if archive.is_torchscript and archive.has_meta_tensors():
            problem = "has tensors on the meta device, which hold no values: load the weights, then save it"
        elif archive.is_torchscript:
            problem = "is damaged: copy or download it again"
        elif "archive_format" in archive.names:
            problem = "is a torch.export program, not TorchScript: quantize it with jitquant.fx"
        elif "data.pkl" not in archive.names:
            problem = "is a zip archive, but not a TorchScript file"
        elif pickles_a_module(archive.read("data.pkl")):
            problem = f"is a pickled eager model, not TorchScript: load it in Python, then {_HOW_TO_SCRIPT}"
        else:
            problem = f"holds a state dict or other tensors, not TorchScript: {_WEIGHTS_ONLY}"
    except RuntimeError as error:
        problem = f"cannot be read: {gist(error)}"
    raise QuantizationError(f"{path} {problem}")


def _why_not_loaded(path: Path, error: Exception) -> str:
    missing = re.search(
        r"Unknown builtin op: ([\w:]+)|Unknown type name '__torch__\.(torch\.classes[\w.]+)", str(error)
    )
    if not missing and "ConstantMKLDNNTensor" in str(error):
        return (
            f"{path} was saved after optimize_for_inference, whose MKL-DNN weights no torch can load: "
            "save the model before that step"
        )
    if not missing:
        return f"torch {torch.__version__} cannot load {path}: {gist(error)}"
    name = missing[1] or missing[2]
    if name.startswith(
        (
            "prepacked::",
            "torch.classes.xnnpack.",
            "vulkan_prepack::",
            "torch.classes.vulkan.",
            "metal_prepack::",
            "torch.classes.metal.",
        )
    ):
        return (
            f"{path} is from optimize_for_mobile, and holds weights packed for {name}, which this torch "
            f"cannot load: before that step, {_SAVE_PLAINLY}"
        )
    if name.startswith(native.KERNEL_PREFIX):
        return f"{path} {native.why_op_is_missing(name)}"
    if name.startswith(("aten::", "prim::")):
        return f"{path} uses {name}, which torch {torch.__version__} lacks: use the torch that saved it"
    return (
        f"{path} needs the custom {'op' if missing[1] else 'class'} {name}, which is not loaded: in Python, "
        "import its package or call torch.ops.load_library, then call jitquant.quantize"
    )
