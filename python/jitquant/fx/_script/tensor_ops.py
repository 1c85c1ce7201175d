"""TorchScript's ops on tensors, as the ops that torch.export and its backends know."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitquant.fx._aten import ops
from jitquant.fx._aten.canonical import named_convolution
from jitquant.fx._aten.ops import names
from jitquant.fx._aten.torch_private import schema_of_op
from jitquant.fx._script import quantized
from jitquant.fx._script.ir import Step
from jitquant.fx._script.quantized import Quantized
from jitquant.fx._script.sizes import Number
from jitquant.fx._script.values import items, map_items, plain

_FP16_MAX = torch.finfo(torch.float16).max

# TorchScript has these as integers.
_DTYPES = {
    code: getattr(torch, name)
    for code, name in enumerate(
        """
        uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool
        qint8 quint8 qint32 bfloat16 quint4x2 quint2x4
        """.split()  # noqa: SIM905
    )
}
_ENUMS: dict[str, dict[int, Any]] = {
    "ScalarType": _DTYPES,
    "Layout": {0: torch.strided},
    "MemoryFormat": dict(
        enumerate(
            (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
        )
    ),
}

# On a quantized tensor these keep its qparams, and so equal dequantize, the op, quantize.
_KEEP_QPARAMS = (
    ops.RESHAPE
    | ops.COPY
    | names("""
        cat stack repeat repeat_interleave tile flip roll gather index index_select
        dropout feature_dropout pixel_shuffle pixel_unshuffle channel_shuffle
        pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d
        relu relu6 hardtanh clamp max min amax amin sort topk mean
        max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_bilinear2d
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    """)
)

_SIZES: dict[str, Callable[..., Any]] = {
    "aten::size": lambda x, *dim: x.size(*dim) if dim else list(x.shape),
    "prim::shape": lambda x: list(x.shape),
    "aten::len": lambda x: x.shape[0],
    "aten::dim": Tensor.dim,
    "aten::numel": Tensor.numel,
    "prim::device": lambda x: x.device,
}
_QPARAMS: dict[str, Callable[[Quantized], Any]] = {
    "aten::q_scale": lambda x: x.scale,
    "aten::q_zero_point": lambda x: x.zero_point,
    "prim::is_quantized": lambda x: True,
    "prim::dtype": lambda x: next(n for n, t in _DTYPES.items() if quantized.CODES.get(t) == x.codes.dtype),
}


def _convolution(*args: Any) -> Any:
    op, named_args = named_convolution(args, args[1].dim())
    return op(*named_args)


def _max_pool1d(values: Tensor, *args: Any) -> Tensor:
    """Exporting ATen's op fixes the length."""
    kernel, stride, padding, dilation, ceil_mode = args
    window = [1, *kernel], [1, *(stride or kernel)], [0, *padding], [1, *dilation]
    return torch.max_pool2d(values.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


def _new_tensor(data: Any, dtype: torch.dtype | None, device: Any, requires_grad: bool = False) -> Tensor:
    """Made by factories: the numbers may be symbols, and the body of a cond can hold no constant tensor."""
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    if isinstance(data, list):
        rows = [_new_tensor(row, dtype, device) for row in data]
        return torch.stack(rows) if rows else torch.zeros(0, dtype=dtype, device=device)
    is_float = isinstance(data, float | torch.SymFloat)
    dtype = dtype or (torch.get_default_dtype() if is_float else Number.of(data).dtype)
    return torch.scalar_tensor(data, dtype=dtype, device=device)


_REWRITES: dict[str, Callable[..., Any]] = {
    "aten::quantize_per_tensor": quantized.quantize_per_tensor,
    "aten::quantize_per_channel": quantized.quantize_per_channel,
    "aten::_choose_qparams_per_tensor": quantized.choose_qparams,
    # ATen's op also overwrites its argument.
    "aten::_saturate_weight_to_fp16": lambda weight: weight.clamp(-_FP16_MAX, _FP16_MAX),
    "aten::_convolution": _convolution,
    "aten::convolution": _convolution,
    "aten::max_pool1d": _max_pool1d,
    "aten::tensor": _new_tensor,
    "aten::as_tensor": _new_tensor,
    "prim::data": Tensor.detach,
}


def call(step: Step, args: list[Any]) -> Any:
    first = args[0] if args else None
    if step.kind == "prim::NumToTensor":
        return Number.of(first)
    if step.kind == "aten::dequantize":
        return map_items(lambda x: x.dequantize(), first)
    if step.kind in _SIZES:
        return _SIZES[step.kind](first.codes if isinstance(first, Quantized) else plain(first), *args[1:])
    if any(isinstance(item, Quantized) for item in items(args)):
        return _call_on_quantized(step, args)
    return call_op(step, plain(args), _REWRITES.get(step.kind))


def call_op(step: Step, args: list[Any], function: Callable[..., Any] | None = None) -> Any:
    """Calls the step's own op, or else `function` with the arguments that the op would get."""
    if step.op is None:
        raise ValueError("torch.export has no equivalent")
    schema = schema_of_op(step.op)
    positional, keywords = [], {}
    for formal, arg in zip(schema.arguments, args, strict=False):
        enum = _ENUMS.get(str(formal.real_type).removeprefix("Optional[").removesuffix("]"))
        arg = enum[arg] if enum and isinstance(arg, int) else arg
        if _takes_no_symbols(formal.real_type):  # Then the size is fixed.
            arg = map_items(lambda item: int(item) if isinstance(item, torch.SymInt) else item, arg)
        if formal.kwarg_only:
            keywords[formal.name] = arg
        else:
            positional.append(arg)
    return (function or step.op)(*positional, *args[len(schema.arguments) :], **keywords)


def _takes_no_symbols(formal: Any) -> bool:
    element = formal.getElementType() if formal.kind() == "ListType" else formal
    return bool(element.kind() == "IntType")


def _call_on_quantized(step: Step, args: list[Any]) -> Any:
    source = next(item for item in items(args) if isinstance(item, Quantized))
    name = step.kind.removeprefix("aten::")
    if step.kind in _QPARAMS:
        return _QPARAMS[step.kind](source)
    if name == "embedding":
        return source.rows(args[1])
    if name == "embedding_bag":
        indices = args[1].flatten()
        positions = torch.arange(indices.shape[0], dtype=indices.dtype)
        return call_op(step, [source.rows(indices), positions.view_as(args[1]), *args[2:]])
    if name.removesuffix("_") not in _KEEP_QPARAMS:
        raise ValueError("the op is applied to a quantized tensor: it needs a dequantize before it")
    if name.endswith("_"):
        source.write(call_op(step, plain(args), getattr(torch.ops.aten, name.removesuffix("_"))))
        return source
    is_view = "dropout" in name or any(result.alias_info for result in schema_of_op(step.op).returns)
    return map_items(
        lambda x: source.holding(x, is_view=is_view) if x.is_floating_point() else x,
        call_op(step, plain(args), _REWRITES.get(step.kind)),
    )
