"""int8 quantization for TorchScript models."""

from jitquant import ondevice, passes
from jitquant._base.calls import Call
from jitquant._base.errors import QuantizationError
from jitquant._export.executorch import export_executorch
from jitquant._export.onnx import export_onnx
from jitquant._judging.tasks import Task
from jitquant._profiling.profile import profile
from jitquant._quantizing.dropin import (
    convert_dynamic_jit,
    convert_jit,
    explain,
    fuse_conv_bn_jit,
    prepare_dynamic_jit,
    prepare_jit,
    quantize_dynamic_jit,
    quantize_jit,
)
from jitquant._quantizing.qconfig import script_qconfig, script_qconfig_dict
from jitquant._quantizing.quantize import Result, quantize
from jitquant._reports.profile import Profile
from jitquant._reports.report import Layer, Report

__all__ = [
    "Call",
    "Layer",
    "Profile",
    "QuantizationError",
    "Report",
    "Result",
    "Task",
    "convert_dynamic_jit",
    "convert_jit",
    "explain",
    "export_executorch",
    "export_onnx",
    "fuse_conv_bn_jit",
    "ondevice",
    "passes",
    "prepare_dynamic_jit",
    "prepare_jit",
    "profile",
    "quantize",
    "quantize_dynamic_jit",
    "quantize_jit",
    "script_qconfig",
    "script_qconfig_dict",
]
