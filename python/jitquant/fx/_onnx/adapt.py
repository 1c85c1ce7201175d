"""Where torch's ops mean more than ONNX's: edits to a program that close the gap."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, is_concrete_int, statically_known_true

from jitquant.fx._aten.control_flow import results_of
from jitquant.fx._aten.nodes import all_nodes, arguments, dtype_of, op_name, set_argument
from jitquant.fx._onnx.opset import for_each

aten = torch.ops.aten


def adapt(program: ExportedProgram) -> None:
    _state_fixed_sizes(program)
    _squeeze_only_ones(program)
    _concatenate_only_equal_ranks(program)
    _stack_only_equal_dtypes(program)
    _widen_indices_of_bags(program)
    _take_angles_by_atan2(program)
    _add_masks_by_or(program)
    _give_max_pools_a_value_for_each_axis(program)
    _return_none_for_constants(program)


def _squeezed_dims(node: Node) -> list[int]:
    if node.target not in (aten.squeeze.dim, aten.squeeze.dims):
        return []
    _, named = arguments(node).values()
    return [named] if isinstance(named, int) else list(named)


def _sizes_that_decide(program: ExportedProgram) -> set[Any]:
    """A program guards a split's pieces, and a squeeze's rank. ONNX would keep the example's."""
    symbols: set[Any] = set()
    for node in all_nodes(program.graph_module):
        given = arguments(node)
        is_counted = node.target is aten.tensor_split.sections or (
            node.target is aten.split.Tensor and isinstance(given["split_size"], int)
        )
        # Whether the spectrum is cut or padded depends on its size.
        is_resized = node.target is aten.fft_irfft.default and isinstance(given["n"], int)
        for dim in [given["dim"]] if is_counted or is_resized else _squeezed_dims(node):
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


def _stack_only_equal_dtypes(program: ExportedProgram) -> None:
    for node in all_nodes(program.graph_module):
        if node.target is aten.stack.default:
            dtype = dtype_of(node)
            parts = [
                part if dtype_of(part) == dtype else _insert(node, aten._to_copy.default, part, dtype=dtype)
                for part in arguments(node)["tensors"]
            ]
            set_argument(node, "tensors", parts)


def _widen_indices_of_bags(program: ExportedProgram) -> None:
    """The exporter's bags take only int64."""
    for node in all_nodes(program.graph_module):
        if "embedding_bag" in op_name(node):
            for name in ("indices", "offsets"):
                narrow = arguments(node)[name]
                if narrow.meta["val"].dtype != torch.int64:
                    set_argument(node, name, _insert(node, aten._to_copy.default, narrow, dtype=torch.int64))


def _take_angles_by_atan2(program: ExportedProgram) -> None:
    """The exporter's angle of a negative real is -pi, and it takes no translation for a complex op."""
    for node in all_nodes(program.graph_module):
        if node.target is aten.angle.default and (source := arguments(node)["self"]).meta["val"].is_complex():
            parts = _insert(node, aten.view_as_real.default, _insert(node, aten.resolve_conj.default, source))
            node.target = aten.atan2.default
            node.args = tuple(_insert(node, aten.select.int, parts, -1, part) for part in (1, 0))


def _add_masks_by_or(program: ExportedProgram) -> None:
    unions = {aten.add.Tensor: aten.logical_or.default, aten.add_.Tensor: aten.logical_or_.default}
    for node in all_nodes(program.graph_module):
        if node.target in unions and dtype_of(node) == torch.bool and arguments(node)["alpha"] == 1:
            node.target, node.args, node.kwargs = unions[node.target], node.args[:2], {}


def _give_max_pools_a_value_for_each_axis(program: ExportedProgram) -> None:
    for node in all_nodes(program.graph_module):
        if pool := re.match(r"max_pool(\d)d", op_name(node)):
            for name in ("kernel_size", "stride", "padding", "dilation"):
                if given := arguments(node)[name]:
                    set_argument(node, name, for_each(int(pool[1]), given))


def _return_none_for_constants(program: ExportedProgram) -> None:
    """A constant is no output of the file, and None is the only one that the exporter takes."""
    results = (result if isinstance(result, Node) else None for result in results_of(program.graph_module))
    program.graph.output_node().args = (tuple(results),)


def _insert(user: Node, target: Any, source: Node, *args: Any, **kwargs: Any) -> Node:
    with user.graph.inserting_before(user):
        node = user.graph.call_function(target, (source, *args), kwargs)
    node.meta["val"] = target(source.meta["val"], *args, **kwargs)
    return node
