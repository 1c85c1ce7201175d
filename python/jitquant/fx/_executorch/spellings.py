"""Decomposes a program into the spellings of its ops that the XNNPACK delegate takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram, default_decompositions
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true, sym_eq

from jitquant.fx._aten.nodes import all_nodes, arguments, op_name
from jitquant.fx._executorch.editing import source_of

aten = torch.ops.aten
_LARGEST = torch.finfo(torch.float32).max


def decompose(program: ExportedProgram, kept_whole: Iterable[Any]) -> ExportedProgram:
    """To core ATen, but for the ops in `kept_whole`. The result has no in-place op."""
    table: Any = default_decompositions()
    for op in kept_whole:
        table.pop(op, None)
    table.update(_DECOMPOSITIONS)
    if any("conv" in op_name(node) or "pool" in op_name(node) for node in all_nodes(program.graph_module)):
        table[aten._softmax.default] = _softmax_of_rows
    decomposed: ExportedProgram = program.run_decompositions(table)
    return decomposed


def respell(module: GraphModule) -> None:
    """Rewrites single nodes of a decomposed graph. Each keeps its result."""
    for node in list(module.graph.nodes):
        if node.target in _RESPELLINGS:
            _RESPELLINGS[node.target](node)


def remove_idle_copies(module: GraphModule) -> None:
    """A copy that changes nothing, as dropout leaves one, would part an int8 op from its Q/DQ nodes."""
    for node in module.graph.nodes:
        if node.target is aten.alias.default or (node.target is aten.clone.default and _keeps_layout(node)):
            node.replace_all_uses_with(source_of(node), lambda user: user.op != "output")


def _keeps_layout(copy: Node) -> bool:
    return all(node.meta["val"].is_contiguous() for node in (copy, source_of(copy)))


def _pair(values: Sequence[int] | int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * 2 if len(listed) == 1 else listed


def _are_fixed(sizes: Iterable[Any]) -> bool:
    return all(map(is_concrete_int, sizes))


# A decomposition returns NotImplemented to leave its op as it is.


def _mean(x: Tensor, dim: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """The delegate has only the global average pool of a batch of images."""
    axes = sorted(axis % max(x.dim(), 1) for axis in dim or ())
    if dtype is not None or not x.is_floating_point():
        return NotImplemented
    if x.dim() == 4 and axes == [2, 3] and not keepdim:
        return x.mean([2, 3], keepdim=True).flatten(1)
    if x.dim() == 3 and axes == [2] and is_concrete_int(x.shape[1]):
        means = x.unsqueeze(-1).mean([2, 3], keepdim=True)
        return means.flatten(2 if keepdim else 1)
    return NotImplemented


def _max_pool1d(
    x: Tensor, window: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    def of_columns(values: Any, other: int) -> list[int]:
        return [_pair(values)[0], other]

    steps = of_columns(stride or window, 1)
    sizes = of_columns(window, 1), steps, of_columns(padding, 0), of_columns(dilation, 1)
    return torch.max_pool2d(x.unsqueeze(-1), *sizes, ceil_mode).squeeze(-1)


def _adaptive_avg_pool(x: Tensor, size: Sequence[int]) -> Any:
    if not _are_fixed([*x.shape[-2:], *size]) or 0 in size:
        return NotImplemented
    window, left_over = zip(*map(divmod, map(int, x.shape[-2:]), size), strict=True)
    if any(left_over):
        return NotImplemented
    return x.clone() if window == (1, 1) else aten.avg_pool2d(x, window, window)


def _upsample_nearest(x: Tensor, size: Sequence[int] | None, factors: Sequence[float] | None) -> Any:
    """By a whole factor, each pixel and then each row is repeated."""
    if not _are_fixed([*x.shape[1:], *(size or ())]):
        return NotImplemented
    batch, channels, height, width = x.shape
    down, across = factors or (size[0] / height, size[1] / width)  # type: ignore[index]
    if down % 1 or across % 1:
        return NotImplemented

    def repeated(source: Tensor, shape: list[int], times: int) -> Tensor:
        return torch.cat([source.reshape(shape) for _ in range(times)], -1)  # it wants distinct operands

    rows = repeated(x, [batch, channels, height * width, 1], int(across))
    rows = repeated(rows, [batch, channels, height, width * int(across)], int(down))
    return rows.reshape(batch, channels, height * int(down), width * int(across))


def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> Any:
    if not _are_fixed([*x.shape, *sizes]):
        return NotImplemented
    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    return [aten.slice(x, dim, start, start + size) for start, size in zip(starts, sizes, strict=True)]


def _select(x: Tensor, dim: int, index: int) -> Any:
    if not _are_fixed([*x.shape, index]) or not x.is_floating_point() or x.dim() < 2:
        return NotImplemented
    start = index % x.shape[dim]
    return aten.slice(x, dim, start, start + 1).squeeze(dim)


def _softmax_of_rows(x: Tensor, dim: int, half_to_float: bool) -> Any:
    """After a convolution the delegate holds an image as NHWC, and would normalize over its channels."""
    if x.dim() != 4 or dim % 4 != 3:
        return NotImplemented
    return aten._softmax(x.flatten(0, 2), -1, half_to_float).view(x.shape)


def _addcmul(x: Tensor, first: Tensor, second: Tensor, *, value: float = 1) -> Tensor:
    return x + (first * second if value == 1 else first * second * value)


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.mean.dim: _mean,
    aten.max_pool1d.default: _max_pool1d,
    aten._adaptive_avg_pool2d.default: _adaptive_avg_pool,
    aten.upsample_nearest2d.vec: _upsample_nearest,
    aten.split_with_sizes.default: _split,
    aten.select.int: _select,
    aten.addcmul.default: _addcmul,
}


def as_view(node: Node) -> None:
    """The delegate's one change of shape takes numbers, of which one may be left open."""
    shape = [int(size) if is_concrete_int(size) else -1 for size in node.meta["val"].shape]
    if shape and shape.count(-1) <= 1 and 0 not in shape:
        node.target, node.args, node.kwargs = aten.view.default, (node.args[0], shape), {}


