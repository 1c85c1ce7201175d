"""Inserts the observers of an annotated model, so that stock `convert_pt2e` can finish it."""

from __future__ import annotations

import itertools
import warnings
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torchao.quantization.pt2e import ObserverBase
from torchao.quantization.pt2e.prepare import prepare as insert_annotated_observers
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from jitquant.fx._aten.control_flow import ControlFlow, control_flow_in, inputs_of
from jitquant.fx._aten.nodes import attribute, inherit_origin, unused_name
from jitquant.fx._pt2e.annotations import annotation_of, specs_of
from jitquant.fx._pt2e.sharing import sharing_made_explicit


def insert_observers(module: GraphModule, quantizer: Quantizer) -> GraphModule:
    for control in control_flow_in(module):
        for node in control.body_nodes:
            body = insert_observers(attribute(node), quantizer)
            # It must come before every observer. torchao wants it to have an argument; any will do.
            first = [next(iter(body.graph.nodes)), *inputs_of(body)][-1]
            _insert_hook(body, UncalibratedBodyHook(str(node.target)), first, before=first.next)
            setattr(module, str(node.target), body)

    # torchao refuses keywords that are nodes, and prints those that are lists.
    keywords = {node: node.kwargs for node in module.graph.nodes if node.kwargs and annotation_of(node)}
    for node in keywords:
        node.kwargs = {}
    with sharing_made_explicit(module):
        observed: GraphModule = insert_annotated_observers(
            module, {}, is_qat=False, obs_or_fq_callback=quantizer.prepare_obs_or_fq_callback
        )
    # An input's observer lands right after it, and so ahead of the next input.
    for earlier, later in itertools.pairwise(inputs_of(observed)):
        earlier.append(later)
    for node, kwargs in keywords.items():
        node.kwargs = map_arg(kwargs, _observed_output)
    for node in observed.graph.nodes:
        if node.op == "call_module" and node.all_input_nodes and "stack_trace" not in node.meta:
            inherit_origin(node, node.all_input_nodes[0])

    for control in control_flow_in(observed):
        _insert_hook(observed, ControlFlowHook(), control.body_nodes[0], before=control.node)
    observed.meta = module.meta | observed.meta
    observed.recompile()
    return observed


def _observed_output(node: Node) -> Node:
    if node not in specs_of([node]):
        return node
    return next((user for user in node.users if user.op == "call_module"), node)


def _insert_hook(module: GraphModule, hook: ConvertHook, argument: Node, before: Node) -> None:
    name = unused_name(module, "convert_hook")
    module.add_module(name, hook)
    with module.graph.inserting_before(before):
        inherit_origin(module.graph.call_module(name, (argument,)), before)
    module.recompile()


class ConvertHook(ObserverBase):  # type: ignore[misc]
    """Observes nothing. `convert_pt2e` calls the `convert` method of any observer that has one."""

    _is_impure = True  # Keeps the call through dead-code elimination.

    def __init__(self) -> None:
        super().__init__(dtype=torch.float32)

    def forward(self, *unused: Any) -> None:
        pass

    def calculate_qparams(self) -> None:
        raise TypeError("a convert hook has no qparams")


class ControlFlowHook(ConvertHook):
    """Converts the bodies that `convert_pt2e` does not visit, such as the branches of a cond."""

    def convert(self, module: GraphModule, node: Node) -> None:
        body = node.all_input_nodes[0]
        module.graph.erase_node(node)
        control = next(filter(None, map(ControlFlow.of, body.users)))
        for body in control.body_nodes:
            if any(isinstance(child, ConvertHook) for child in attribute(body).children()):
                setattr(module, str(body.target), convert_pt2e(attribute(body)))
        control.lift_stored_tensors()
        # `convert_pt2e` goes on to delete the submodules of bodies, taking them for unused.
        for graph in control.graphs:
            vars(graph).update(graph.named_children())


class UncalibratedBodyHook(ConvertHook):
    """Leaves a body in float if calibration never ran it: its observers would give a scale of 1."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("has_run", torch.tensor(False))

    def forward(self, *unused: Any) -> None:
        self.has_run.fill_(True)

    def convert(self, module: GraphModule, node: Node) -> None:
        module.graph.erase_node(node)
        if self.has_run or not specs_of(module.graph.nodes):
            return
        warnings.warn(f"calibration never ran the body '{self.name}', so it stays in float", stacklevel=1)
        for other in module.graph.nodes:
            other.meta.pop(Q_ANNOTATION_KEY, None)
            if other.op == "call_module" and not isinstance(observer := attribute(other), ConvertHook):
                # `convert_pt2e` drops a static float32 observer.
                observer.dtype, observer.is_dynamic = torch.float32, False
