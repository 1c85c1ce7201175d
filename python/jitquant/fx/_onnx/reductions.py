"""Reductions and scans: the shapes of `keepdim`, the dtypes of integers, and infinite terms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jitquant.fx._onnx.opset import (
    BOOL,
    INT64,
    Translations,
    arange,
    as_dtype,
    integer,
    integers,
    like,
    op,
    size,
)
from jitquant.fx._onnx.pointwise import is_infinite, logaddexp

aten = torch.ops.aten

Dims = Sequence[int] | int | None


def _reduce(reduction: Callable[..., Any], values: Any, rank: int, dim: Dims, keepdim: bool) -> Any:
    """No `dim`, like an empty one, means all of them."""
    dims = [dim] if isinstance(dim, int) else list(dim or ())
    # With a negative axis, ONNX Runtime does not reduce an empty tensor.
    axes = integers([each % rank for each in dims]) if dims and rank else None
    return reduction(values, axes, keepdims=keepdim)


def _accumulated(values: Any, dtype: int | None) -> Any:
    """torch adds and multiplies booleans and all integers as int64."""
    return as_dtype(values, INT64 if dtype in (None, -1) and not values.dtype.is_floating_point() else dtype)


def _total(reduction: Callable[..., Any]) -> Callable[..., Any]:
    def translate(values: Any, dim: Dims = None, keepdim: bool = False, dtype: int = -1) -> Any:
        return _reduce(reduction, _accumulated(values, dtype), len(values.shape), dim, keepdim)

    return translate


def _extreme(reduction: Callable[..., Any]) -> Callable[..., Any]:
    def translate(values: Any, dim: Dims = None, keepdim: bool = False) -> Any:
        if values.dtype != BOOL:
            return _reduce(reduction, values, len(values.shape), dim, keepdim)
        return op.Cast(
            _reduce(reduction, op.Cast(values, to=INT64), len(values.shape), dim, keepdim), to=BOOL
        )

    return translate


def _place_of(extreme: Callable[..., Any]) -> Callable[..., Any]:
    def translate(values: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        rank = len(values.shape)
        numbers = op.Cast(values, to=INT64) if values.dtype == BOOL else values
        if dim is not None and rank:
            return extreme(numbers, axis=dim % rank, keepdims=keepdim)
        place = extreme(op.Reshape(numbers, [-1]), keepdims=False)
        return op.Reshape(place, [1] * rank) if keepdim and rank else place

    return translate


def _with_place(reduction: Callable[..., Any], extreme: Callable[..., Any]) -> Callable[..., Any]:
    def translate(values: Any, dim: int, keepdim: bool = False) -> tuple[Any, Any]:
        return _extreme(reduction)(values, dim, keepdim), _place_of(extreme)(values, dim, keepdim)

    return translate


def _vector_norm(
    values: Any, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: int = -1
) -> Any:
    terms = as_dtype(values, dtype)

    def reduce(reduction: Callable[..., Any], terms: Any) -> Any:
        return _reduce(reduction, terms, len(values.shape), dim, keepdim)

    if ord in (1, 2):
        return reduce(op.ReduceL1 if ord == 1 else op.ReduceL2, terms)
    if math.isinf(ord):
        return reduce(op.ReduceMax if ord > 0 else op.ReduceMin, op.Abs(terms))
    if ord == 0:
        return reduce(op.ReduceSum, op.CastLike(op.Cast(terms, to=BOOL), terms))
    return op.Pow(reduce(op.ReduceSum, op.Pow(op.Abs(terms), like(ord, terms))), like(1 / ord, terms))


def _logsumexp(values: Any, dim: Dims, keepdim: bool = False) -> Any:
    rank = len(values.shape)
    peak = _reduce(op.ReduceMax, values, rank, dim, True)
    peak = op.Where(is_infinite(peak), like(0, values), peak)
    result = op.Log(_reduce(op.ReduceSum, op.Exp(values - peak), rank, dim, True)) + peak
    return result if keepdim else _reduce(op.ReduceSum, result, rank, dim, False)


def _cumsum(values: Any, dim: int, dtype: int = -1) -> Any:
    terms = _accumulated(values, dtype)
    return op.CumSum(terms, dim) if len(values.shape) else op.Identity(terms)


def _scan(values: Any, terms: Any, dim: int, combine: Callable[[Any, Any], Any], neutral: float) -> Any:
    """A parallel prefix sum over `terms`, which have the shape of `values`."""
    rank = len(values.shape)
    if not rank:
        return op.Identity(terms)
    dim %= rank
    longest = values.shape[dim] if isinstance(values.shape[dim], int) else 2**31 - 1
    places, nothing = arange(size(values, dim)), like(neutral, terms)
    for level in range(max(longest.bit_length(), 1)):
        sources = places - 2**level
        exists = op.Reshape(sources >= 0, [-1] + [1] * (rank - 1 - dim))
        earlier = op.Gather(terms, op.Max(sources, integer(0)), axis=dim)
        terms = combine(terms, op.Where(exists, earlier, nothing))
    return terms


def _cumprod(values: Any, dim: int, dtype: int = -1) -> Any:
    return _scan(values, _accumulated(values, dtype), dim, op.Mul, 1)


def _logcumsumexp(values: Any, dim: int) -> Any:
    """With one shift for the whole axis, as in the exporter's own, the early terms underflow."""
    return _scan(values, values, dim, logaddexp, -math.inf)


def _any_is(truth: bool) -> Callable[..., Any]:
    """`any` for True, and `all` for False. They count, as the maximum of no elements is not 0."""

    def translate(values: Any, dim: Dims = None, keepdim: bool = False) -> Any:
        matches = op.Cast(values, to=BOOL) if truth else op.Not(op.Cast(values, to=BOOL))
        counts = op.Cast(matches, to=INT64)
        if dim is None or isinstance(dim, int) or len(dim):
            counts = _reduce(op.ReduceSum, counts, len(values.shape), dim, keepdim)
        return counts > 0 if truth else op.Equal(counts, 0)

    return translate


def _stable_sort(values: Any, stable: bool | None = True, dim: int = -1, descending: bool = False) -> Any:
    """TopK puts equal elements in the order of their indices."""
    if not len(values.shape):
        return op.Identity(values), integer(0)
    return op.TopK(values, integers([size(values, dim)]), axis=dim, largest=descending)


REDUCTIONS: Translations = {
    aten.sort.stable: _stable_sort,
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), _any_is(True)),
    **dict.fromkeys((aten.all.default, aten.all.dim, aten.all.dims), _any_is(False)),
    aten.cumprod.default: _cumprod,
    aten.amax.default: _extreme(op.ReduceMax),
    aten.amin.default: _extreme(op.ReduceMin),
    aten.max.default: _extreme(op.ReduceMax),
    aten.min.default: _extreme(op.ReduceMin),
    aten.argmax.default: _place_of(op.ArgMax),
    aten.argmin.default: _place_of(op.ArgMin),
    aten.max.dim: _with_place(op.ReduceMax, op.ArgMax),
    aten.min.dim: _with_place(op.ReduceMin, op.ArgMin),
    aten.sum.default: _total(op.ReduceSum),
    aten.sum.dim_IntList: _total(op.ReduceSum),
    aten.prod.default: _total(op.ReduceProd),
    aten.prod.dim_int: _total(op.ReduceProd),
    aten.mean.dim: _total(op.ReduceMean),
    aten.cumsum.default: _cumsum,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.logcumsumexp.default: _logcumsumexp,
    aten.logsumexp.default: _logsumexp,
}
