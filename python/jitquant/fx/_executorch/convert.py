"""From an ExportedProgram to the bytes of an ExecuTorch file."""

from __future__ import annotations

import logging
import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.graph import CodeGen

from jitquant._base.errors import QuantizationError, gist
from jitquant._base.notes import no_deprecation_warnings, only_errors_from, quietly
from jitquant._base.trees import copied, tensors_in
from jitquant._reports.delegation import Delegation
from jitquant.fx._aten.aliases import find_state
from jitquant.fx._aten.nodes import all_nodes
from jitquant.fx._executorch.activations import legalize_activations, make_signed
from jitquant.fx._executorch.constants import fold_constants, store_numbers
from jitquant.fx._executorch.layers import dynamic_recurrent_weights, legalize_layers
from jitquant.fx._executorch.rows import unstretch_rows
from jitquant.fx._executorch.shapes import InputShape, input_shapes
from jitquant.fx._executorch.spellings import decompose, remove_idle_copies, respell


@contextmanager
def _logging_kept() -> Iterator[None]:
    """ExecuTorch configures the root logger when it is imported, unless that has a handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with only_errors_from("", "torch", "torchao", "executorch"):
            yield
    finally:
        logging.root.removeHandler(handler)


with _logging_kept(), quietly():
    import executorch.runtime  # isort: skip
    import executorch.kernels.quantized  # noqa: F401  # Q/DQ kernels for outside a delegate; after the runtime
    from executorch import exir
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir.lowered_backend_module import LoweredBackendModule
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

_DTYPE_CHECK = torch.ops.aten._assert_tensor_metadata.default


def to_executorch(
    program: ExportedProgram, example: tuple[Any, ...], texts: Mapping[str, str]
) -> tuple[bytes, list[InputShape], Delegation]:
    """The file's `forward` takes the tensors of `example`, and each of `texts` has a method."""
    shapes = tuple(shape.dynamic_dims() for shape in input_shapes(program))
    partitioner = XnnpackPartitioner()
    try:
        with _logging_kept(), no_deprecation_warnings():
            module = _for_the_delegate(program, partitioner.ops_to_not_decompose(program)[0])
            with quietly():
                tensors = tuple(copied([x.contiguous() for x in tensors_in(example)]))
                legal = torch.export.export(module, tensors, dynamic_shapes=shapes)
                inputs = input_shapes(legal)
                edge = exir.to_edge_transform_and_lower(
                    legal,
                    partitioner=[partitioner],
                    constant_methods=dict(texts) or None,
                )
                delegation = _delegation_of(edge.exported_program().graph_module, inputs)
                # Without this pass, state starts from whatever is in memory.
                config = exir.ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])
                return edge.to_executorch(config).buffer, inputs, delegation
    except (QuantizationError, Warning):
        raise
    except Exception as error:  # the lowering raises almost any type
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise QuantizationError(f"the model could not be lowered to ExecuTorch: {gist(cause)}") from error


def _for_the_delegate(program: ExportedProgram, kept_whole: list[Any]) -> GraphModule:
    unstretch_rows(program.graph_module)
    recurrent = dynamic_recurrent_weights(program)
    with quietly():
        module: Any = decompose(program, kept_whole).module(check_guards=False)
    state = find_state(module)
    for node in state:
        if node.op == "placeholder":
            raise QuantizationError(
                f"a call changes the input '{node.target}', and an ExecuTorch file works on a copy of it: "
                "return the new value instead"
            )
    _take_and_return_only_tensors(module)
    for node in module.graph.find_nodes(op="call_function", target=_DTYPE_CHECK):
        module.graph.erase_node(node)  # it would count as a second reader
    if not state:  # a copy may keep a value from being overwritten
        remove_idle_copies(module)
    respell(module)
    module.graph.eliminate_dead_code()
    fold_constants(module, state)
    store_numbers(module, state)
    make_signed(module)
    legalize_layers(module, state, recurrent)
    legalize_activations(module)
    return GraphModule(module, module.graph)  # without the tensors that are no longer read


def _take_and_return_only_tensors(module: GraphModule) -> None:
    """A method of an ExecuTorch file has a flat list of each. Other arguments are constants by now."""
    graph = module.graph
    graph.set_codegen(CodeGen())
    for node in graph.find_nodes(op="placeholder"):
        if not isinstance(node.meta.get("val"), Tensor):
            graph.erase_node(node)
    output: Any = graph.output_node()
    output.args = (tuple(leaf for leaf in output.args[0] if isinstance(leaf, Node)),)


def _delegation_of(module: GraphModule, inputs: list[InputShape]) -> Delegation:
    delegates = [part for part in module.modules() if isinstance(part, LoweredBackendModule)]
    inside = sum(len(_ops_of(part.original_module.graph_module)) for part in delegates)
    outside = Counter(_ops_of(module))
    total = inside + outside.total()
    share = inside / total if total else 1.0
    return Delegation(len(delegates), share, dict(outside.most_common()), list(map(str, inputs)))


def _ops_of(module: GraphModule) -> list[str]:
    """The names of the ATen ops that give tensors."""
    names = (
        node.target.__name__.split(".")  # type: ignore[union-attr]
        for node in all_nodes(module)
        if node.op == "call_function"
        and node.target is not operator.getitem
        and tensors_in(node.meta.get("val"))
    )
    return [
        name[1].strip("_").removesuffix("_copy") for name in names if name[0] in ("aten", "dim_order_ops")
    ]
