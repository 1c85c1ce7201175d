"""Turns an `if` that is decided at run time into a `cond`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from jitquant.fx._aten.torch_private import rehearsal
from jitquant.fx._script.python_ops import negation
from jitquant.fx._script.quantized import Quantized
from jitquant.fx._script.sizes import Number
from jitquant.fx._script.values import have_one_structure, items, map_parts, parts, with_parts

# Takes the values from around the `if`, and returns its results.
Branch = Callable[[Any], Any]

_SYMBOLS = (SymInt, SymBool, SymFloat)


class NoCond(ValueError):
    """The branches cannot both be kept. Nothing has been added to the graph."""


def depends_on_data(predicate: SymBool) -> bool:
    return has_free_unbacked_symbols(predicate)


def cond(predicate: SymBool, branches: Sequence[Branch], outer: Any) -> Any:
    try:
        with rehearsal(predicate):
            first, second = (branch(map_parts(lambda part: part, outer)) for branch in branches)
    except Exception as error:
        raise NoCond(f"one of its branches fails: {error}") from error
    if not have_one_structure(first, second):
        raise NoCond("its branches give different kinds of results")

    qparams = {
        id(part)
        for x in items([first, second])
        if isinstance(x, Quantized)
        for part in (x.scale, x.zero_point)
    }
    results, passed = parts(first), []
    for i, (a, b) in enumerate(zip(parts(first), parts(second), strict=True)):
        if _must_pass_through(a, b, predicate, is_qparam=id(a) in qparams):
            passed.append(i)
        elif isinstance(a, bool | SymBool) and a is not b:
            results[i] = (predicate & a) | (negation(predicate) & b)
    if not passed:
        return with_parts(first, results)

    # cond wants each tensor and size that a branch uses as an operand, and once only.
    used = {id(part): part for part in parts(outer) if isinstance(part, (Tensor, *_SYMBOLS))}

    def body(branch: Branch) -> Callable[..., tuple[Tensor, ...]]:
        def run(*operands: Any) -> tuple[Tensor, ...]:
            inner = {
                key: operand.item() if isinstance(used[key], SymBool | SymFloat) else operand
                for key, operand in zip(used, operands, strict=True)
            }
            outputs = parts(branch(map_parts(lambda part: inner.get(id(part), part), outer)))
            return tuple(_fresh_tensor(outputs[i]) for i in passed)

        return run

    operands = tuple(_fresh_tensor(p) if isinstance(p, SymBool | SymFloat) else p for p in used.values())
    outputs = torch.ops.higher_order.cond(predicate, *map(body, branches), operands)
    for i, output in zip(passed, outputs, strict=True):
        results[i] = output if isinstance(results[i], Tensor) or id(results[i]) in qparams else output.item()
    return with_parts(first, results)


def _must_pass_through(a: Any, b: Any, predicate: SymBool, *, is_qparam: bool) -> bool:
    """Whether a result has to be an output of the cond, as it cannot be told from outside."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if (a.dtype, a.dim()) != (b.dtype, b.dim()):
            raise NoCond("its branches give tensors of different dtypes or ranks")
        if not depends_on_data(predicate) and not all(map(_is_equal, a.shape, b.shape)):
            raise NoCond("its branches give tensors of different shapes")
        return True
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        raise NoCond("only one of its branches gives a tensor")
    is_symbolic = isinstance(a, _SYMBOLS) or isinstance(b, _SYMBOLS)
    if not is_symbolic and a == b:
        return False
    if not (isinstance(a, (int, float, *_SYMBOLS)) and isinstance(b, (int, float, *_SYMBOLS))):
        raise NoCond(f"its branches give {a!r} and {b!r}")
    if is_qparam or depends_on_data(predicate):
        return True
    if isinstance(a, bool | SymBool) and not any(
        isinstance(x, SymBool) and depends_on_data(x) for x in (a, b)
    ):
        return False
    raise NoCond("its branches give different numbers")


def _is_equal(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def _fresh_tensor(value: Any) -> Tensor:
    """The results of a cond may not be views of its operands, and their strides must agree."""
    if isinstance(value, Tensor):
        return value.clone(memory_format=torch.contiguous_format)
    return Number.of(value).tensor()
