"""Ops that read, write or move elements by their places."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jitquant.fx._onnx.opset import (
    BOOL,
    INT64,
    Translations,
    arange,
    integer,
    integers,
    like,
    op,
    size,
)
from jitquant.fx._onnx.pointwise import floor_divide

aten = torch.ops.aten
_REDUCTIONS = {"none": "none", "sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


class _Selection(NamedTuple):
    """Advanced indexing in the terms of GatherND and ScatterND, which index the leading axes."""

    coordinates: Any
    indexed_first: list[int]  # The permutation of the tensor's axes.
    result_order: list[int]  # The permutation from the axes of GatherND's result to those of torch's.


def _select(rank: int, indices: Sequence[Any]) -> _Selection:
    by_axis: dict[int, Any] = {}
    axis = index_rank = 0
    for index in indices:
        if index is None:
            axis += 1
        elif index.dtype == BOOL:
            found = op.NonZero(index)
            for row in range(len(index.shape)):
                by_axis[axis + row] = op.Gather(found, integer(row))
            axis, index_rank = axis + len(index.shape), max(index_rank, 1)
        else:
            by_axis[axis] = op.Cast(index, to=INT64)
            axis, index_rank = axis + 1, max(index_rank, len(index.shape))
    common = op.Shape(functools.reduce(op.Add, by_axis.values()))
    columns = [op.Unsqueeze(op.Expand(index, common), [-1]) for index in by_axis.values()]
    axes, others = list(by_axis), [axis for axis in range(rank) if axis not in by_axis]
    # The indices' own axes take the place of adjacent indexed axes, and otherwise come first.
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    rest = list(range(index_rank, index_rank + len(others)))
    return _Selection(
        op.Concat(*columns, axis=-1), axes + others, [*rest[:place], *range(index_rank), *rest[place:]]
    )


def _permuted(values: Any, order: Sequence[int]) -> Any:
    return values if list(order) == sorted(order) else op.Transpose(values, perm=list(order))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _index(values: Any, indices: Sequence[Any]) -> Any:
    """The exporter's own takes every index for a mask if one is."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype != BOOL:
        return op.Gather(values, given[0][1], axis=given[0][0])
    selection = _select(len(values.shape), indices)
    gathered = op.GatherND(_permuted(values, selection.indexed_first), selection.coordinates)
    return _permuted(gathered, selection.result_order)


def _index_put(values: Any, indices: Sequence[Any], updates: Any, accumulate: bool = False) -> Any:
    selection = _select(len(values.shape), indices)
    target = _permuted(values, selection.indexed_first)
    shape = op.Shape(_permuted(op.GatherND(target, selection.coordinates), selection.result_order))
    if (surplus := len(updates.shape) - len(selection.result_order)) > 0:
        updates = op.Squeeze(updates, list(range(surplus)))
    updates = _permuted(op.Expand(like(updates, values), shape), _inverse(selection.result_order))
    result = op.ScatterND(target, selection.coordinates, updates, reduction="add" if accumulate else "none")
    return _permuted(result, _inverse(selection.indexed_first))


def _scatter_reduce(
    values: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True
) -> Any:
    """The exporter's own has no mean, and ONNX takes no source that is larger than the index."""
    target, index, source = (
        each if len(each.shape) else op.Reshape(each, [1]) for each in (values, index, source)
    )
    source = op.Slice(source, [0] * max(len(values.shape), 1), op.Shape(index))

    def scatter(into: Any, updates: Any, reduction: str) -> Any:
        return op.ScatterElements(into, index, updates, axis=dim, reduction=reduction)

    def filled(number: int, shaped: Any) -> Any:
        return op.Expand(like(number, values), op.Shape(shaped))

    if not include_self:
        # A maximum or minimum can start from any one of its own terms.
        start = source if reduce in ("amax", "amin") else filled(int(reduce == "prod"), index)
        target = scatter(target, start, "none")
    result = scatter(target, source, _REDUCTIONS[reduce])
    if reduce == "mean":
        counts = op.Max(scatter(filled(int(include_self), target), filled(1, index), "add"), like(1, values))
        result = floor_divide(result, counts, values.dtype) if values.dtype.is_integer() else result / counts
    return result if len(values.shape) else op.Squeeze(result)


