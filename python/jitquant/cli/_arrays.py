"""Reads files of arrays. No pickled code runs."""

from __future__ import annotations

import pickle
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from jitquant._base.errors import QuantizationError, gist
from jitquant._base.trees import tensors_in
from jitquant._files.archive import Archive, list_zip, truncated


def read_file(path: Path) -> Any:
    """An array, a mapping of names to arrays, or whatever containers of tensors a .pt holds."""
    try:
        if path.stat().st_size == 0:
            raise QuantizationError(f"{path} is empty")
        return _READERS[path.suffix.lower()](path)
    except QuantizationError:
        raise
    except OSError as error:
        raise QuantizationError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # each library has its own types for a malformed file
        raise QuantizationError(f"cannot read {path} as a {path.suffix} file: {gist(error)}") from None


def _read_npy(path: Path, origin: Path | None = None) -> Any:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        if "Python objects" in str(error):
            raise QuantizationError(
                f"{origin or path} holds pickled Python objects, which are not loaded: save arrays of "
                "numbers, one file a sample if their shapes differ"
            ) from None
        if "mmap length" in str(error):
            raise QuantizationError(f"{origin or path} is truncated: its header claims more data") from None
        raise


class _Npz(Mapping[str, Any]):
    """Unpacks an array when it is asked for, to a temporary file, since NumPy cannot map a member."""

    def __init__(self, path: Path) -> None:
        if (archive := list_zip(path)) is None:
            raise truncated(path)
        self._path, self._archive = path, archive
        self._members = {name[:-4]: name for name in self._archive.namelist() if name.endswith(".npy")}

    def __getitem__(self, key: str) -> Any:
        try:
            with self._archive.open(self._members[key]) as member, tempfile.NamedTemporaryFile() as file:
                shutil.copyfileobj(member, file)
                file.flush()
                return _read_npy(Path(file.name), self._path)
        except (QuantizationError, KeyError):
            raise
        except Exception as error:  # as in read_file
            raise QuantizationError(f"cannot read {key!r} from {self._path}: {gist(error)}") from None

    def __contains__(self, key: object) -> bool:
        return key in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def _read_safetensors(path: Path) -> Any:
    with safetensors.safe_open(path, framework="pt") as file:
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


def _read_pt(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if file.read(2) == b"PK" and Archive(path).is_torchscript:
                raise QuantizationError(f"{path} is a TorchScript model, not inputs")
            file.seek(0)
            # Not mapped: torch would take the bytes of a compressed record for its values.
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        if not found:
            raise QuantizationError(f"{path} is not a file of tensors written by torch.save") from None
        raise QuantizationError(
            f"{path} needs {found[1]} to load, and pickled code is not run: "
            "save only tensors and numbers, in plain lists, tuples and dicts"
        ) from None
    for tensor in tensors_in(content):
        if tensor.is_nested:
            raise QuantizationError(f"{path} holds a nested tensor: save a list of its parts")
        if tensor.is_meta:
            raise QuantizationError(f"{path} holds a meta tensor, which has no values")
    return content


_READERS: dict[str, Callable[[Path], Any]] = {
    ".npy": _read_npy,
    ".npz": _Npz,
    ".safetensors": _read_safetensors,
    ".pt": _read_pt,
    ".pth": _read_pt,
}
ARRAY_SUFFIXES = tuple(_READERS)
