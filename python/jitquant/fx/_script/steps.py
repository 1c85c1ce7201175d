"""Computes one step that has no blocks."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from jitquant.fx._aten.torch_private import schema_of_op
from jitquant.fx._script import python_ops, sizes, tensor_ops
from jitquant.fx._script.ir import Script, Step
from jitquant.fx._script.quantized import Quantized
from jitquant.fx._script.sizes import Number
from jitquant.fx._script.values import items

# Contexts that change nothing in a graph that is not trained.
_IDLE_CONTEXTS = ("no_grad", "enable_grad", "record_function")


def compute(script: Script, step: Step, args: list[Any]) -> list[Any]:
    """Returns the value of each output."""
    if step.kind in ("prim::ListUnpack", "prim::TupleUnpack"):
        return list(args[0])
    result = _result(script, step, args)
    return [result] if len(step.outputs) == 1 else list(result) if step.outputs else []


def _result(script: Script, step: Step, args: list[Any]) -> Any:
    kind, first = step.kind, args[0] if args else None
    if kind in python_ops.STRUCTURAL:
        return python_ops.STRUCTURAL[kind](*args)
    if kind in python_ops.CASTS and not isinstance(first, str):
        return python_ops.CASTS[kind](_number_in(first))
    if kind in ("prim::CreateObject", "prim::GetAttr", "prim::SetAttr", "prim::Enter", "prim::Exit"):
        return _object_op(step, args)

    is_on_container = isinstance(first, list | dict | str)
    if is_on_container and kind in python_ops.ON_CONTAINERS:
        return python_ops.ON_CONTAINERS[kind](*args)
    if is_on_container and step.op is not None and schema_of_op(step.op).is_mutable:
        raise ValueError("torch.export has no equivalent")
    has_tensors = any(isinstance(item, Tensor | Quantized | Number) for item in items(args))
    if kind in python_ops.ON_NUMBERS and not has_tensors and script.tensors.isdisjoint(step.outputs):
        return python_ops.ON_NUMBERS[kind](*args)

    if isinstance(first, Number):
        result = sizes.compute(kind, args)
        if kind.endswith("_") and not kind.endswith("__"):
            if result is None:
                raise ValueError("a size is changed in place to something that is no size")
            first.value = result.value
            return first
        if result is not None:
            return result
    return tensor_ops.call(step, sizes.as_operand(kind, args))


def _number_in(value: Any) -> Any:
    if isinstance(value, Number):
        return value.value
    if isinstance(value, Quantized):
        value = value.dequantize()
    return value.item() if torch.is_tensor(value) else value


def _object_op(step: Step, args: list[Any]) -> Any:
    if step.kind == "prim::CreateObject":
        return SimpleNamespace(__name__=step.name)
    if step.kind == "prim::GetAttr":
        return getattr(args[0], step.name)
    if not isinstance(args[0], SimpleNamespace):
        raise ValueError("it changes an object that outlives the call")
    if step.kind == "prim::SetAttr":
        setattr(args[0], step.name, args[1])
    elif args[0].__name__ not in _IDLE_CONTEXTS:
        raise ValueError(f"torch.export has no equivalent of `with {args[0].__name__}`")
    return None
