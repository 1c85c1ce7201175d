"""Where tensor elements flow in a model, into and out of control-flow bodies too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from jitquant.fx._aten.aliases import Write, find_writes
from jitquant.fx._aten.control_flow import ControlFlow, inputs_of, results_of
from jitquant.fx._aten.nodes import first_input, value_inputs, value_of

Edge = tuple[Node, Node]
# A place for an observer: a node's output, or one of its uses.
Site = Node | Edge
Follow = Callable[[Node, Node], bool]


class Flow:
    def __init__(self, model: GraphModule) -> None:
        self.model = model
        self.nodes: list[Node] = []  # In the order in which they first run.
        self.writes: list[Write] = []
        self.consumers: dict[Node, list[Node]] = defaultdict(list)
        self.producers: dict[Node, list[Node]] = defaultdict(list)
        self._crossings: dict[Edge, Edge] = {}
        self._add_graph(model)

    def edge(self, producer: Node, consumer: Node) -> Edge:
        """The use of `producer`, in its own graph, by which it reaches `consumer`."""
        return self._crossings.get((producer, consumer), (producer, consumer))

    def downstream(self, starts: Iterable[Node], follow: Follow) -> set[Node]:
        return _reach(starts, lambda node: (c for c in self.consumers[node] if follow(node, c)))

    def upstream(self, starts: Iterable[Node], follow: Follow) -> set[Node]:
        return _reach(starts, lambda node: (p for p in self.producers[node] if follow(p, node)))

    def _add_graph(self, module: GraphModule) -> None:
        for node in module.graph.nodes:
            source = first_input(node)
            if control := ControlFlow.of(node):
                self._add_control_flow(control)
            elif node.op == "output":
                if module is self.model:
                    self._link_inputs(node)
            elif source is None or ControlFlow.of(source) is None:
                self._link_inputs(node)
            self.nodes.append(node)
        for write in find_writes(module):
            self.writes.append(write)
            if write.late_reads or write.is_state:
                self._link(write.writer, write.base)

    def _add_control_flow(self, control: ControlFlow) -> None:
        for module in control.graphs:
            for operand, placeholder in zip(control.operands, inputs_of(module), strict=True):
                self._link(operand, placeholder, via=control.node)
            self._add_graph(module)
        for body in control.bodies:
            results, output = results_of(body), body.graph.output_node()
            for result, placeholder, _ in zip(results, inputs_of(body), control.carried, strict=False):
                self._link(result, placeholder, via=output)
            for item in control.node.users:
                index = item.args[-1]
                if isinstance(index, int):
                    self._link(results[index], item, via=output)
                    if index < len(control.carried):  # A loop may not run at all.
                        self._link(control.carried[index], item, via=control.node)

    def _link_inputs(self, node: Node) -> None:
        for source in value_inputs(node):
            self._link(source, node)

    def _link(self, producer: object, consumer: Node, via: Node | None = None) -> None:
        if isinstance(producer, Node) and _holds_tensors(producer):
            self.consumers[producer].append(consumer)
            self.producers[consumer].append(producer)
            if via is not None:
                self._crossings[producer, consumer] = (producer, via)


def _holds_tensors(node: Node) -> bool:
    value = value_of(node)
    return value is None or any(hasattr(leaf, "shape") for leaf in tree_leaves(value))


def _reach(starts: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    reached = set(starts)
    pending = list(reached)
    while pending:
        for node in step(pending.pop()):
            if node not in reached:
                reached.add(node)
                pending.append(node)
    return reached
