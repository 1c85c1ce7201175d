"""Puts back whatever running a TorchScript module changed in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of nested tuples, lists and dicts, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def leaves(value: Any, position: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Everything inside nested tuples, lists and dicts, with the keys that lead to it."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*position, key))
    else:
        yield position, value


def attributes(module: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """The path, owner and name of each attribute under a C++ module, submodules aside."""
    layout = torch._C.ConcreteModuleType.from_jit_type(module._type())  # type: ignore[attr-defined]
    for name in layout.get_attributes():
        yield prefix + name, module, name
    for name, child in torch._C.ModuleDict(module).items():  # type: ignore[attr-defined]
        yield from attributes(child, f"{prefix}{name}.")


@contextmanager
def preserved(module: torch.jit.ScriptModule) -> Iterator[None]:
    """Restores the module's attributes, and torch's random state, on the way out.

    Plain tensors are copied once. Packed weights cannot be written to, so they are not.
    """
    slots = []
    tensors: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
    for _, owner, name in attributes(module._c):
        try:
            value = owner.getattr(name)
        except RuntimeError:
            continue  # an object of a script class that Python does not know cannot be read
        slots.append((owner, name, value))
        for leaf in _contents(value):
            if isinstance(leaf, Tensor) and id(leaf) not in tensors:
                tensors[id(leaf)] = leaf, leaf.detach(), leaf.detach().clone()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for tensor, view, content in tensors.values():
            _restore(tensor, view, content)
        for owner, name, value in slots:
            # Setting an unchanged list would part it from the other attributes that share it.
            if not _same(owner.getattr(name), value):
                owner.setattr(name, value)


def _is_script_class(value: Any) -> bool:
    return not isinstance(value, Tensor) and torch.jit._state._get_script_class(type(value)) is not None


def _contents(value: Any) -> Iterator[Any]:
    for position, leaf in leaves(value):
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
