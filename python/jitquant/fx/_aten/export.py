"""torch.export with dynamic dimensions by default."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_leaves, tree_map_only

from jitquant._base.errors import QuantizationError
from jitquant._base.trees import copied, tensors_in

ExampleInputs = tuple[Any, ...] | list[Any] | Tensor


def as_arguments(example_inputs: ExampleInputs) -> tuple[Any, ...]:
    if not isinstance(example_inputs, tuple | list | Tensor):
        raise TypeError(
            f"example_inputs must be a tuple of positional arguments, not {type(example_inputs).__name__}"
        )
    return (example_inputs,) if isinstance(example_inputs, Tensor) else tuple(example_inputs)


@contextlib.contextmanager
def reporting_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise QuantizationError(
            f"the model could not be exported with these example inputs: {error}"
        ) from error


def export_dynamic(module: nn.Module, args: tuple[Any, ...], dynamic_shapes: Any = None) -> ExportedProgram:
    """Without `dynamic_shapes`, every dimension that the code leaves free is dynamic."""
    if dynamic_shapes is not None:
        return torch.export.export(module, _fresh(args), dynamic_shapes=dynamic_shapes)
    # Export fixes each size whose example is 1, so a batch of one is shown to it as two.
    if any(map(_is_batch_of_one, tensors_in(args))):
        # If the code needs a batch of one, it stays fixed. Any other error recurs below.
        with contextlib.suppress(Exception):
            program = _export(module, tree_map_only(Tensor, _doubled, args))
            expected, actual = _run(module, args), _run(program.module(), args)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
            return program
    return _export(module, args)


def _export(module: nn.Module, args: tuple[Any, ...]) -> ExportedProgram:
    args = _fresh(args)
    shapes: Any = ShapesCollection()
    for tensor in tensors_in(args):
        shapes[tensor] = {axis: Dim.AUTO for axis, size in enumerate(tensor.shape) if size > 1}
    return torch.export.export(module, args, dynamic_shapes=shapes)


def _fresh(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Export would take a tensor that is passed twice for one input, and guard on the base of a view."""
    return tuple(copied(args))


def _is_batch_of_one(tensor: Tensor) -> bool:
    return tensor.shape[:1] == (1,)


def _doubled(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor]) if _is_batch_of_one(tensor) else tensor


def _run(module: nn.Module, args: tuple[Any, ...]) -> list[Any]:
    """Changes neither the module's state, nor the inputs, nor the random generator."""
    with torch.no_grad(), torch.random.fork_rng():
        return tree_leaves(copy.deepcopy(module)(*_fresh(args)))
