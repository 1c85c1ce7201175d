"""The way out of TorchScript."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram

from jitquant._base.errors import QuantizationError
from jitquant.fx._aten.export import ExampleInputs, as_arguments, reporting_failure
from jitquant.fx._script.convert import convert, first_kernel, read_script


def to_exported_program(
    script_module: torch.jit.ScriptModule, example_inputs: ExampleInputs, dynamic_shapes: Any = None
) -> ExportedProgram:
    """Converts the `forward` of a float or Q/DQ TorchScript module, which is not changed.

    Q/DQ nodes become `quantized_decomposed` ops, and quantized weights are stored as plain integers.

    Args:
        script_module: A float module, or one from `qdq_module()` or from `debug=True`.
        example_inputs: The positional arguments of one call.
        dynamic_shapes: As for `torch.export.export`. By default, each dimension that the code leaves free.

    Raises:
        QuantizationError: The module is finalized, or does what a program cannot. The message names the step.
    """
    if not isinstance(script_module, torch.jit.ScriptModule):
        raise TypeError(
            f"script_module must be a TorchScript module, not {type(script_module).__name__}: "
            "load a file with torch.jit.load, and give an nn.Module to torch.export.export"
        )
    args = as_arguments(example_inputs)
    script = read_script(script_module)
    if kernel := first_kernel(script):
        raise QuantizationError(
            f"this module is finalized: it calls the kernel {kernel.kind}, which only TorchScript runs. "
            "Quantize the float module again, and pass jitquant.quantize(...).qdq_module() or the result "
            "of jitquant.quantize_jit(..., debug=True)"
        )
    with reporting_failure():
        return convert(script_module, script, args, dynamic_shapes)
