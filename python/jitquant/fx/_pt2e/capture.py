"""Turns each kind of model that we accept into an ATen graph of our own."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from jitquant._base.errors import QuantizationError
from jitquant.fx._aten import ops
from jitquant.fx._aten.aliases import find_state
from jitquant.fx._aten.control_flow import IS_BODY, ControlFlow, control_flow_in, inputs_of
from jitquant.fx._aten.export import ExampleInputs, as_arguments, export_dynamic, reporting_failure
from jitquant.fx._aten.nodes import all_nodes, arguments, attribute, op_name, value_of, written_inputs
from jitquant.fx._pt2e.masks import EXAMPLE_MAGNITUDE, magnitude
from jitquant.fx._script.convert import convert, is_quantized, read_script

Model = ExportedProgram | nn.Module


def to_program(model: Model, example_inputs: ExampleInputs | None) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        if example_inputs is not None:
            raise QuantizationError("an ExportedProgram has its own example inputs: leave example_inputs out")
        return model
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an ExportedProgram or an nn.Module, not {type(model).__name__}")
    if example_inputs is None:
        raise QuantizationError(
            f"a {type(model).__name__} must be exported first: pass example_inputs=(x, ...)"
        )
    args = as_arguments(example_inputs)
    if not isinstance(model, torch.jit.ScriptModule):
        with reporting_failure(), torch.no_grad():
            return export_dynamic(model, args)
    script = read_script(model)
    if is_quantized(script):
        raise QuantizationError("this TorchScript module is already quantized: pass the float one")
    with reporting_failure():
        return convert(model, script, args)


def functionalize(program: ExportedProgram) -> ExportedProgram:
    """Leaves no write but the final ones to inputs and buffers, and no layer inside a grad-mode wrapper."""

    def needs_it(node: Node) -> bool:
        if op_name(node) in ops.BATCH_NORM:  # Its schema does not admit that it updates statistics.
            return bool(arguments(node).get("training"))
        wraps_a_graph = any(isinstance(value_of(source), GraphModule) for source in node.all_input_nodes)
        return bool(written_inputs(node)) or (wraps_a_graph and ControlFlow.of(node) is None)

    if not any(map(needs_it, all_nodes(program.graph_module))):
        return program
    with torch.no_grad():
        functional: ExportedProgram = program.run_decompositions({})
    return functional


def working_copy(model: ExportedProgram | GraphModule, *, copy_tensors: bool) -> GraphModule:
    """A graph that is ours to edit, in which each body holds the stored tensors that it uses."""
    is_program = isinstance(model, ExportedProgram)
    source = model.module() if isinstance(model, ExportedProgram) else model
    module = _copy(source, {} if copy_tensors else None)
    if is_program and model.example_inputs:
        for placeholder, example in zip(inputs_of(module), tree_leaves(model.example_inputs), strict=False):
            if type(example) is Tensor and example.is_floating_point():
                placeholder.meta[EXAMPLE_MAGNITUDE] = magnitude(example)
    _sink_stored_operands(module)
    return module


def _copy(module: GraphModule, copies: dict[int, Tensor] | None) -> GraphModule:
    attributes = {}
    for node in module.graph.nodes:
        if node.op not in ("get_attr", "call_module"):
            continue
        value = attribute(node)
        if isinstance(value, GraphModule):
            value = _copy(value, copies)
            value.meta[IS_BODY] = True
        elif isinstance(value, Tensor) and copies is not None:
            if id(value) not in copies:
                # With gradients, control flow would trace its bodies, observers and all, at every call.
                clone = value.detach().clone()
                copies[id(value)] = nn.Parameter(clone, False) if isinstance(value, nn.Parameter) else clone
            value = copies[id(value)]
        attributes[node.target] = value
    result = GraphModule(attributes, copy.deepcopy(module.graph))
    result.meta.update(module.meta)
    return result


def _sink_stored_operands(module: GraphModule) -> None:
    for control in control_flow_in(module):
        control.sink_stored_operands(find_state(module))
        for inner in control.graphs:
            _sink_stored_operands(inner)
    module.recompile()
