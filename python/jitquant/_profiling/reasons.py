"""Whether an op is a quantized kernel, and why not."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from jitquant._backend.choice import KERNEL_PREFIXES
from jitquant._base.extension import core
from jitquant._profiling.timing import TimedOp
from jitquant._reports.report import Layer

_QUANTIZING = ("quantize_per_tensor", "quantize_per_channel", "_choose_qparams_per_tensor")
_REINTERPRETING = ("int_repr", "_make_per_tensor_quantized_tensor")
_COPYING = ("contiguous", "clone", "copy", "reshape", "flatten", "repeat", "repeat_interleave", "roll")
_VIEWING = (
    *("view", "permute", "transpose", "t", "expand", "squeeze", "unsqueeze", "unflatten", "select", "slice"),
    *("split", "split_with_sizes", "chunk", "unbind"),
)


def is_kernel(op: TimedOp) -> bool:
    """Pools and the like keep their own names when they work on quantized tensors."""
    moves_data = _plain_name(op.op) in (*_QUANTIZING, *_REINTERPRETING, *_COPYING)
    return op.op.startswith(KERNEL_PREFIXES) or (op.result.startswith(("quint", "qint")) and not moves_data)


def why_outside(op: TimedOp, layers: Mapping[str, Layer], is_native: bool) -> str:
    """The most specific reason that the file shows."""
    name, dtype = _plain_name(op.op), op.result.partition("[")[0]
    layer = layers.get(op.layers[0]) if op.layers else None
    if op.not_fused:
        return op.not_fused
    if name in _QUANTIZING:
        return "it converts floats to int8 for the next kernel"
    if name == "dequantize":
        return "it converts an int8 result for a float op, or for the caller"
    if layer and name == _plain_name(layer.op):
        if layer.precision == "float":
            return f"the layer stays in float: {layer.reason}"
        if layer.precision == "weight_only":
            return "the layer is weight_only, so it multiplies in float"
    if name in (*_COPYING, *_REINTERPRETING):
        return "it copies or reshapes a tensor, and no kernel next to it takes that over"
    if name in _VIEWING:
        return "it only makes a view, so its time is that of calling an op"
    if layer and layer.precision != "float":
        return f"it is a step of the {layer.precision} layer that its kernel does not include"
    if op.op.startswith("prim::"):
        return "it calls code that cannot be inlined"
    if dtype and dtype != "float32":
        return f"it gives {dtype}, and only work on float32 is fused"
    if is_native:
        return "the runtime has no operator for it, in this form or on tensors this small"
    if name in _ops_with_int8_forms():
        return "its input is float, or torch's int8 form of it does not take these arguments"
    return "the torch backend has no int8 kernel for it"


def _plain_name(op: str) -> str:
    return op.partition("::")[2].partition(".")[0].removesuffix("_")


@functools.cache
def _ops_with_int8_forms() -> frozenset[str]:
    return frozenset(_plain_name(row[0]) for row in core.op_table())
