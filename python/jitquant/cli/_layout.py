"""Cuts saved arrays into calls, and finds out how by running the model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_leaves_with_path

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError, gist
from jitquant._base.state import preserved
from jitquant._judging.reference import Reference
from jitquant.cli._signature import Arguments, Signature, describe, is_array, map_arrays

_LARGEST_TRIAL = 2**24  # elements; trying more than this in one call could exhaust memory


class Layout(str, Enum):
    auto = "auto"
    batch = "batch"  # x[i:i+n]
    stacked = "stacked"  # x[i]
    whole = "whole"  # x
    unbatched = "unbatched"  # x[None]


def rows(signature: Signature, record: Arguments) -> int | None:
    """The length of the first axis, if all tensor arguments share one."""
    lengths = {len(array) for array in _arrays(signature, record) if array.ndim}
    return lengths.pop() if len(lengths) == 1 else None


def calls(
    signature: Signature, record: Arguments, layout: Layout, batch_size: int = 1
) -> Iterator[Arguments]:
    """The arguments of each call. A last batch that is short is left out."""
    if layout in (Layout.whole, Layout.unbatched):
        yield _index(signature, record, ... if layout is Layout.whole else None)
        return
    count = rows(signature, record)
    if count is None:
        raise QuantizationError(
            f"has no first axis that all its arrays share ({describe(record)}): try --layout whole"
        )
    if count < batch_size:
        raise QuantizationError(f"has {count} rows ({describe(record)}), and a call needs {batch_size}")
    for start in range(0, count - batch_size + 1, batch_size):
        yield _index(signature, record, slice(start, start + batch_size) if layout is Layout.batch else start)


class Detector:
    """Tries the layouts of one record on the model."""

    def __init__(
        self, reference: Reference, earlier: Sequence[Sample], signature: Signature, record: Arguments
    ) -> None:
        self._reference, self._earlier = reference, earlier
        self._signature, self._record = signature, record
        self._rows = rows(signature, record)
        self._errors: dict[Layout, str] = {}

    def detect(self, one_of_several: bool) -> Layout | None:
        """The layout that fits, or None. Raises if two fit and mean different things."""
        if self._rows == 0:
            raise QuantizationError(f"holds no inputs ({describe(self._record)})")
        small = sum(math.prod(a.shape) for a in _arrays(self._signature, self._record)) <= _LARGEST_TRIAL
        if self._rows in (None, 1) or (one_of_several and small):
            order = [Layout.whole, Layout.unbatched] + [Layout.batch, Layout.stacked] * bool(self._rows)
            return next(filter(self.accepts, order), None)

        if self.accepts(Layout.batch):
            if not self._rows_are_independent():
                raise self._ambiguous(Layout.batch)
            return Layout.batch
        if self.accepts(Layout.stacked):
            if small and self.accepts(Layout.whole):
                raise self._ambiguous(Layout.stacked)
            return Layout.stacked
        return next(filter(self.accepts, [Layout.whole, Layout.unbatched] * small), None)

    def accepts(self, layout: Layout, batch_size: int = 1) -> bool:
        return self._run(layout, batch_size) is not None

    def cause(self, layout: Layout) -> str:
        """Why the model rejected the layout. For auto, the reading that was most likely meant."""
        order = (layout, Layout.whole, Layout.batch)
        return next(self._errors[tried] for tried in order if tried in self._errors)

    def _run(self, layout: Layout, batch_size: int = 1, count: int = 1) -> list[Any] | None:
        arguments = itertools.islice(calls(self._signature, self._record, layout, batch_size), count)
        samples = [Sample(args, {}, self._signature.method) for args in arguments]
        try:
            return [self._result(sample) for sample in samples]
        except Exception as error:  # a model can raise anything
            self._errors[layout] = gist(error)
            return None

    def _result(self, sample: Sample) -> Any:
        with preserved(self._reference.module) as running:
            return [self._reference.call(running, each) for each in (*self._earlier, sample)][-1]

    def _rows_are_independent(self) -> bool:
        """False if the first axis is more likely time than batch: two rows together give another result."""
        together = self._run(Layout.batch, batch_size=2)
        apart = self._run(Layout.batch, count=2)
        if together is None or apart is None:
            return True
        results = (dict(tree_leaves_with_path(result)) for result in (*together, *apart))
        both, first, second = results
        return all(
            _is_concatenation(value, first.get(position), second.get(position))
            for position, value in both.items()
            if isinstance(value, Tensor) and position in first
        )

    def _ambiguous(self, split: Layout) -> QuantizationError:
        return QuantizationError(
            f"holds {describe(self._record)}, which the model accepts both as {self._rows} samples and as "
            f"one: pass --layout {split.value} for {self._rows} calls, or --layout whole for one"
        )


def _is_concatenation(both: Tensor, first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor) or first.shape != second.shape:
        return False
    if both.numel() != 2 * first.numel() or both.numel() == 0:
        return False
    if first.ndim == 0:
        first, second = first[None], second[None]
    want = both.double().nan_to_num(0, 0, 0).flatten()
    joined = (torch.cat([first, second], axis).double().nan_to_num(0, 0, 0) for axis in range(first.ndim))
    return any((got.flatten() - want).norm() <= 1e-3 * want.norm() for got in joined)


def _arrays(signature: Signature, record: Arguments) -> list[Any]:
    tensors = [value for position, value in enumerate(record) if not signature.is_scalar(position)]
    return [leaf for leaf in tree_leaves(tensors) if is_array(leaf)]


def _index(signature: Signature, record: Arguments, index: Any) -> Arguments:
    def cut(position: int, value: Any) -> Any:
        # A number that was saved once goes to every call.
        if signature.is_scalar(position) and is_array(value) and math.prod(value.shape) == 1:
            return value
        return value if index is ... else map_arrays(part, value)

    def part(array: Any) -> Any:
        if isinstance(array, Tensor) and array.layout != torch.strided:
            array = array.to_dense()  # a sparse tensor has no slices
        # The ellipsis keeps NumPy from turning one element into a scalar.
        return array[index, ...] if array.ndim else array

    try:
        return signature.convert(tuple(itertools.starmap(cut, enumerate(record))))
    except QuantizationError:
        raise
    except (RuntimeError, TypeError, ValueError, OverflowError) as error:
        raise QuantizationError(
            f"holds {describe(record)}, which cannot be made arguments: {gist(error)}"
        ) from None
