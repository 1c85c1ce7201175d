"""One call of one method, and how to make it."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import nn

from jitquant._base.errors import QuantizationError
from jitquant._base.trees import copied_with_flags


class Call:
    """An item of `inputs` that names its method, and gives its arguments just as they are.

    `method` is a method of the model, or the dotted path of a submodule or of one of its methods.
    """

    __module__ = "jitquant"

    def __init__(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        if not isinstance(method, str):
            raise QuantizationError(f"Call takes the name of a method first, not {type(method).__name__}")
        self.method, self.args, self.kwargs = method, args, kwargs

    def __repr__(self) -> str:
        parts = [*map(repr, (self.method, *self.args)), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"Call({', '.join(parts)})"


@dataclass(frozen=True)
class Sample:
    """A call whose method is known to exist."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    method: str = "forward"  # with the path of its submodule, such as encoder.forward
    origin: str = "an input"  # for messages

    def copy(self) -> Sample:
        """To keep, since an iterator may fill one buffer again and again."""
        args, kwargs = copied_with_flags((self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    @property
    def owner(self) -> str:
        return self.method.rpartition(".")[0]


def submodules(module: Any, path: str = "") -> dict[str, Any]:
    """A C++ module and all below it, by path."""
    found = {path: module}
    for name, child in torch._C.ModuleDict(module).items():
        found |= submodules(child, f"{path}.{name}" if path else name)
    return found


def public_methods(module: Any) -> dict[str, Any]:
    """The methods of a C++ module and of all below it, by dotted name."""
    return {
        f"{path}.{name}" if path else name: owner._get_method(name)
        for path, owner in submodules(module).items()
        for name in owner._method_names()
        if not name.startswith("_")
    }


def some_methods(module: Any) -> str:
    """For a message."""
    return ", ".join(list(public_methods(module))[:8]) or "none"


def find_method(module: Any, name: str) -> tuple[str, Any]:
    """The full name and the schema of the method that `name` stands for in a C++ module."""
    owners = submodules(module)
    full = f"{name}.forward" if name and name in owners else name
    path, _, own = full.rpartition(".")
    if path in owners and owners[path]._has_method(own):
        return full, owners[path]._get_method(own).schema
    near = difflib.get_close_matches(name, public_methods(module), n=1)
    hint = f"did you mean {near[0]!r}?" if near else f"it has {some_methods(module)}"
    raise QuantizationError(f"the model has no method {full!r} ({hint})")


def bound_method(module: nn.Module, method: str) -> Callable[..., Any]:
    *path, name = method.split(".")
    owner: Any = module
    for step in path:
        owner = owner._modules[step]
    # Calling the module itself also runs its hooks.
    return cast(Callable[..., Any], owner if name == "forward" else owner._c._get_method(name))
