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
        if op_name(node).endswith("_aa") and arguments(node)["align_corners"]:
            raise QuantizationError(
                f"'{node.name}' antialiases with aligned corners, which ONNX does otherwise"
            )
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


def _squeezed_dims(node: Node) -> list[int]:
    if node.target not in (aten.squeeze.dim, aten.squeeze.dims):
        return []
    _, named = arguments(node).values()
    return [named] if isinstance(named, int) else list(named)


def _sizes_that_decide(program: ExportedProgram) -> set[Any]:
    """A program guards a split's number of pieces, and a squeeze's rank. ONNX would keep the example's."""
    symbols: set[Any] = set()
    for node in all_nodes(program.graph_module):
        given = arguments(node)
        is_counted = node.target is aten.split.Tensor and isinstance(given["split_size"], int)
        for dim in [given["dim"]] if is_counted else _squeezed_dims(node):
            if shape := given["self"].meta["val"].shape:
                symbols.update(free_symbols(shape[dim]))
    return symbols


def _squeeze_only_ones(program: ExportedProgram) -> None:
    """torch passes over a dimension whose size is not 1, where ONNX fails."""
    for node in all_nodes(program.graph_module):
        if dims := _squeezed_dims(node):
            source = arguments(node)["self"]
            shape = source.meta["val"].shape
            ones = [dim for dim in dims if shape and statically_known_true(shape[dim] == 1)]
            if len(ones) < len(dims):
                node.target = aten.squeeze.dims if ones else aten.alias.default
                node.args, node.kwargs = (source, ones) if ones else (source,), {}


def _state_fixed_sizes(program: ExportedProgram) -> None:
    """An input's size that the code fixed is still a symbol, and ONNX needs a number for an LSTM's width."""
    deciding = _sizes_that_decide(program)
    for node in program.graph.find_nodes(op="placeholder"):
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            fixed = [
                isinstance(size, torch.SymInt) and (is_concrete_int(size) or free_symbols(size) & deciding)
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
