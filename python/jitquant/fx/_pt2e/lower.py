"""Rewrites like-ops for a backend that has none.

    ones_like(x)  ->  ones([x.size(0), 8])

Nothing is evaluated, so shapes stay dynamic and no random or empty tensor is frozen.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

aten = torch.ops.aten

# Called with a size, the op's own arguments, and the options of a tensor.
Factory = Callable[..., Tensor]


def lower_like_ops(program: ExportedProgram) -> ExportedProgram:
    """Returns a functional copy of `program` in which each like-op is sizes plus a factory."""
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program must be an ExportedProgram, not {type(program).__name__}: export it first")
    like: dict[str, Factory] = {
        "zeros_like": torch.zeros,
        "ones_like": torch.ones,
        "full_like": torch.full,
        "rand_like": torch.rand,
        "randn_like": torch.randn,
        "randint_like": _randint,
    }
    new: dict[str, Factory] = {
        "new_empty": torch.empty,
        "new_zeros": torch.zeros,
        "new_ones": torch.ones,
        "new_full": torch.full,
    }
    lowerings: dict[str, Callable[..., Tensor]] = {"empty_like": _lower_empty_like}
    lowerings |= {name: partial(_lower_like, factory) for name, factory in like.items()}
    lowerings |= {name: partial(_lower_new, factory) for name, factory in new.items()}
    table = {
        getattr(getattr(aten, name), overload): lowering
        for name, lowering in lowerings.items()
        for overload in getattr(aten, name).overloads()
        if not overload.endswith("out")  # Functionalization has replaced these.
    }
    with torch.no_grad():
        lowered: ExportedProgram = program.run_decompositions(table)
    return lowered


def _lower_empty_like(x: Tensor, memory_format: torch.memory_format | None = None, **options: Any) -> Tensor:
    return torch.empty_permuted(x.shape, _dim_order(x, memory_format), **_options(x, options))


def _lower_like(
    factory: Factory, x: Tensor, *args: Any, memory_format: torch.memory_format | None = None, **options: Any
) -> Tensor:
    order = _dim_order(x, memory_format)
    result = factory([x.shape[axis] for axis in order], *args, **_options(x, options))
    return result if order == sorted(order) else result.permute([order.index(axis) for axis in sorted(order)])


def _lower_new(factory: Factory, x: Tensor, *args: Any, **options: Any) -> Tensor:
    return factory(*args, **_options(x, options))


def _randint(size: Sequence[int], *bounds: Any, **options: Any) -> Tensor:
    if isinstance(bounds[-1], Tensor):  # No factory takes its bound from a tensor.
        wide_options: dict[str, Any] = options | {"dtype": torch.int64}
        wide = torch.randint(2**62, size, **wide_options)
        return (wide % bounds[-1].long()).to(options["dtype"])
    low, high = bounds if len(bounds) == 2 else (0, *bounds)
    return torch.randint(low, high, size, **options)


def _options(x: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": x.dtype, "device": x.device} | {k: v for k, v in given.items() if v is not None}


def _dim_order(x: Tensor, memory_format: torch.memory_format | None) -> list[int]:
    """The result's dimensions from the outermost in memory to the innermost."""
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return [0, *range(2, x.dim()), 1]
    if memory_format == torch.contiguous_format:
        return list(range(x.dim()))
    return list(x.dim_order())
