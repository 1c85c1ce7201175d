"""Writes a TorchScript module as an ONNX file."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch

from jitquant._files.writing import check_destination, staged

_NEEDED = ("onnx", "onnxscript", "torchao")


def export_onnx(
    script_module: torch.jit.ScriptModule,
    example_inputs: tuple[Any, ...] | list[Any] | torch.Tensor,
    path: str | os.PathLike[str],
) -> None:
    """Writes a Q/DQ or float module as one ONNX file, whose Q/DQ nodes ONNX Runtime fuses into int8 kernels.

    Inputs are named after the arguments, and outputs after the result's keys or fields. Each dimension that
    the code leaves free is dynamic. Only a whole file replaces one at `path`.

    Args:
        script_module: A module from `qdq_module()` or from `debug=True`, or a float one. It is not changed.
        example_inputs: The positional arguments of one call.
        path: Where to write.

    Raises:
        ImportError: The extra `jitquant[onnx]` is not installed.
        QuantizationError: The module is finalized or does what ONNX cannot, or `path` cannot be written.
    """
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise ImportError(f"export_onnx needs {', '.join(missing)}: install jitquant[onnx]")
    from jitquant.fx import to_exported_program
    from jitquant.fx._aten.export import as_arguments
    from jitquant.fx._onnx.convert import to_onnx

    check_destination(Path(path), force=True)
    program = to_exported_program(script_module, example_inputs)
    contents = to_onnx(program, script_module, as_arguments(example_inputs), {})
    with staged(Path(path), force=True) as temporary:
        temporary.write_bytes(contents)
