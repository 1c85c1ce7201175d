"""Looks into the zip archives that torch writes, without running anything in them."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import pickletools
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from jitquant._base.errors import QuantizationError, gist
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


def list_zip(path: Path) -> zipfile.ZipFile | None:
    """A zip file whose directory makes believable claims; readers allocate what it claims.

    None if Python cannot list it. Torch may still read it, as when its names are not UTF-8.
    """
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        return None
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


def truncated(path: Path) -> QuantizationError:
    return QuantizationError(f"{path} is truncated or damaged: copy or download it again")


class Archive:
    """The records of a file, as torch's own reader finds them."""

    def __init__(self, path: Path) -> None:
        self._zip = list_zip(path)
        try:
            # As bytes, since torch takes a str only if it is UTF-8.
            self._reader = torch._C.PyTorchFileReader(cast(str, os.fsencode(path)))
            self.names = self._reader.get_all_records()
        except (RuntimeError, UnicodeDecodeError) as error:
            if self._zip is None and isinstance(error, RuntimeError):
                raise truncated(path) from None
            raise QuantizationError(
                f"{path} is a zip archive, but not one that torch {torch.__version__} reads: {gist(error)}"
            ) from None

    @property
    def is_torchscript(self) -> bool:
        return "constants.pkl" in self.names

    def read(self, name: str) -> bytes:
        return self._reader.get_record(name)

    def bytes_in_file(self) -> dict[str, int]:
        """What each record takes, compressed. Empty if that is not known."""
        entries = self._zip.infolist() if self._zip else []
        return {entry.filename.partition("/")[2]: entry.compress_size for entry in entries}

    def has_meta_tensors(self) -> bool:
        return any(outline.has_meta_tensors for outline in self._outlines.values())

    def is_intact(self) -> bool:
        """Checks what torch does not: checksums, and that each tensor lies within its record."""
        if self._zip and not _checksums_match(self._zip):
            return False
        sizes = {name: self._reader.get_record_size(name) for name in self.names if not name.endswith("/")}
        return all(
            end <= sizes.get(f"{name}/{key}", end)
            for name, outline in self._outlines.items()
            for key, end in outline.ends
        )

    @functools.cached_property
    def _outlines(self) -> dict[str, _Outline]:
        return {name: _outline(self, name) for name in ("data", "constants")}


def pickles_a_module(pickled: bytes) -> bool:
    """Whether a pickle holds an nn.Module, judged by the names of its fields."""
    try:
        return any(argument == "_modules" for _, argument, _ in pickletools.genops(pickled))
    except ValueError:
        return False


def traced_inputs(path: Path, method: str = "forward") -> list[object]:
    """The arguments that a model was traced with, each tensor as a TensorSpec; empty if not recorded."""
    if is_flatbuffer(path):
        return []
    methods = _outline(Archive(path), "traced_inputs").value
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
        self.has_meta_tensors = False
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
        dtype, key, device = storage[1:4]
        self.has_meta_tensors |= device == "meta"
        if all(shape):
            last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            self.ends.append((key, (last + 1) * dtype.itemsize))
        return TensorSpec(str(dtype).removeprefix("torch."), shape)


def _outline(archive: Archive, name: str) -> _Outline:
    outline = _Outline(archive.read(f"{name}.pkl") if f"{name}.pkl" in archive.names else b"")
    # Whether a pickle is well formed is for torch to say.
    with contextlib.suppress(Exception):
        outline.value = outline.load()
    return outline


def _checksums_match(archive: zipfile.ZipFile) -> bool:
    try:
        for entry in archive.infolist():
            if entry.CRC:  # torch can be told to write none
                with archive.open(entry) as file:
                    while file.read(_CHUNK):
                        pass
    except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeDecodeError):
        return False
    return True


def _most(entry: zipfile.ZipInfo, archive_size: int) -> int:
    ratio = 1 if entry.compress_type == zipfile.ZIP_STORED else _BEST_DEFLATE_RATIO
    return ratio * min(entry.compress_size, archive_size)
