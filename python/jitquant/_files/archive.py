"""Looks into the zip archives that torch writes, without running anything in them."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import pickletools
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from jitquant._base.errors import QuantizationError
from jitquant._reports import text as _text

_BEST_DEFLATE_RATIO = 1032
_CHUNK = 1 << 20


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def is_flatbuffer(path: Path) -> bool:
    """Torch's other format, for the lite interpreter."""
    with path.open("rb") as file:
        return file.read(8)[4:] == b"PTMF"


def open_archive(path: Path) -> zipfile.ZipFile:
    """Opens a zip file whose directory makes believable claims; readers allocate what it claims."""
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise QuantizationError(f"{path} is truncated or damaged: copy or download it again") from None
    actual = path.stat().st_size
    entries = archive.infolist()
    claimed = sum(entry.file_size for entry in entries)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if claimed > max(memory, actual) or any(entry.file_size > _most(entry, actual) for entry in entries):
        archive.close()
        raise QuantizationError(
            f"{path} has {_text.size(actual)} but claims to hold {_text.size(claimed)}: "
            "it is damaged, or too large for this machine"
        )
    return archive


def records(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The files, by their names under the one folder that torch puts them in."""
    return {entry.filename.partition("/")[2]: entry for entry in archive.infolist() if not entry.is_dir()}


def pickles_a_module(pickled: bytes) -> bool:
    """Whether a pickle holds an nn.Module, judged by the names of its fields."""
    try:
        return any(argument == "_modules" for _, argument, _ in pickletools.genops(pickled))
    except ValueError:
        return False


def is_intact(archive: zipfile.ZipFile) -> bool:
    """Checks what torch.jit.load does not: checksums, and that each tensor lies within its record."""
    found = records(archive)
    for entry in found.values():
        if entry.CRC:  # torch can be told to write none
            try:
                with archive.open(entry) as file:
                    while file.read(_CHUNK):
                        pass
            except zipfile.BadZipFile:
                return False
    for name in ("data", "constants"):
        for key, end in _outline(archive, name).ends:
            record = found.get(f"{name}/{key}")
            if record and end > record.file_size:
                return False
    return True


def traced_inputs(path: Path, method: str = "forward") -> list[object]:
    """The arguments that a model was traced with, each tensor as a TensorSpec; empty if not recorded."""
    if is_flatbuffer(path):
        return []
    with open_archive(path) as archive:
        methods = _outline(archive, "traced_inputs").value
    return list(methods.get(method, [])) if isinstance(methods, dict) else []


class _Inert:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _Outline(pickle.Unpickler):
    """Reads a pickle with a TensorSpec for each tensor. It imports nothing, so no foreign code can run."""

    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self.value: object = None
        self.ends: list[tuple[str, int]] = []  # each tensor's record, and the bytes that it needs of it

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.endswith("Storage"):
            return torch.serialization.StorageType(name).dtype
        if name == "restore_type_tag":
            return lambda value, _: value
        return self._tensor if name == "_rebuild_tensor_v2" else _Inert

    def persistent_load(self, storage: Any) -> Any:
        return storage

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any, *_: object) -> TensorSpec:
        dtype, key = storage[1:3]
        if all(shape):
            last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            self.ends.append((key, (last + 1) * dtype.itemsize))
        return TensorSpec(str(dtype).removeprefix("torch."), shape)


def _outline(archive: zipfile.ZipFile, name: str) -> _Outline:
    entry = records(archive).get(f"{name}.pkl")
    outline = _Outline(archive.read(entry) if entry else b"")
    # Whether a pickle is well formed is for torch to say.
    with contextlib.suppress(Exception):
        outline.value = outline.load()
    return outline


def _most(entry: zipfile.ZipInfo, archive_size: int) -> int:
    ratio = 1 if entry.compress_type == zipfile.ZIP_STORED else _BEST_DEFLATE_RATIO
    return ratio * min(entry.compress_size, archive_size)
