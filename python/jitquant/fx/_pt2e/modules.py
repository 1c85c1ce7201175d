"""Which of the user's modules a node came from."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from jitquant.fx._aten.control_flow import STORED_AS, control_flow_in, is_stored_tensor

# The key in a model's meta that maps the path of each module it had to the name of its type.
MODULE_TYPES = "jitquant_module_types"


def type_name(kind: type | str) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"


def modules_of(node: Node) -> list[tuple[str, str]]:
    """The path and type name of each module around `node`, outermost first."""
    return [(path, type_name(kind)) for path, kind in (node.meta.get("nn_module_stack") or {}).values()]


def module_types(model: torch.nn.Module) -> dict[str, str]:
    return {
        path: script_type_name(module.original_name)
        if isinstance(module, torch.jit.ScriptModule)
        else type_name(type(module))
        for path, module in model.named_modules(remove_duplicate=False)
    }


def script_type_name(class_name: str) -> str:
    """TorchScript tells only the bare name of a module's class."""
    return f"<script>.{class_name}"


def name_modules_by_weights(
    module: GraphModule, types: dict[str, str], around: dict[str, tuple[str, str]] | None = None
) -> None:
    """Bodies and TorchScript graphs come without module paths, but the paths of their weights remain."""
    for node in module.graph.nodes:
        if node.op != "call_function" or any(path for path, _ in modules_of(node)):
            continue
        stack = dict(node.meta.get("nn_module_stack") or {}) | (around or {})
        for stored in filter(is_stored_tensor, node.all_input_nodes):
            parts = str(stored.meta.get(STORED_AS, stored.target)).split(".")
            for path in (".".join(parts[:length]) for length in range(1, len(parts))):
                stack[path] = (path, types.get(path, ""))
        node.meta["nn_module_stack"] = stack
    for control in control_flow_in(module):
        for body in control.bodies:
            name_modules_by_weights(body, types, control.node.meta.get("nn_module_stack"))
