"""The sizes that an ExecuTorch file takes. It plans its memory ahead, so each has an upper bound."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils._pytree import tree_map

from jitquant._base.errors import QuantizationError
from jitquant._base.trees import copied, tensors_in

_HEADROOM = 2  # the inputs are a sample, and not all that will come


@dataclass(frozen=True)
class InputShape:
    name: str
    dtype: Any
    least: tuple[int, ...]
    most: tuple[int, ...]

    def __str__(self) -> str:
        sizes = (str(a) if a == b else f"{a}..{b}" for a, b in zip(self.least, self.most, strict=True))
        return f"{self.name}: {str(self.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"

    def takes(self, tensor: Tensor) -> bool:
        return (tensor.dtype, tensor.dim()) == (self.dtype, len(self.most)) and all(
            a <= size <= b for a, size, b in zip(self.least, tensor.shape, self.most, strict=True)
        )

    def dynamic_dims(self) -> dict[int, Any]:
        return {axis: Dim.AUTO(max=most) for axis, most in enumerate(self.most) if self.least[axis] != most}


def input_shapes(program: ExportedProgram) -> list[InputShape]:
    """One for each tensor among the arguments."""
    given = {
        spec.arg.name for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT
    }
    shapes = []
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in given and isinstance(value := node.meta.get("val"), Tensor):
            ranges = [_range_of(size, program, node.name, axis) for axis, size in enumerate(value.shape)]
            least, most = tuple(a for a, _ in ranges), tuple(b for _, b in ranges)
            shapes.append(InputShape(node.name, value.dtype, least, most))
    return shapes


def _range_of(size: Any, program: ExportedProgram, name: str, axis: int) -> tuple[int, int]:
    if is_concrete_int(size):
        return int(size), int(size)
    bounds = program.range_constraints[size.node.expr]
    if not bounds.upper.is_Integer:
        raise QuantizationError(
            f"dimension {axis} of '{name}' is dynamic, and ExecuTorch needs its largest size: "
            "give it a max, as in torch.export.Dim.AUTO(max=512)"
        )
    # torch.export takes every dynamic size to be at least 2, unless it is told otherwise.
    return 1 if bounds.lower <= 2 else int(bounds.lower), int(bounds.upper)


def shapes_seen_in(calls: Iterable[tuple[Any, ...]]) -> tuple[tuple[Any, ...], Any]:
    """An example among `calls`, and `dynamic_shapes` that free each size in which they differ."""
    example: tuple[Any, ...] = ()
    shapes: set[tuple[tuple[int, ...], ...]] = set()
    for args in calls:
        # Export fixes each size whose example is 1.
        if not shapes or _sizes_above_one(args) > _sizes_above_one(example):
            example = copied(args)
        shapes.add(tuple(tuple(tensor.shape) for tensor in tensors_in(args)))
    ranks = [tensor.dim() for tensor in tensors_in(example)]
    alike = [shape for shape in shapes if list(map(len, shape)) == ranks]
    dims = (
        {
            axis: Dim.AUTO(max=_HEADROOM * max(sizes))
            for axis, sizes in enumerate(zip(*of_one_tensor, strict=True))
            if len(set(sizes)) > 1
        }
        for of_one_tensor in zip(*alike, strict=True)
    )
    return example, tree_map(lambda leaf: next(dims) if isinstance(leaf, Tensor) else None, example)


def _sizes_above_one(args: tuple[Any, ...]) -> int:
    return sum(size > 1 for tensor in tensors_in(args) for size in tensor.shape)
