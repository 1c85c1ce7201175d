"""Every use of private torch API, so that a new torch release can break one file only."""

from __future__ import annotations

import io
import warnings
from typing import Any

import torch
from torch._export.converter import TS2EPConverter
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ._export import export_dynamic

# The submodule through which `ExportedProgram.module()` checks its inputs' shapes.
INPUT_GUARDS = "_guards_fn"


def schema_of(node: Node) -> torch.FunctionSchema | None:
    return node.target._schema if isinstance(node.target, OpOverload) else None


def is_random(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags


def fake_like(tensor: torch.Tensor, neighbour: Node) -> torch.Tensor:
    """The `meta["val"]` for a stored tensor that joins the graph of `neighbour`."""
    mode = detect_fake_mode([node.meta.get("val") for node in neighbour.graph.nodes])
    return tensor if mode is None else mode.from_tensor(tensor, static_shapes=True)


def is_quantized_script(module: torch.jit.ScriptModule) -> bool:
    graph = module.inlined_graph
    blocks = [graph]
    while blocks:
        for node in blocks.pop().nodes():
            if node.kind().startswith(("quantized::", "aten::quantize_per_", "aten::dequantize")):
                return True
            blocks.extend(node.blocks())
    return False


def float_script_to_program(
    module: torch.jit.ScriptModule, example_inputs: tuple[Any, ...], dynamic_shapes: Any = None
) -> ExportedProgram:
    """Converts a float TorchScript module, which is left as it was. Dimensions are dynamic by default."""

    class Converter(TS2EPConverter):
        def retrace_as_exported_program(
            self, gm: GraphModule, name_to_constant: dict[str, Any]
        ) -> ExportedProgram:
            return export_dynamic(gm, example_inputs, dynamic_shapes)

    with warnings.catch_warnings():
        # Both are about the converter's own bookkeeping.
        warnings.filterwarnings("ignore", "Manually populate")
        warnings.filterwarnings("ignore", "Attempted to insert a get_attr Node")
        return Converter(_copy_with_own_graphs(module), example_inputs).convert()


def _copy_with_own_graphs(module: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
    # The converter inlines `forward` in place, and a deepcopy would share that graph.
    file = io.BytesIO()
    torch.jit.save(module, file)
    file.seek(0)
    copy: torch.jit.ScriptModule = torch.jit.load(file)
    return copy