def _as_hardtanh(node: Node) -> None:
    """Only ReLU and hardtanh fuse with a layer."""
    source, low, high = arguments(node).values()
    if node.meta["val"].dtype != torch.float32 or source.meta["val"].dtype != torch.float32:
        return
    if isinstance(low, Node) or isinstance(high, Node):
        return
    low = -_LARGEST if low is None else max(float(low), -_LARGEST)
    high = _LARGEST if high is None else min(float(high), _LARGEST)
    if (low, high) == (0, _LARGEST):
        node.target, node.args, node.kwargs = aten.relu.default, (source,), {}
    elif -_LARGEST < low < high < _LARGEST:  # an open side must let infinity pass
        node.target, node.args, node.kwargs = aten.hardtanh.default, (source, low, high), {}


def _broadcast_implicitly(node: Node) -> None:
    """The delegate has no `expand`, and a product needs none."""
    first, second = node.args
    if isinstance(first, Node) and isinstance(second, Node) and second.target is aten.expand.default:
        shapes = [getattr(x.meta.get("val"), "shape", ()) for x in (first, second)]
        is_same = len(shapes[0]) == len(shapes[1]) and statically_known_true(sym_eq(*shapes))
        if is_same and first.meta["val"].dtype == second.meta["val"].dtype:
            node.update_arg(1, source_of(second))


def _spell_out_max_pool(node: Node) -> None:
    source, window, stride, padding, dilation, ceil_mode = arguments(node).values()
    sizes = map(_pair, (window, stride or window, padding, dilation))
    node.args, node.kwargs = (source, *sizes, ceil_mode), {}


def _spell_out_avg_pool(node: Node) -> None:
    """The delegate never counts padding, so zeros that count are added before the pool."""
    source, window, stride, padding, ceil_mode, counts_padding, divisor = arguments(node).values()
    window, stride, padding = map(_pair, (window, stride or window, padding))
    if ceil_mode or divisor is not None or window == [1, 1] or source.meta["val"].dim() != 4:
        return
    if counts_padding and any(padding):
        with node.graph.inserting_before(node):
            margins = [padding[1], padding[1], padding[0], padding[0]]
            source = node.graph.call_function(aten.constant_pad_nd.default, (source, margins, 0.0))
        padding = [0, 0]
    node.args, node.kwargs = (source, window, stride, padding, False, False), {}


def _spell_out_convolution(node: Node) -> None:
    given = arguments(node)
    if given["weight"].meta["val"].dim() == 4:
        for name in ("stride", "padding", "dilation", "output_padding"):
            given[name] = _pair(given[name])
    node.args, node.kwargs = tuple(given.values()), {}


def _spell_out_defaults(node: Node) -> None:
    node.args, node.kwargs = tuple(arguments(node).values()), {}


_RESPELLINGS: dict[Any, Callable[[Node], None]] = {
    aten.view.default: as_view,
    aten.unsqueeze.default: as_view,
    aten.squeeze.dim: as_view,
    aten.squeeze.dims: as_view,
    aten.clamp.default: _as_hardtanh,
    aten.mul.Tensor: _broadcast_implicitly,
    aten.max_pool2d.default: _spell_out_max_pool,
    aten.avg_pool2d.default: _spell_out_avg_pool,
    aten.convolution.default: _spell_out_convolution,
    aten.slice.Tensor: _spell_out_defaults,
}
