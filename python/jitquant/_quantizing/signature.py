"""Reads the items of a user's inputs as the arguments of a method."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from jitquant._base.calls import Call, Sample, find_method, public_methods, some_methods
from jitquant._base.errors import QuantizationError

_PLAIN_TYPES: dict[str, Any] = {
    "TensorType": Tensor,
    "IntType": int,
    "FloatType": int | float,
    "BoolType": bool,
    "StringType": str,
}


def read_samples(
    module: Any, inputs: Any, tell: Callable[[str], None], noun: str = "input"
) -> Iterator[Sample]:
    """One sample for each item. A lone tensor, dict, call or tuple of arguments is one item."""
    forward = Signature(module, "forward", tell) if module._has_method("forward") else None
    is_one_call = forward is not None and forward.is_one_call(inputs)
    if isinstance(inputs, Tensor | Mapping | Call) or is_one_call:
        inputs = [inputs]
    if not isinstance(inputs, Iterable) or isinstance(inputs, str | bytes):
        raise QuantizationError(
            f"inputs must be an iterable of tensors, tuples or dicts, not {type(inputs).__name__}"
        )
    full_names: dict[str, str] = {}

    def read(number: int, item: Any) -> Sample:
        if isinstance(item, Sample):
            return replace(item, origin=f"{noun} {number} from {item.origin}")
        if isinstance(item, Call):
            if item.method not in full_names:
                full_names[item.method] = find_method(module, item.method)[0]
            return Sample(item.args, item.kwargs, full_names[item.method], f"{noun} {number}")
        if forward is None:
            methods = list(public_methods(module))
            raise QuantizationError(
                f"the model has no method 'forward', so each {noun} must name its method, as in "
                f"jitquant.Call({next(iter(methods), 'method')!r}, x); it has "
                f"{some_methods(module)}"
            )
        return replace(forward.sample(item), origin=f"{noun} {number}")

    return (read(number, item) for number, item in enumerate(inputs, 1))


class Signature:
    def __init__(self, module: Any, method: str, tell: Callable[[str], None]) -> None:
        self._module, self._method, self._tell = module, method, tell
        self.arguments = find_method(module, method)[1].arguments[1:]
        self._names = [argument.name for argument in self.arguments]
        self._required = [argument.name for argument in self.arguments if not argument.has_default_value()]

    def __str__(self) -> str:
        return f"{self._method}({', '.join(f'{a.name}: {a.type}' for a in self.arguments)})"

    def is_one_call(self, inputs: Any) -> bool:
        return isinstance(inputs, tuple) and len(self._required) > 1 and not any(map(_is_item, inputs))

    def sample(self, item: Any) -> Sample:
        if isinstance(item, Sample | Call):
            return Sample(item.args, item.kwargs)
        if isinstance(item, Mapping) and (
            self._first_kind() != "DictType" or isinstance(item.get(self._names[0]), Mapping)
        ):
            return Sample((), self._by_name(item))
        if not isinstance(item, tuple | list) or self._is_first_argument(item):
            return Sample((item,))
        if len(item) > len(self._names):  # a DataLoader also yields the labels
            self._tell(
                f"{self} takes fewer arguments than the {len(item)} of each input; the last were left out"
                + self._hint(lambda other: other.takes(item))
            )
        return Sample(tuple(item[: len(self._names)]))

    def positional(self, item: Any) -> tuple[Any, ...]:
        """A value for every argument, defaults included."""
        sample = self.sample(item)
        given = {**dict(zip(self._names, sample.args, strict=False)), **sample.kwargs}
        if missing := [name for name in self._required if name not in given]:
            raise QuantizationError(f"the inputs lack {', '.join(missing)} for {self}")
        return tuple(given.get(argument.name, argument.default_value) for argument in self.arguments)

    def takes(self, values: Sequence[Any]) -> bool:
        return len(self._required) <= len(values) <= len(self._names) and all(
            _fits(value, argument.type) for value, argument in zip(values, self.arguments, strict=False)
        )

    def _by_name(self, item: Mapping[Any, Any]) -> dict[str, Any]:
        extra = sorted(map(str, item.keys() - set(self._names)))
        if not extra or not all(name in item for name in self._required):
            return dict(item)
        self._tell(
            f"{self} does not take {', '.join(extra)}, which the inputs have; they were left out"
            + self._hint(lambda other: item.keys() <= set(other._names))
        )
        return {name: item[name] for name in self._names if name in item}

    def _hint(self, suits: Callable[[Signature], bool]) -> str:
        for name in self._module._method_names():
            if not name.startswith("_") and suits(other := Signature(self._module, name, self._tell)):
                return f". They would suit {other}: to call that, pass jitquant.Call({name!r}, ...)"
        return ""

    def _first_kind(self) -> str:
        return str(_unwrapped(self.arguments[0].type).kind()) if self.arguments else ""

    def _is_first_argument(self, item: tuple[Any, ...] | list[Any]) -> bool:
        if self._first_kind() not in ("ListType", "TupleType"):
            return False
        whole, spread = self.takes([item]), self.takes(item[: len(self._names)])
        if whole or spread:
            return whole and (not spread or isinstance(item, list))
        return not (item and _is_item(item[0]))


def _unwrapped(declared: Any) -> Any:
    return declared.getElementType() if declared.kind() == "OptionalType" else declared


def _fits(value: Any, declared: Any) -> bool:
    if value is None:
        return declared.kind() in ("OptionalType", "NoneType", "AnyType")
    declared = _unwrapped(declared)
    kind = declared.kind()
    if kind == "ListType":
        return isinstance(value, list | tuple) and all(
            _fits(item, declared.getElementType()) for item in value
        )
    if kind == "TupleType":
        parts = declared.elements()
        return isinstance(value, list | tuple) and len(value) == len(parts) and all(map(_fits, value, parts))
    if kind == "DictType":
        return isinstance(value, Mapping) and all(
            _fits(item, declared.getValueType()) for item in value.values()
        )
    return isinstance(value, _PLAIN_TYPES.get(kind, object))


def _is_item(value: Any) -> bool:
    return isinstance(value, tuple | list | Mapping | Call)
