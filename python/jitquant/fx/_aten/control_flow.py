"""The layout of control-flow ops, and moving stored tensors into and out of their bodies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from jitquant.fx._aten.nodes import attribute, inherit_origin, nodes_in, store, value_of


class Layout(NamedTuple):
    """Positions among the op's arguments."""

    bodies: tuple[int, ...]
    operands: tuple[int, ...]  # Lists. The last holds what every run of a body gets unchanged.
    loop_test: int | None = None
    carries: bool = False  # A body's first results replace the first list of operands.


_LAYOUTS = {
    "cond": Layout(bodies=(1, 2), operands=(3,)),
    "while_loop": Layout(bodies=(1,), operands=(2, 3), loop_test=0, carries=True),
    "scan": Layout(bodies=(0,), operands=(1, 2, 3), carries=True),
    "map_impl": Layout(bodies=(0,), operands=(1, 2)),
}


class ControlFlow:
    """A node that runs other graphs."""

    def __init__(self, node: Node, layout: Layout) -> None:
        self.node = node
        self._layout = layout

    @staticmethod
    def of(node: Node) -> ControlFlow | None:
        for name, layout in _LAYOUTS.items():
            if node.target is getattr(torch.ops.higher_order, name, None):
                return ControlFlow(node, layout)
        return None

    @property
    def body_nodes(self) -> list[Node]:
        return nodes_in([self.node.args[i] for i in self._layout.bodies])

    @property
    def bodies(self) -> list[GraphModule]:
        return [attribute(node) for node in self.body_nodes]

    @property
    def graphs(self) -> list[GraphModule]:
        """The bodies and a loop's test, which all take the same operands."""
        test = [] if self._layout.loop_test is None else nodes_in(self.node.args[self._layout.loop_test])
        return self.bodies + [attribute(node) for node in test]

    @property
    def operands(self) -> list[Any]:
        return [operand for i in self._layout.operands for operand in self._list(i)]

    @property
    def carried(self) -> list[Any]:
        return self._list(self._layout.operands[0]) if self._layout.carries else []

    def sink_stored_operands(self, state: set[Node]) -> None:
        """Makes stored operands attributes of the bodies, where a quantizer knows them as weights."""
        fixed = self._list(self._layout.operands[-1])
        offset = len(self.operands) - len(fixed)
        for index, operand in reversed(list(enumerate(fixed))):
            if not is_stored_tensor(operand) or operand in state:
                continue
            for module in self.graphs:
                placeholder = inputs_of(module)[offset + index]
                if placeholder.users:
                    stored = store(attribute(operand), operand.name, _first_statement(module))
                    stored.meta[STORED_AS] = operand.meta.get(STORED_AS, operand.target)
                    placeholder.replace_all_uses_with(stored)
                module.graph.erase_node(placeholder)
                module.recompile()
            del fixed[index]
        self._set_fixed(fixed)

    def lift_stored_tensors(self) -> None:
        """The reverse of sinking: torch.export wants every tensor of a body to be an operand."""
        fixed = self._list(self._layout.operands[-1])
        for module in self.graphs:
            for stored in filter(is_stored_tensor, list(module.graph.nodes)):
                operand = store(attribute(stored), stored.name, self.node)
                fixed.append(operand)
                for sibling in self.graphs:
                    with sibling.graph.inserting_before(_first_statement(sibling)):
                        placeholder = sibling.graph.placeholder(f"lifted_{len(fixed)}")
                    placeholder.meta["val"] = operand.meta["val"]
                    inherit_origin(placeholder, stored)
                    if sibling is module:
                        stored.replace_all_uses_with(placeholder)
                module.graph.erase_node(stored)
            for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                delattr(module, name)
        for module in self.graphs:
            module.recompile()
        self._set_fixed(fixed)

    def _list(self, position: int) -> list[Any]:
        operands = self.node.args[position]
        assert isinstance(operands, list | tuple)
        return list(operands)

    def _set_fixed(self, operands: list[Any]) -> None:
        position = self._layout.operands[-1]
        self.node.update_arg(
            position, operands if isinstance(self.node.args[position], list) else (*operands,)
        )


# The key in a sunk attribute's meta that holds its path in the model.
STORED_AS = "jitquant_stored_as"
# The key in a GraphModule's meta that tells a body from a whole model.
IS_BODY = "jitquant_is_body"


def is_stored_tensor(operand: object) -> bool:
    return isinstance(operand, Node) and operand.op == "get_attr" and torch.is_tensor(value_of(operand))


def inputs_of(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def results_of(module: GraphModule) -> list[Any]:
    results = module.graph.output_node().args[0]
    return list(results) if isinstance(results, list | tuple) else [results]


def control_flow_in(module: GraphModule) -> list[ControlFlow]:
    return [control for node in module.graph.nodes if (control := ControlFlow.of(node))]


def model_and_bodies(module: GraphModule) -> Iterator[GraphModule]:
    """Outer graphs come first."""
    yield module
    for control in control_flow_in(module):
        for body in control.bodies:
            yield from model_and_bodies(body)


def _first_statement(module: GraphModule) -> Node:
    node: Node = next(node for node in module.graph.nodes if node.op != "placeholder")
    return node
