"""The pipeline from a float model to one with observers."""

from __future__ import annotations

import warnings

from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e import quantizer as pt2e

from jitquant._base.errors import QuantizationError
from jitquant.fx._aten import ops
from jitquant.fx._aten.canonical import canonicalize
from jitquant.fx._aten.control_flow import IS_BODY, control_flow_in, inputs_of, model_and_bodies
from jitquant.fx._aten.export import ExampleInputs
from jitquant.fx._aten.nodes import all_nodes, arguments, attribute, op_name
from jitquant.fx._aten.torch_private import INPUT_GUARDS
from jitquant.fx._pt2e.annotations import annotation_of, remove_unsafe_annotations
from jitquant.fx._pt2e.capture import Model, functionalize, to_program, working_copy
from jitquant.fx._pt2e.fold import fold_weights
from jitquant.fx._pt2e.modules import MODULE_TYPES, module_types, modules_of, name_modules_by_weights
from jitquant.fx._pt2e.observe import insert_observers
from jitquant.fx._pt2e.quantizer import Quantizer
from jitquant.fx._pt2e.unfilled import zero_empties_that_get_filled


def prepare(
    model: Model, quantizer: pt2e.Quantizer | None = None, *, example_inputs: ExampleInputs | None = None
) -> GraphModule:
    """Returns a copy of `model` with observers, to calibrate and then pass to torchao's `convert_pt2e`.

    Args:
        model: An ExportedProgram or, with `example_inputs`, an nn.Module, a GraphModule or a float
            ScriptModule. It is not changed.
        quantizer: Any PT2E quantizer; `Quantizer()` by default. Its annotations are dropped wherever
            they would crash calibration or ruin the result.
        example_inputs: The positional arguments of one call. Their dimensions stay dynamic.
    """
    if quantizer is None:
        quantizer = Quantizer()
    elif not isinstance(quantizer, pt2e.Quantizer):
        raise TypeError(f"quantizer must be an instance of torchao's PT2E Quantizer, not {quantizer!r}")
    if isinstance(model, ExportedProgram | nn.Module):
        _refuse_quantized(model.graph_module if isinstance(model, ExportedProgram) else model)
    program = to_program(model, example_inputs)
    _warn_if_training(program)
    module = working_copy(functionalize(program), copy_tensors=True)
    guards = _take_input_guards(module)

    types = module_types(model) if isinstance(model, nn.Module) else {}
    types |= {path: kind for node in all_nodes(module) for path, kind in modules_of(node) if path}
    name_modules_by_weights(module, types)
    module.meta[MODULE_TYPES] = dict(pair for node in all_nodes(module) for pair in modules_of(node)) | types

    for graph in model_and_bodies(module):
        canonicalize(graph)
        fold_weights(graph)
    zero_empties_that_get_filled(module)
    module = _transform(module, quantizer)
    for graph in reversed(list(model_and_bodies(module))):
        quantizer.annotate(graph)
        quantizer.validate(graph)
    remove_unsafe_annotations(module)

    module = insert_observers(module, quantizer)
    if guards is not None:
        _restore_input_guards(module, guards)
    return module


def _refuse_quantized(model: nn.Module) -> None:
    for node in all_nodes(model):
        if getattr(node.target, "namespace", None) == "quantized_decomposed":
            raise QuantizationError(
                f"the model is already quantized (see node '{node.name}'): pass the float one"
            )
    for node in all_nodes(model):
        if annotation_of(node):
            raise QuantizationError(
                f"node '{node.name}' is already annotated, and annotations do not survive an export: pass "
                "the float model, and annotate in a quantizer (torchao's ComposableQuantizer joins several)"
            )


def _warn_if_training(program: ExportedProgram) -> None:
    for node in all_nodes(program.graph_module):
        name, given = op_name(node), arguments(node)
        updates_statistics = name in ops.BATCH_NORM and given.get("training") and given.get("running_mean")
        if updates_statistics or ("dropout" in name and given.get("train") and given.get("p")):
            warnings.warn(f"'{node.name}' is in training mode: call eval() on the model first", stacklevel=3)
            return


def _transform(module: GraphModule, quantizer: pt2e.Quantizer) -> GraphModule:
    meta = dict(module.meta)
    module = quantizer.transform_for_annotation(module)
    module.meta = meta | module.meta
    for control in control_flow_in(module):
        for node in control.body_nodes:
            attribute(node).meta[IS_BODY] = True
            setattr(module, str(node.target), _transform(attribute(node), quantizer))
    return module


def _take_input_guards(module: GraphModule) -> nn.Module | None:
    """Quantizers that trace the graph again fail on the shape checks, so these wait outside."""
    for node in module.graph.find_nodes(op="call_module", target=INPUT_GUARDS):
        guards: nn.Module = attribute(node)
        module.graph.erase_node(node)
        module.delete_submodule(INPUT_GUARDS)
        return guards
    return None


def _restore_input_guards(module: GraphModule, guards: nn.Module) -> None:
    module.add_module(INPUT_GUARDS, guards)
    inputs = inputs_of(module)
    with module.graph.inserting_after(inputs[-1]):
        module.graph.call_module(INPUT_GUARDS, tuple(inputs))
    module.recompile()
