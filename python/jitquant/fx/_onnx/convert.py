"""An ExportedProgram with `quantized_decomposed` ops as a serialized ONNX model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.fx.experimental.symbolic_shapes import free_symbols, is_concrete_int, statically_known_true
from torch.jit import ScriptModule

from jitquant._base.errors import QuantizationError, gist
from jitquant._base.notes import no_deprecation_warnings, only_errors_from, quietly
from jitquant._base.state import preserved
from jitquant._base.trees import copied
from jitquant.fx._aten.aliases import find_state
from jitquant.fx._aten.nodes import all_nodes, arguments
from jitquant.fx._aten.torch_private import free_sequence_lengths, script_parameters
from jitquant.fx._onnx.names import leaf_names, name_dimensions, name_values
from jitquant.fx._onnx.translations import OPSET, TRANSLATIONS

aten = torch.ops.aten


def to_onnx(
    program: ExportedProgram, source: ScriptModule, example: tuple[Any, ...], metadata: Mapping[str, str]
) -> bytes:
    """`program` was made from `source` and `example`, which give the names."""
    _refuse_what_would_be_lost(program)
    _state_fixed_sizes(program)
    _squeeze_only_ones(program)
    try:
        try:
            model = _translate(program, optimize=True)
        except Exception:  # The optimizer fails on some sound graphs, such as a chunk of a dynamic dimension.
            model = _translate(program, optimize=False)
        name_values(model, _input_names(source, example), _output_names(program, source, example))
        name_dimensions(model)
        model.metadata_props.update(metadata)
        contents: bytes = ir.to_proto(model).SerializeToString()
        onnx.checker.check_model(contents)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise QuantizationError(f"the model could not be written as ONNX: {gist(cause)}") from error
    return contents


def output_arguments(program: ExportedProgram) -> list[Any]:
    """One for each leaf of the result. An ONNX model has no output for a ConstantArgument."""
    return [spec.arg for spec in program.graph_signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]


def _input_names(source: ScriptModule, example: tuple[Any, ...]) -> list[str]:
    arguments = {name: value for (name, _), value in zip(script_parameters(source), example, strict=False)}
    return [name for name, leaf in leaf_names(arguments) if isinstance(leaf, torch.Tensor)]


def _output_names(program: ExportedProgram, source: ScriptModule, example: tuple[Any, ...]) -> list[str]:
    # Only a call shows the fields of a named tuple.
    with preserved(source) as running, torch.no_grad(), quietly():
        leaves = leaf_names(running(*copied(example)), "output")
    pairs = zip(leaves, output_arguments(program), strict=True)
    return [name for (name, _), argument in pairs if not isinstance(argument, ConstantArgument)]


def _refuse_what_would_be_lost(program: ExportedProgram) -> None:
    """The exporter drops these without a word."""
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


def _translate(program: ExportedProgram, *, optimize: bool) -> ir.Model:
    # The exporter logs what it skips, such as the ops of torchvision, and none of it is about the model.
    logs = only_errors_from("torch.onnx", "onnxscript", "onnx_ir")
    with logs, no_deprecation_warnings(), free_sequence_lengths():
        exported = torch.onnx.export(
            program,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            optimize=optimize,
            verbose=False,
        )
    assert exported is not None
    return exported.model
