"""InsertQuantDeQuant and its sub-passes. Each can stand in for the `torch._C._jit_pass_*` of its name."""

from __future__ import annotations

from typing import SupportsInt

from torch._C import Graph, ScriptModule

from jitquant._base.errors import QuantizationError
from jitquant._base.extension import core
from jitquant._base.modules import MODES, unwrap

__all__ = [
    "insert_quant_dequant",
    "insert_quant_dequant_for_ondevice_ptq",
    "replicate_choose_qparams",
    "replicate_dequantize",
    "replicate_quantize",
]


def insert_quant_dequant(
    module: ScriptModule,
    method_name: str,
    inplace: bool,
    debug: bool,
    quant_type: SupportsInt = 1,
    *,
    quant_type_int: SupportsInt | None = None,
) -> ScriptModule:
    """Replaces the observer calls that `method_name` reaches by quantize and dequantize nodes.

    `quant_type_int` is torch's name for `quant_type`.
    """
    kind = _quant_type(quant_type, quant_type_int)
    return core.insert_quant_dequant(unwrap(module), method_name, inplace, debug, kind)


def insert_quant_dequant_for_ondevice_ptq(
    module: ScriptModule,
    method_name: str,
    inplace: bool,
    debug: bool,
    quant_type: SupportsInt = 1,
    *,
    quant_type_int: SupportsInt | None = None,
) -> ScriptModule:
    """Copies `observe_<m>` to `quantize_<m>`, which asks the observers for qparams when it runs."""
    kind = _quant_type(quant_type, quant_type_int)
    return core.insert_quant_dequant_on_device(unwrap(module), method_name, inplace, debug, kind)


def replicate_choose_qparams(graph: Graph) -> None:
    """Gives each user of a dynamically quantized value its own choose, quantize and dequantize."""
    core.replicate_choose_qparams(_graph(graph))


def replicate_quantize(graph: Graph) -> None:
    """Moves the quantize of an `if` result to the end of each branch."""
    core.replicate_quantize(_graph(graph))


def replicate_dequantize(graph: Graph) -> None:
    """Gives each use of a dequantized value its own dequantize."""
    core.replicate_dequantize(_graph(graph))


def _quant_type(given: SupportsInt, by_torch_name: SupportsInt | None) -> int:
    value = int(given if by_torch_name is None else by_torch_name)
    if value not in (MODES["dynamic"], MODES["static"]):
        raise QuantizationError(
            f"quant_type must be QuantType.DYNAMIC (0) or QuantType.STATIC (1), not {value}"
        )
    return value


def _graph(graph: object) -> Graph:
    if not isinstance(graph, Graph):
        raise QuantizationError(
            f"expected a TorchScript graph, such as module.graph, not {type(graph).__name__}"
        )
    return graph
