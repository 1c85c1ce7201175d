"""Arithmetic on sizes in a traced graph.

    size(x, 1) -> NumToTensor -> mul -> Int -> view

The tracer computes with sizes as tensors. To torch.export that would be data, about which it knows nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

_EXACT: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "div": lambda a, b, mode=None: a // b if mode == "floor" or (mode and a >= 0 and b > 0) else None,
    "detach": lambda a: a,
}
_TAKE_NUMBERS = ("add", "sub", "mul", "div")


@dataclass
class Number:
    """A tensor of no dimensions whose value is known, perhaps as a symbol."""

    value: Any
    dtype: torch.dtype | None  # None if it promotes like a Python number.
    # A constant of the graph, which is what a Python number becomes in a saved file.
    is_literal: bool = field(default=False, compare=False)

    def tensor(self) -> Tensor:
        dtype = self.dtype or torch.result_type(torch.empty((), dtype=torch.bool), self.value)
        return torch.scalar_tensor(self.value, dtype=dtype)

    @staticmethod
    def of(value: Any) -> Number:
        if isinstance(value, bool | torch.SymBool):
            return Number(value, torch.bool)
        return Number(value, torch.int64 if _is_whole(value) else torch.float64)


def compute(kind: str, args: list[Any]) -> Number | None:
    """The result of a tensor op on whole numbers, if it is a whole number too."""
    name = _name(kind)
    values = [arg.value if isinstance(arg, Number) else arg for arg in args]
    if name not in _EXACT or not all(_is_whole(value) or isinstance(value, str) for value in values):
        return None
    result = _EXACT[name](*values)
    return None if result is None else Number(result, torch.int64)


def as_operand(kind: str, args: list[Any]) -> list[Any]:
    """Turns `x * tensor(2)` back into `x * 2`, where TorchScript does so or both have the same dtype."""
    if _name(kind) not in _TAKE_NUMBERS or not isinstance(args[1], Number):
        return args
    first, number, *rest = args
    is_plain_op = not kind.endswith("_") and not (kind == "aten::div" and rest)
    is_same = isinstance(first, Tensor) and (
        number.dtype is None or (first.dim() > 0 and first.is_floating_point())
    )
    return [first, number.value, *rest] if is_same or (number.is_literal and is_plain_op) else args


def _name(kind: str) -> str:
    return kind.removeprefix("aten::").removesuffix("_")


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | torch.SymInt) and not isinstance(value, bool)
