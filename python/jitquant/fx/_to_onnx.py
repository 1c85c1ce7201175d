"""An ExportedProgram with `quantized_decomposed` ops as a serialized ONNX model."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import torch
from torch.export import ExportedProgram

from jitquant._errors import QuantizationError, gist
from jitquant._files import no_deprecation_warnings

from ._aliases import find_state
from ._onnx_ops import OPSET, TRANSLATIONS
from ._torch_private import free_sequence_lengths


def to_onnx(program: ExportedProgram) -> bytes:
    for node in find_state(program.module()):
        if node.op == "get_attr":
            raise QuantizationError(
                f"a call changes the attribute '{node.target}', and an ONNX model has no state: "
                "pass the state in as an input, and return the new one"
            )
    try:
        with _quiet(), free_sequence_lengths():
            exported = torch.onnx.export(
                program, opset_version=OPSET, custom_translation_table=TRANSLATIONS, verbose=False
            )
        assert exported is not None
        model = exported.model_proto
        contents: bytes = model.SerializeToString()
        onnx.checker.check_model(contents)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise QuantizationError(f"the model could not be written as ONNX: {gist(cause)}") from error
    return contents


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
