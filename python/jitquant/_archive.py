"""Looks into the zip archives that torch writes, without running anything in them."""

from __future__ import annotations

import os
import pickle
import pickletools
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jitquant import _text
from jitquant._errors import QuantizationError

_BEST_DEFLATE_RATIO = 1032
_DTYPES = {
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "HalfStorage": "float16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
}


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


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


def traced_inputs(path: Path) -> list[object]:
    """The arguments that a model was traced with, each tensor as a TensorSpec; empty if not recorded."""
    with open_archive(path) as archive:
        try:
            with archive.open(records(archive)["traced_inputs.pkl"]) as file:
                return list(_SpecReader(file).load()["forward"])
        except Exception:  # only a hint, which the model does not need
            return []


class _SpecReader(pickle.Unpickler):
    """Reads shapes and dtypes. It imports nothing, so the pickle can call only what is defined here."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda dtype, _offset, shape, *_: TensorSpec(dtype, shape)
        if name.endswith("Storage"):
            return _DTYPES.get(name, name.removesuffix("Storage").lower())
        return lambda value=None, *_: value  # type tags, which wrap their value

    def persistent_load(self, storage: Any) -> Any:
        return storage[1]


def _most(entry: zipfile.ZipInfo, archive_size: int) -> int:
    ratio = 1 if entry.compress_type == zipfile.ZIP_STORED else _BEST_DEFLATE_RATIO
    return ratio * min(entry.compress_size, archive_size)
