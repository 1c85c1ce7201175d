"""An ExportedProgram with `quantized_decomposed` ops as a serialized ONNX model."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument
from torch.jit import ScriptModule

from jitquant._base.errors import QuantizationError, gist
from jitquant._base.notes import no_deprecation_warnings, only_errors_from, quietly
from jitquant._base.state import preserved
from jitquant._base.trees import copied
from jitquant.fx._aten.flat_calls import output_arguments
from jitquant.fx._aten.torch_private import free_sequence_lengths, script_parameters
from jitquant.fx._onnx.adapt import adapt
from jitquant.fx._onnx.names import leaf_names, name_dimensions, name_values
from jitquant.fx._onnx.opset import OPSET
from jitquant.fx._onnx.refusals import refuse_what_would_be_lost
from jitquant.fx._onnx.simplify import simplify
from jitquant.fx._onnx.swept_ops import SWEPT_OPS, ops_in
from jitquant.fx._onnx.translations import TRANSLATIONS


def to_onnx(
    program: ExportedProgram, source: ScriptModule, example: tuple[Any, ...], metadata: Mapping[str, str]
) -> bytes:
    """`program` was made from `source` and `example`, which give the names."""
    refuse_what_would_be_lost(program)
    untested = ops_in(program) - SWEPT_OPS
    adapt(program)
    try:
        model = _translate(program)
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
    if untested:
        warnings.warn(
            f"jitquant has not tested the ONNX translation of {', '.join(sorted(untested))}: "
            "compare the file with the model at the sizes and values that it will get",
            stacklevel=4,
        )
    return contents


def _input_names(source: ScriptModule, example: tuple[Any, ...]) -> list[str]:
    arguments = {name: value for (name, _), value in zip(script_parameters(source), example, strict=False)}
    return [name for name, leaf in leaf_names(arguments) if isinstance(leaf, torch.Tensor)]


def _output_names(program: ExportedProgram, source: ScriptModule, example: tuple[Any, ...]) -> list[str]:
    # Only a call shows the fields of a named tuple.
    with preserved(source) as running, torch.no_grad(), quietly():
        leaves = leaf_names(running(*copied(example)), "output")
    pairs = zip(leaves, output_arguments(program), strict=True)
    return [name for (name, _), argument in pairs if not isinstance(argument, ConstantArgument)]


def _translate(program: ExportedProgram) -> ir.Model:
    # The exporter logs what it skips, such as the ops of torchvision, and none of it is about the model.
    logs = only_errors_from("torch.onnx", "onnxscript", "onnx_ir")
    with logs, no_deprecation_warnings(), free_sequence_lengths():
        exported = torch.onnx.export(
            program,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            optimize=False,
            verbose=False,
        )
        assert exported is not None
        simplified = exported.model.clone()  # The weights are shared.
        try:
            simplify(simplified)
        except Exception:  # The optimizer fails on some sound graphs, such as a chunk of a dynamic dimension.
            return exported.model
    return simplified
