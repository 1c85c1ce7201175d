"""Samples in a temporary file, so that an iterator's can be read again."""

from __future__ import annotations

import io
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError
from jitquant._judging.appended import appended_to
from jitquant._judging.copies import Copies

_IN_MEMORY = 16 << 20  # bytes, up to which no file is made


class _Saved(NamedTuple):
    content: bytes


class _AsBefore(NamedTuple):
    """The tensor that the method's previous call has at this place."""

    place: int


class _Extended(NamedTuple):
    """That tensor, with more rows along an axis."""

    place: int
    axis: int
    rows: _Saved


class _Held(NamedTuple):
    """An object that may not be picklable, and so stays in memory."""

    key: int


class Spool:
    """All samples are added before any is read."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._count = 0
        self._structures: list[TreeSpec] = []
        self._held: dict[int, Any] = {}
        self._copies = Copies()
        self._previous: dict[str, Sample] = {}

    def add(self, sample: Sample) -> None:
        sample, before = self._copies.keep(sample), self._previous.get(sample.method)
        earlier = _flat(before)[0] if before else []
        places = {id(leaf): place for place, leaf in enumerate(earlier)}
        leaves, structure = _flat(sample)
        if structure not in self._structures:
            self._structures.append(structure)
        stored = [self._stored(leaf, place, earlier, places) for place, leaf in enumerate(leaves)]
        try:
            pickle.dump((sample.method, sample.origin, self._structures.index(structure), stored), self._file)
        except OSError as error:
            raise QuantizationError(
                f"cannot keep the validation inputs in {tempfile.gettempdir()}: {error.strerror}. Set "
                "TMPDIR, or pass something that can be iterated again, such as a DataLoader"
            ) from None
        self._count += 1
        self._previous[sample.method] = sample
        if before:
            self._copies.release(before)

    def __iter__(self) -> Iterator[Sample]:
        previous: dict[str, list[Any]] = {}
        position = 0
        for _ in range(self._count):
            self._file.seek(position)
            method, origin, structure, stored = pickle.load(self._file)
            position = self._file.tell()
            previous[method] = [self._restored(leaf, previous.get(method, [])) for leaf in stored]
            args, kwargs = tree_unflatten(previous[method], self._structures[structure])
            yield Sample(args, kwargs, method, origin)

    def _stored(self, leaf: Any, place: int, earlier: list[Any], places: dict[int, int]) -> Any:
        if leaf is None or type(leaf) in (bool, int, float, complex, str):
            return leaf
        if not isinstance(leaf, Tensor):
            self._held[id(leaf)] = leaf
            return _Held(id(leaf))
        if id(leaf) in places:
            return _AsBefore(places[id(leaf)])
        may_extend = place < len(earlier) and not leaf.requires_grad
        if may_extend and (appended := appended_to(earlier[place], leaf)):
            return _Extended(place, appended.axis, _saved(appended.rows_of(leaf).clone()))
        return _saved(leaf)

    def _restored(self, leaf: Any, before: list[Any]) -> Any:
        if isinstance(leaf, _Saved):
            return torch.load(io.BytesIO(leaf.content), weights_only=False)  # we wrote it ourselves
        if isinstance(leaf, _Extended):
            return torch.cat([before[leaf.place], self._restored(leaf.rows, before)], leaf.axis)
        if isinstance(leaf, _AsBefore):
            return before[leaf.place]
        return self._held[leaf.key] if isinstance(leaf, _Held) else leaf


def _saved(tensor: Tensor) -> _Saved:
    torch.save(tensor, buffer := io.BytesIO())
    return _Saved(buffer.getvalue())


def _flat(sample: Sample) -> tuple[list[Any], TreeSpec]:
    return tree_flatten((sample.args, sample.kwargs))
