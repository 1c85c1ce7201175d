"""The way in: from a ScriptModule to an ExportedProgram."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from jitquant._backend.choice import KERNEL_PREFIXES
from jitquant._base.errors import QuantizationError
from jitquant.fx._aten.export import export_dynamic
from jitquant.fx._aten.torch_private import free_sequence_lengths, has_script_hooks
from jitquant.fx._script.fold import fold
from jitquant.fx._script.ir import Script, Step, read, walk
from jitquant.fx._script.module import ScriptRunner
from jitquant.fx._script.values import items


def read_script(module: torch.jit.ScriptModule) -> Script:
    if not isinstance(getattr(module, "forward", None), torch.ScriptMethod):
        raise QuantizationError("this TorchScript module has no forward method")
    if has_script_hooks(module):
        raise QuantizationError("this TorchScript module has forward hooks, which are not part of its graph")
    return read(module)


def first_kernel(script: Script) -> Step | None:
    return next((step for step in walk(script.body) if step.kind.startswith(KERNEL_PREFIXES)), None)


def is_quantized(script: Script) -> bool:
    kinds = (*KERNEL_PREFIXES, "aten::quantize_per_", "aten::dequantize")
    return any(step.kind.startswith(kinds) for step in walk(script.body))


def convert(
    module: torch.jit.ScriptModule, script: Script, args: tuple[Any, ...], dynamic_shapes: Any = None
) -> ExportedProgram:
    """`script` was read from `module`, and is used up."""
    _bind_defaults(script, args)
    with torch.no_grad(), free_sequence_lengths():
        fold(script)
        parameters = {path for path, _ in module.named_parameters(remove_duplicate=False)}
        runner = ScriptRunner(script, parameters, may_fix_sizes=dynamic_shapes is None).with_named_inputs()
        program = export_dynamic(runner, args, dynamic_shapes)
    for graph in program.graph_module.modules():
        if isinstance(graph, GraphModule):  # A tensor may have been dequantized only to read its shape.
            # A split that is only counted stays, since ONNX must fix the size that it cuts.
            graph.graph.eliminate_dead_code(
                lambda n: n.is_impure() or n.target is torch.ops.aten.split.Tensor
            )
            graph.recompile()
    return program


def _bind_defaults(script: Script, args: tuple[Any, ...]) -> None:
    """Makes constants of the arguments that the example leaves out."""
    names = [name for name, _ in script.parameters]
    left_out = script.parameters[len(args) :]
    if len(args) > len(names) or any(default is inspect.Parameter.empty for _, default in left_out):
        raise QuantizationError(
            f"forward takes ({', '.join(names)}), but the example has {len(args)} arguments"
        )
    if any(isinstance(item, Tensor) and item.is_quantized for item in items(args)):
        raise QuantizationError("an example input is a quantized tensor, which torch.export does not take")
    for value, (_, default) in zip(script.body.inputs[len(args) :], left_out, strict=True):
        script.given[value] = default
    del script.body.inputs[len(args) :], script.parameters[len(args) :]
