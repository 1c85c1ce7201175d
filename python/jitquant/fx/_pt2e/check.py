"""Reports what would go wrong if a model were given to torchao's `prepare_pt2e` as it is."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import GraphModule, Node

from jitquant.fx._aten import ops
from jitquant.fx._aten.export import ExampleInputs
from jitquant.fx._aten.nodes import arguments, is_float32, nodes_in, op_name, owner, value_users
from jitquant.fx._pt2e.capture import Model, to_program, working_copy
from jitquant.fx._pt2e.flow import Flow
from jitquant.fx._pt2e.fold import layer_before
from jitquant.fx._pt2e.hazards import Kind
from jitquant.fx._pt2e.masks import find_masks
from jitquant.fx._pt2e.unfilled import find_empties

_FRAME = re.compile(r'File "([^"]+)", line (\d+)[^\n]*(?:\n[ \t]+(?!File ")([^\n]*))?')


@dataclass(frozen=True)
class Hazard:
    node: str  # Inside a control-flow body, the body's path comes first.
    kind: str
    reason: str
    source: str | None  # "file:line: code", if the graph recorded it.

    def __str__(self) -> str:
        return f"{self.node}: {self.reason}" + (f"\n  {self.source}" if self.source else "")


def check(model: Model, *, example_inputs: ExampleInputs | None = None) -> list[Hazard]:
    """Lists the hazards that `prepare` would remove from `model`, in graph order, and changes nothing.

    Takes the same models as `prepare`, and also the `module()` of an ExportedProgram without example
    inputs. Each hazard has the fields `node`, `kind`, `reason` and `source`.
    """
    is_exported = isinstance(model, GraphModule) and example_inputs is None and _has_example_values(model)
    graph = model if is_exported and isinstance(model, GraphModule) else to_program(model, example_inputs)
    module = working_copy(graph, copy_tensors=False)
    flow = Flow(module)

    origins: dict[Node, set[Kind]] = defaultdict(set)
    for write in flow.writes:
        if write.late_reads or write.is_state:
            origins[write.writer].add(Kind.WRITE)
    for node in find_empties(flow):
        origins[node].add(Kind.UNINITIALIZED)
    for node in find_masks(flow).origins:
        origins[node].add(Kind.MASK)

    paths = {inner: f"{path}." if path else "" for path, inner in module.named_modules()}
    return [
        Hazard(paths[owner(node)] + node.name, kind.name.lower(), kind.value, _source_line(node))
        for node in flow.nodes
        for kinds in [origins[node] | _hazards_of_node_alone(node)]
        for kind in Kind
        if kind in kinds
    ]


def _has_example_values(module: GraphModule) -> bool:
    return any("val" in node.meta for node in module.graph.nodes)


def _hazards_of_node_alone(node: Node) -> set[Kind]:
    kinds = set()
    if op_name(node) in ops.LIKE:
        kinds.add(Kind.SHAPE_ONLY)
        if not is_float32(node):
            kinds.add(Kind.DTYPE)
        elif op_name(node) in ops.EXACT:
            kinds.add(Kind.CONSTANT)
    if nodes_in(node.kwargs):
        kinds.add(Kind.KEYWORD)
    layer = layer_before(node)
    if layer is not None and (len(value_users(layer)) > 1 or len(arguments(layer)["weight"].users) > 1):
        kinds.add(Kind.BATCH_NORM)
    return kinds


def _source_line(node: Node) -> str | None:
    """The innermost frame of the user's code. Inputs and attributes borrow it from a user."""
    torch_folder = Path(torch.__file__).parent
    for holder in [node] if node.op == "call_function" else [node, *node.users]:
        frames = _FRAME.findall(holder.meta.get("stack_trace") or "")
        if frames:
            outside_torch = [frame for frame in frames if not Path(frame[0]).is_relative_to(torch_folder)]
            file, line, code = (outside_torch or frames)[-1]
            return f"{file}:{line}: {code.strip()}" if code else f"{file}:{line}"
    return None
