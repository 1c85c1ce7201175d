"""Puts back whatever running a TorchScript module changed in it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves_with_path

_OPAQUE_CALLS = ("prim::CallMethod", "prim::CallFunction", "prim::PythonOp", "prim::fork", "prim::awaitable")
_RECORDS = ("_jitquant_report", "_jitquant_origins")  # they are long, and no method touches them
_schema = functools.cache(torch._C.parse_schema)
_Module = TypeVar("_Module", bound=nn.Module)


class Attribute(NamedTuple):
    module_path: str
    owner: Any
    name: str
    is_parameter: bool


def attributes(module: Any, path: str = "") -> Iterator[Attribute]:
    """Each attribute under a C++ module, submodules aside."""
    layout: Any = torch._C.ConcreteModuleType.from_jit_type(module._type())
    for name, (_, is_parameter) in layout.get_attributes().items():
        yield Attribute(path, module, name, is_parameter)
    for name, child in torch._C.ModuleDict(module).items():
        yield from attributes(child, f"{path}.{name}" if path else name)


@contextmanager
def preserved(module: _Module) -> Iterator[_Module]:
    """Yields the module to run. Afterwards `module`, and torch's random state, are as they were."""
    with torch.random.fork_rng(devices=[]):
        slots = _slots(module)
        if slots is None:  # a copy is slower, but needs no undoing
            yield copy.deepcopy(module)
            return

        weights_are_safe = any(slot.is_parameter for slot, _ in slots) and not _may_write_attributes(module)
        tensors = {
            id(leaf): (leaf, leaf.detach(), leaf.detach().clone())
            for slot, value in slots
            if not (slot.is_parameter and weights_are_safe)
            for leaf in _contents(value)
            if isinstance(leaf, Tensor)
        }
        try:
            yield module
        finally:
            for tensor, view, content in tensors.values():
                _restore(tensor, view, content)
            for slot, value in slots:
                # Setting an unchanged list would part it from the other attributes that share it.
                if not _same(slot.owner.getattr(slot.name), value):
                    slot.owner.setattr(slot.name, value)


def _slots(module: nn.Module) -> list[tuple[Attribute, Any]] | None:
    """Each attribute with its value, if Python can read them all."""
    if not isinstance(module, ScriptModule):
        return None
    try:
        slots = (slot for slot in attributes(module._c) if slot.name not in _RECORDS)
        return [(slot, slot.owner.getattr(slot.name)) for slot in slots]
    except RuntimeError:  # an object of a loaded script class
        return None


def _may_write_attributes(module: Any) -> bool:
    """False if every in-place op writes to a new tensor, which spares copying the weights."""
    if not module._c._has_method("forward"):
        return True  # its submodules are what is called
    blocks = [module._c._get_method(name).inlined_graph for name in module._c._method_names()]
    for block in blocks:
        for node in block.nodes():
            if node.kind() in _OPAQUE_CALLS:
                return True
            blocks.extend(node.blocks())
            if "!" in node.schema():
                arguments = zip(_schema(node.schema()).arguments, node.inputs(), strict=False)
                if any(formal.is_write and not _is_local(value) for formal, value in arguments):
                    return True
    return False


def _is_local(value: Any) -> bool:
    while (node := value.node()).kind().startswith("aten::") and node.schema() != "(no schema)":
        if all(result.alias_info is None for result in _schema(node.schema()).returns):
            return True
        value = node.inputsAt(0)
    return False


def _is_script_class(value: Any) -> bool:
    return not isinstance(value, Tensor) and torch.jit._state._get_script_class(type(value)) is not None


def _contents(value: Any) -> Iterator[Any]:
    for position, leaf in tree_leaves_with_path(value):
        yield from position
        yield from _contents(vars(leaf)) if _is_script_class(leaf) else [leaf]


def _same(now: Any, before: Any) -> bool:
    new, old = list(_contents(now)), list(_contents(before))
    return len(new) == len(old) and all(
        a is b or isinstance(a, torch.ScriptObject) or (not isinstance(a, Tensor) and a == b)
        for a, b in zip(new, old, strict=True)
    )


def _restore(tensor: Tensor, view: Tensor, content: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_meta:
        return
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if not tensor.is_quantized and not tensor.is_set_to(view):
            tensor.data = view  # resized in place
        # Version counters miss writes through .data and batch norm's running statistics.
        if not torch.equal(tensor, content):
            tensor.data.copy_(content)
