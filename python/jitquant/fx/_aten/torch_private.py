"""Every use of private torch API, so that a new torch release can break one file only."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Importing it defines the ops.
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.export._patches import (
    register_gru_while_loop_decomposition,
    register_lstm_while_loop_decomposition,
)
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

decomposed = torch.ops.quantized_decomposed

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


def schema_of_op(op: OpOverload) -> Any:
    return op._schema


def script_op(schema: str) -> OpOverload | None:
    """The op of a TorchScript node. Control flow, and the ops that build values, have none."""
    namespace, _, full_name = schema.partition("(")[0].partition("::")
    name, _, overload = full_name.partition(".")
    packet = getattr(getattr(torch.ops, namespace), name, None) if name else None
    op = getattr(packet, overload or "default", None)
    return op if isinstance(op, OpOverload) else None


def script_object(module: torch.jit.ScriptModule) -> Any:
    """The module inside the Python wrapper, whose own attributes hide some of the module's."""
    return module._c


def script_attribute(owner: Any, name: str) -> Any:
    return owner.getattr(name)


def script_parameters(module: torch.jit.ScriptModule) -> list[tuple[str, Any]]:
    """The name and the default of each argument of `forward`."""
    return [
        (formal.name, formal.default_value if formal.has_default_value() else inspect.Parameter.empty)
        for formal in script_object(module)._get_method("forward").schema.arguments[1:]
    ]


def has_script_hooks(module: torch.jit.ScriptModule) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def require(condition: Any) -> None:
    """Makes the program check a condition on data."""
    torch._check(condition)


@contextmanager
def rehearsal(symbol: torch.SymBool) -> Iterator[None]:
    """In the export that `symbol` belongs to, ops meanwhile give their shapes and are not recorded."""
    with disable_proxy_modes_tracing(), symbol.node.shape_env.ignore_fresh_unbacked_symbols():
        yield


@contextmanager
def free_sequence_lengths() -> Iterator[None]:
    """Otherwise export finds the shapes of an LSTM or GRU by unrolling it, which fixes the length."""
    with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
        yield
