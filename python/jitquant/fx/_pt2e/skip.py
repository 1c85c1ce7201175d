"""The user's filter: which nodes the default quantizer leaves in float."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable

from torch import nn
from torch.fx import GraphModule, Node

from jitquant._base.errors import QuantizationError
from jitquant.fx._aten.nodes import all_nodes
from jitquant.fx._pt2e.modules import MODULE_TYPES, modules_of, script_type_name, type_name

Selector = str | type[nn.Module] | Callable[[Node], bool]


class Skip:
    def __init__(self, selectors: Selector | Iterable[Selector]) -> None:
        self._paths: list[str] = []
        self._types: list[type] = []
        self._predicates: list[Callable[[Node], bool]] = []
        is_one = isinstance(selectors, str | nn.Module) or not isinstance(selectors, Iterable)
        for selector in [selectors] if is_one else selectors:  # type: ignore[union-attr]
            if isinstance(selector, str):
                self._paths.append(selector)
            elif isinstance(selector, type) and issubclass(selector, nn.Module):
                self._types.append(selector)
            elif callable(selector) and not isinstance(selector, type | nn.Module):
                self._predicates.append(selector)
            else:
                raise TypeError(f"skip takes module names, module types and predicates, not {selector!r}")

    def __call__(self, node: Node) -> bool:
        modules = modules_of(node)
        return (
            any(_is_within(path, skipped) for path, _ in modules for skipped in self._paths)
            or any(name in _type_names(skipped) for _, name in modules for skipped in self._types)
            or any(predicate(node) for predicate in self._predicates)
        )

    def report_unmatched(self, model: GraphModule) -> None:
        """A mistyped name must not quantize the module that it was meant to spare."""
        if not (self._paths or self._types):
            return
        known = {pair for node in all_nodes(model) for pair in modules_of(node)}
        known |= set(model.meta.get(MODULE_TYPES, {}).items())
        for skipped in self._paths:
            if not any(_is_within(path, skipped) for path, _ in known):
                raise QuantizationError(f"skip names the module '{skipped}', which the model does not have")
        for kind in self._types:
            if _type_names(kind).isdisjoint(name for _, name in known):
                warnings.warn(
                    f"skip names the type {kind.__name__}, but no node comes from one", stacklevel=4
                )


def _is_within(path: str, outer: str) -> bool:
    return outer in ("", path) or path.startswith(outer + ".")


def _type_names(kind: type) -> set[str]:
    """A graph records types by name, so subclasses are matched by theirs."""
    subclasses: list[type] = kind.__subclasses__()
    return {type_name(kind), script_type_name(kind.__name__)}.union(*map(_type_names, subclasses))
