"""TorchScript's ops on numbers, lists and dicts. Through `torch.ops` they would fix sizes and copy lists."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch


def negation(value: Any) -> Any:
    return torch.sym_not(value)


def _equal(a: Any, b: Any) -> Any:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and functools.reduce(operator.and_, map(_equal, a, b), True)
    return a == b


def _contains(container: Any, item: Any) -> Any:
    if isinstance(container, list):
        return functools.reduce(operator.or_, (_equal(other, item) for other in container), False)
    return item in container


def _extreme(choose: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *args: functools.reduce(choose, args[0] if len(args) == 1 else args)


def _append(container: list[Any], item: Any) -> list[Any]:
    container.append(item)
    return container


def _set_item(container: Any, key: Any, item: Any) -> Any:
    container[key] = item
    return container


def _is_same(a: Any, b: Any) -> bool:
    return a is b


# For any arguments.
STRUCTURAL: dict[str, Callable[..., Any]] = {
    "read": lambda value: value,
    "prim::unchecked_cast": lambda value: value,
    "prim::unchecked_unwrap_optional": lambda value: value,
    "aten::_unwrap_optional": lambda value: value,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "aten::__is__": _is_same,
    "aten::__isnot__": lambda a, b: not _is_same(a, b),
    "aten::is_grad_enabled": lambda: False,
    "aten::set_grad_enabled": lambda _: None,
}

# For a first argument that is a list, a dict or a string.
ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    "aten::len": len,
    "aten::__getitem__": operator.getitem,
    "aten::__contains__": _contains,
    "aten::slice": lambda items, start, end, step: items[start:end:step],
    "aten::list": list,
    "aten::copy": lambda container: container.copy(),
    "aten::add": operator.add,
    "aten::add_": operator.iadd,
    "aten::mul": operator.mul,
    "aten::append": _append,
    "aten::_set_item": _set_item,
    "aten::Delete": operator.delitem,
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::reverse": list.reverse,
    "aten::pop": lambda container, *key: container.pop(*key),
    "aten::clear": lambda container: container.clear(),
    "aten::update": dict.update,
    "aten::get": dict.get,
    "aten::keys": list,
    "aten::values": lambda mapping: list(mapping.values()),
    "aten::items": lambda mapping: list(mapping.items()),
    "aten::list_with_default": lambda sizes, defaults: sizes,
}

# For arguments and a result without tensors.
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "aten::add": operator.add,
    "aten::sub": operator.sub,
    "aten::mul": operator.mul,
    "aten::div": operator.truediv,
    "aten::floordiv": operator.floordiv,
    "aten::remainder": operator.mod,
    "aten::pow": lambda base, exponent: torch.sym_float(base) ** exponent,
    "aten::neg": operator.neg,
    "aten::sqrt": torch.sym_sqrt,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::sum": sum,
    "prim::abs": abs,
    "prim::min": _extreme(torch.sym_min),
    "prim::max": _extreme(torch.sym_max),
    "aten::eq": _equal,
    "aten::ne": lambda a, b: negation(_equal(a, b)),
    "aten::lt": operator.lt,
    "aten::le": operator.le,
    "aten::gt": operator.gt,
    "aten::ge": operator.ge,
    "aten::__and__": operator.and_,
    "aten::__or__": operator.or_,
    "aten::__not__": negation,
    "aten::__derive_index": lambda index, start, step: start + index * step,
}

# These take a number or a tensor of one element.
CASTS: dict[str, Callable[[Any], Any]] = {
    "aten::Int": torch.sym_int,
    "aten::IntImplicit": torch.sym_int,
    "aten::Float": torch.sym_float,
    "aten::FloatImplicit": torch.sym_float,
    "aten::Bool": lambda value: value if isinstance(value, bool | torch.SymBool) else value != 0,
    "aten::ScalarImplicit": lambda value: value,
    "aten::item": lambda value: value,
}
