"""An ExportedProgram with `quantized_decomposed` ops as a serialized ONNX model."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import torch
from torch.export import ExportedProgram

from jitquant._base.errors import QuantizationError, gist
from jitquant._base.notes import no_deprecation_warnings
from jitquant.fx._aten.aliases import find_state
from jitquant.fx._aten.nodes import all_nodes, arguments
from jitquant.fx._aten.torch_private import free_sequence_lengths
from jitquant.fx._onnx.translations import OPSET, TRANSLATIONS


def to_onnx(program: ExportedProgram) -> bytes:
    _refuse_what_would_be_lost(program)
    try:
        try:
            model = _translate(program, optimize=True)
        except Exception:  # The optimizer fails on some sound graphs, such as a chunk of a dynamic dimension.
            model = _translate(program, optimize=False)
        _state_fixed_sizes(model)
        contents: bytes = model.SerializeToString()
        onnx.checker.check_model(contents)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise QuantizationError(f"the model could not be written as ONNX: {gist(cause)}") from error
    return contents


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


def _translate(program: ExportedProgram, *, optimize: bool) -> onnx.ModelProto:
    with _quiet(), free_sequence_lengths():
        exported = torch.onnx.export(
            program,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            optimize=optimize,
            verbose=False,
        )
    assert exported is not None
    model: onnx.ModelProto = exported.model_proto
    return model


def _state_fixed_sizes(model: onnx.ModelProto) -> None:
    """The exporter names a size that the code fixed, as "8", and a runtime takes any size for a name."""
    for value in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param.isdigit():
                dim.dim_value = int(dim.dim_param)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs what it skips, such as the ops of torchvision, and none of it is about the model."""
    levels = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for log in levels:
            log.setLevel(logging.ERROR)
        with no_deprecation_warnings():
            yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)
