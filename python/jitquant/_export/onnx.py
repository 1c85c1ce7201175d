"""Writes a TorchScript module as an ONNX file."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch

from jitquant._files.writing import check_destination, staged

_NEEDED = ("onnx", "onnxscript", "torchao", "onnxruntime")


def export_onnx(
    script_module: torch.jit.ScriptModule,
    example_inputs: tuple[Any, ...] | list[Any] | torch.Tensor,
    path: str | os.PathLike[str],
) -> None:
    """Writes a Q/DQ or float module as one ONNX file, whose Q/DQ nodes ONNX Runtime fuses into int8 kernels.

    Inputs are named after the arguments, and outputs after the result's keys or fields. Each dimension that
    the code leaves free is dynamic. The file is written only after ONNX Runtime has run it on the example,
    with the module's results. A warning names the ops whose translation jitquant has not tested.

    Args:
        script_module: A module from `qdq_module()` or from `debug=True`, or a float one. It is not changed.
        example_inputs: The positional arguments of one call.
        path: Where to write.

    Raises:
        ImportError: The extra `jitquant[onnx]` is not installed.
        QuantizationError: The module is finalized or does what ONNX cannot, the file's results differ from
            the module's, or `path` cannot be written. A file at `path` is then left as it was.
    """
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise ImportError(f"export_onnx needs {', '.join(missing)}: install jitquant[onnx]")
    from jitquant._export.check import check_on_example
    from jitquant._export.loaded import OnnxExport
    from jitquant.fx._aten.export import as_arguments

    check_destination(Path(path), force=True)
    example = as_arguments(example_inputs)
    export = OnnxExport(script_module, example, {})
    check_on_example(export, script_module, example)
    with staged(Path(path), force=True) as temporary:
        temporary.write_bytes(export.content)
