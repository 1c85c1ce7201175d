"""Where torch's ops mean more than ONNX's: edits to a program that close the gap, and refusals."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, is_concrete_int, statically_known_true

from jitquant._base.errors import QuantizationError
from jitquant.fx._aten.aliases import find_state
from jitquant.fx._aten.nodes import all_nodes, arguments, op_name, set_argument
from jitquant.fx._onnx.translations import for_each

aten = torch.ops.aten


def adapt(program: ExportedProgram) -> None:
    _refuse_what_would_be_lost(program)
    _state_fixed_sizes(program)
    _squeeze_only_ones(program)
    _concatenate_only_equal_ranks(program)
    _widen_indices_of_bags(program)


def _refuse_what_would_be_lost(program: ExportedProgram) -> None:
    """The exporter drops these without a word, or writes a file that cannot run."""
    for node in find_state(program.module()):
        kind = "attribute" if node.op == "get_attr" else "input"
        raise QuantizationError(
            f"a call changes the {kind} '{node.target}', and an ONNX model has no state: "
            "take the old value as an input, and return the new one"
        )
    for node in all_nodes(program.graph_module):
        if arguments(node).get("divisor_override") is not None:
            raise QuantizationError(f"'{node.name}' has a divisor_override, which ONNX pools lack")
        factors = [arguments(node).get(name) for name in ("scales", "scales_d", "scales_h", "scales_w")]
        if any(isinstance(factor, float) and not factor.is_integer() for factor in factors):
            raise QuantizationError(f"'{node.name}' resizes by both a size and a fraction; ONNX takes one")
        if _pads_past_its_stride(node):
            raise QuantizationError(
                f"'{node.name}' has an output_padding as large as its stride, which ONNX Runtime refuses"
            )


def _pads_past_its_stride(node: Node) -> bool:
    given = arguments(node)
    if "output_padding" not in given or not given.get("transposed", True):
        return False
    dims = given["weight"].meta["val"].dim() - 2
    paddings, strides = (for_each(dims, given[name]) for name in ("output_padding", "stride"))
    return any(padding >= stride for padding, stride in zip(paddings, strides, strict=True))


def _sizes_that_count_pieces(program: ExportedProgram) -> set[Any]:
    """A program guards the number of a split's pieces. ONNX has no guards, and would keep the example's."""
    splits = [arguments(node) for node in all_nodes(program.graph_module) if node.target is aten.split.Tensor]
    return {
        symbol
        for split in splits
        if isinstance(split["split_size"], int)
        for symbol in free_symbols(split["self"].meta["val"].shape[split["dim"]])
    }


def _squeeze_only_ones(program: ExportedProgram) -> None:
    """torch passes over a dimension whose size is not 1, where ONNX fails."""
    for node in all_nodes(program.graph_module):
        if node.target in (aten.squeeze.dim, aten.squeeze.dims):
            source, named = arguments(node).values()
            shape = source.meta["val"].shape
            dims = [named] if isinstance(named, int) else named
            ones = [dim for dim in dims if shape and statically_known_true(shape[dim] == 1)]
            if len(ones) < len(dims):
                node.target = aten.squeeze.dims if ones else aten.alias.default
                node.args, node.kwargs = (source, ones) if ones else (source,), {}


def _state_fixed_sizes(program: ExportedProgram) -> None:
    """An input's size that the code fixed is still a symbol, and ONNX needs a number for an LSTM's width."""
    counting = _sizes_that_count_pieces(program)
    for node in program.graph.find_nodes(op="placeholder"):
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            fixed = [
                isinstance(size, torch.SymInt) and (is_concrete_int(size) or free_symbols(size) & counting)
                for size in value.shape
            ]
            if any(fixed):
                sizes = [
                    int(size) if is_fixed else size for size, is_fixed in zip(value.shape, fixed, strict=True)
                ]
                node.meta["val"] = value.new_empty(sizes)


def _concatenate_only_equal_ranks(program: ExportedProgram) -> None:
    """torch passes over an empty vector, as code that starts from `torch.empty(0)` expects."""
    for node in all_nodes(program.graph_module):
        if op_name(node) in ("cat", "concat", "concatenate"):
            rank, parts = node.meta["val"].dim(), arguments(node)["tensors"]
            set_argument(node, "tensors", [part for part in parts if part.meta["val"].dim() == rank])


def _widen_indices_of_bags(program: ExportedProgram) -> None:
    """The exporter's bags take only int64."""
    for node in all_nodes(program.graph_module):
        if "embedding_bag" in op_name(node):
            for name in ("indices", "offsets"):
                narrow = arguments(node)[name]
                if narrow.meta["val"].dtype != torch.int64:
                    with node.graph.inserting_before(node):
                        wide = node.graph.call_function(
                            aten._to_copy.default, (narrow,), {"dtype": torch.int64}
                        )
                    wide.meta["val"] = narrow.meta["val"].long()
                    set_argument(node, name, wide)
