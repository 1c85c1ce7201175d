"""Calls of a program in ONNX and ExecuTorch, whose files take and return flat lists of tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.utils._pytree import tree_leaves, tree_unflatten

from jitquant._base.trees import tensors_in


def output_arguments(program: ExportedProgram) -> list[Any]:
    """One for each leaf of the result. A file has no output for a ConstantArgument."""
    return [spec.arg for spec in program.graph_signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]


class FlatCalls:
    def __init__(self, program: ExportedProgram, example: tuple[Any, ...]) -> None:
        self._fixed = _non_tensors(tree_leaves(example))
        self._outputs, self._spec = output_arguments(program), program.call_spec

    @property
    def output_names(self) -> list[str]:
        """Of the nodes whose values the file returns."""
        return [arg.name for arg in self._outputs if not isinstance(arg, ConstantArgument)]

    def inputs(self, args: tuple[Any, ...]) -> list[Tensor]:
        given = self._spec.in_spec.flatten_up_to((args, {}))  # with keys in the example's order
        if _non_tensors(given) != self._fixed:
            raise ValueError(f"the arguments that are no tensors are fixed at {self._fixed}")
        return tensors_in(given)

    def result(self, outputs: Iterable[Any]) -> Any:
        results = iter(outputs)
        leaves = [arg.value if isinstance(arg, ConstantArgument) else next(results) for arg in self._outputs]
        return tree_unflatten(leaves, self._spec.out_spec)


def _non_tensors(leaves: list[Any]) -> list[Any]:
    return [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
