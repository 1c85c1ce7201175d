"""torch.export with dynamic dimensions by default."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from ._trees import leaves, map_tensors


def export_dynamic(module: nn.Module, args: tuple[Any, ...], dynamic_shapes: Any = None) -> ExportedProgram:
    """Without `dynamic_shapes`, every dimension that the code leaves free is dynamic."""
    if dynamic_shapes is not None:
        return torch.export.export(module, _fresh(args), dynamic_shapes=dynamic_shapes)
    # Export fixes each size whose example is 1, so a batch of one is shown to it as two.
    if any(isinstance(leaf, Tensor) and _is_batch_of_one(leaf) for leaf in leaves(args)):
        # If the code needs a batch of one, it stays fixed. Any other error recurs below.
        with contextlib.suppress(Exception):
            program = _export(module, map_tensors(_doubled, args))
            expected, actual = _run(module, args), _run(program.module(), args)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
            return program
    return _export(module, args)


def _export(module: nn.Module, args: tuple[Any, ...]) -> ExportedProgram:
    args = _fresh(args)
    shapes: Any = ShapesCollection()
    for leaf in leaves(args):
        if isinstance(leaf, Tensor):
            shapes[leaf] = {axis: Dim.AUTO for axis, size in enumerate(leaf.shape) if size > 1}
    return torch.export.export(module, args, dynamic_shapes=shapes)


def _fresh(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Export would take a tensor that is passed twice for one input, and guard on the base of a view."""
    return tuple(map_tensors(lambda tensor: tensor.detach().clone(), args))


def _is_batch_of_one(tensor: Tensor) -> bool:
    return tensor.shape[:1] == (1,)


def _doubled(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor]) if _is_batch_of_one(tensor) else tensor


def _run(module: nn.Module, args: tuple[Any, ...]) -> list[Any]:
    """Changes neither the module's state, nor the inputs, nor the random generator."""
    with torch.no_grad(), torch.random.fork_rng():
        return leaves(copy.deepcopy(module)(*_fresh(args)))
