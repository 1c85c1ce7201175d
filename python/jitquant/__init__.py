"""int8 quantization for TorchScript models."""

from jitquant import ondevice, passes
from jitquant._dropin import (
    convert_dynamic_jit,
    convert_jit,
    explain,
    fuse_conv_bn_jit,
    prepare_dynamic_jit,
    prepare_jit,
    quantize_dynamic_jit,
    quantize_jit,
)
from jitquant._errors import QuantizationError
from jitquant._onnx import export_onnx
from jitquant._qconfig import script_qconfig, script_qconfig_dict
from jitquant._report import Layer, Report
from jitquant._tuned import Result, quantize

__all__ = [
    "Layer",
    "QuantizationError",
    "Report",
    "Result",
    "convert_dynamic_jit",
    "convert_jit",
    "explain",
    "export_onnx",
    "fuse_conv_bn_jit",
    "ondevice",
    "passes",
    "prepare_dynamic_jit",
    "prepare_jit",
    "quantize",
    "quantize_dynamic_jit",
    "quantize_jit",
    "script_qconfig",
    "script_qconfig_dict",
]
