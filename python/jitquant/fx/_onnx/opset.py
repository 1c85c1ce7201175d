"""ONNX's ops, and the small steps that many translations share.

A translation gets graph values for tensors and sizes, and Python numbers for constants. The exporter has
already promoted their dtypes. Only these arguments have a `dtype` and a `shape`: beside any other value, a
Python number is taken for float32 or int64, unless it goes through `like`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnxscript import ir, opset18

OPSET = 18
op: Any = opset18  # Its annotations are those of eager mode, where the exporter passes graph values.
BOOL, INT64, FLOAT, DOUBLE = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE

Translations = dict[Any, Callable[..., Any]]


def constant(number: Any, dtype: ir.DataType) -> Any:
    return op.Constant(value=ir.tensor(number, dtype=dtype))


def like(value: Any, other: Any) -> Any:
    """A number or a graph value, in the dtype of `other`."""
    if isinstance(value, ir.Value):
        return value if value.dtype is not None and value.dtype == other.dtype else op.CastLike(value, other)
    if other.dtype is not None and (other.dtype.is_floating_point() or isinstance(value, bool)):
        return constant(value, other.dtype)
    return op.CastLike(constant(value, DOUBLE if isinstance(value, float) else INT64), other)


def as_dtype(values: Any, dtype: int | None) -> Any:
    """The exporter passes -1 for a `dtype` that is None."""
    return values if dtype in (None, -1) else op.Cast(values, to=dtype)


def integer(number: Any) -> Any:
    return op.Constant(value_int=number) if isinstance(number, int) else number


def integers(numbers: Sequence[Any]) -> Any:
    """A vector of constants and sizes."""
    if all(isinstance(number, int) for number in numbers):
        return constant(list(numbers), INT64)
    return op.Concat(*(op.Reshape(integer(number), [1]) for number in numbers), axis=0)


def size(values: Any, axis: int) -> Any:
    return op.Gather(op.Shape(values), integer(axis))


def arange(count: Any) -> Any:
    return op.Range(integer(0), integer(count), integer(1))


def for_each(dims: int, values: Sequence[int] | int) -> list[int]:
    """torch takes one value for all dimensions."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * (dims // len(listed))