def _scatter_with(reduce: str) -> Callable[..., Any]:
    return lambda values, dim, index, source: _scatter_reduce(values, dim, index, source, reduce)


def _diagonal(values: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """The exporter's own multiplies by a mask, so an infinity beside the diagonal spoils it."""
    rank = len(values.shape)
    axes = [dim1 % rank, dim2 % rank]
    moved = _permuted(values, [axis for axis in range(rank) if axis not in axes] + axes)
    row, column = max(-offset, 0), max(offset, 0)
    height, width = (size(values, axis) for axis in axes)
    steps = arange(op.Min(height - row, width - column))
    flat = op.Reshape(
        moved, op.Concat(op.Shape(moved, end=-2), integers([height * width]), axis=0), allowzero=1
    )
    return op.Gather(flat, (steps + row) * width + steps + column, axis=-1)


def _narrow(values: Any, dim: int, start: Any, length: Any) -> Any:
    start = integer(start)
    start = op.Where(start < 0, start + size(values, dim), start)
    return op.Slice(values, integers([start]), integers([start + integer(length)]), [dim])


def _repeat_interleave(values: Any, repeats: Any, dim: int | None = None, output_size: Any = None) -> Any:
    """The exporter's own repeats the whole axis if `repeats` is a size."""
    if dim is None:
        return repeat_each(op.Reshape(values, [-1]), 1, 0, repeats)
    return repeat_each(values, len(values.shape), dim % len(values.shape), repeats)


def repeat_each(values: Any, rank: int, axis: int, repeats: Any) -> Any:
    copies = op.Expand(op.Unsqueeze(values, [axis + 1]), integers([repeats] + [1] * (rank - 1 - axis)))
    factors = integers([repeats if each == axis else 1 for each in range(rank)])
    return op.Reshape(copies, op.Shape(values) * factors, allowzero=1)


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    """The exporter's own does not broadcast, as `x[:, :2] = 1` needs."""
    return op.Expand(op.CastLike(source, target), op.Shape(target))


def _pad(values: Any, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Any:
    rank = len(values.shape)
    margins = [*pad, *[0] * (2 * rank - len(pad))]
    before, after = margins[-2::-2], margins[-1::-2]
    if mode == "constant":
        return op.Pad(values, integers(before + after), None if value is None else like(value, values))
    if mode != "circular" and all(isinstance(each, int) and each >= 0 for each in pad):
        return op.Pad(values, integers(before + after), mode="edge" if mode == "replicate" else mode)
    # This opset has no circular mode, and ONNX would crop before it reflects.
    for axis in range(rank - len(pad) // 2, rank):
        length, first, last = size(values, axis), integer(before[axis]), integer(after[axis])
        places, zero = op.Range(-first, length + last, integer(1)), integer(0)
        if mode == "circular":
            start = op.Max(-first, zero)
            places = op.Mod(places - start, length - start + op.Min(last, zero)) + start
        elif mode == "reflect":
            places = (length - 1) - op.Abs((length - 1) - op.Abs(places))
        else:
            places = op.Min(op.Max(places, zero), length - 1)
        values = op.Gather(values, places, axis=axis)
    return values


def _masked_select(values: Any, mask: Any) -> Any:
    values = op.Expand(values, op.Shape(mask))
    return op.Compress(values, op.Reshape(op.Expand(mask, op.Shape(values)), [-1]))


INDEXING: Translations = {
    aten.masked_select.default: _masked_select,
    aten.copy.default: _copy,
    aten.diagonal.default: _diagonal,
    aten.diagonal_copy.default: _diagonal,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.narrow.default: _narrow,
    aten.pad.default: _pad,
    aten.repeat_interleave.self_int: _repeat_interleave,
    aten.scatter.src: _scatter_with("none"),
    aten.scatter_add.default: _scatter_with("sum"),
    aten.scatter_reduce.two: _scatter_reduce,
}
