"""Reads the items of a user's inputs as the arguments of a method."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from jitquant._base.errors import QuantizationError
from jitquant._judging.measure import Sample


class Signature:
    def __init__(self, module: Any, method: str, tell: Callable[[str], None]) -> None:
        self._method = method
        self.arguments = module._get_method(method).schema.arguments[1:]
        self._names = [argument.name for argument in self.arguments]
        self._required = [argument.name for argument in self.arguments if not argument.has_default_value()]
        self._tell = tell

    def __str__(self) -> str:
        return f"{self._method}({', '.join(f'{a.name}: {a.type}' for a in self.arguments)})"

    def samples(self, inputs: Any) -> Iterator[Sample]:
        """One sample for each item. A lone tensor, dict or tuple of arguments is one item."""
        lone_call = (
            isinstance(inputs, tuple) and len(self._required) > 1 and not any(map(_is_container, inputs))
        )
        if isinstance(inputs, Tensor | Mapping) or lone_call:
            inputs = [inputs]
        if not isinstance(inputs, Iterable) or isinstance(inputs, str | bytes):
            raise QuantizationError(
                f"inputs must be an iterable of tensors, tuples or dicts, not {type(inputs).__name__}"
            )
        return map(self.sample, inputs)

    def sample(self, item: Any) -> Sample:
        if isinstance(item, Sample):
            return item
        if isinstance(item, Mapping) and (
            self._first_kind() != "DictType" or isinstance(item.get(self._names[0]), Mapping)
        ):
            extra = sorted(map(str, item.keys() - set(self._names)))
            if extra and all(name in item for name in self._required):
                self._tell(
                    f"{self} does not take {', '.join(extra)}, which the inputs have; they were left out"
                )
                item = {name: item[name] for name in self._names if name in item}
            return Sample((), dict(item))
        if not isinstance(item, tuple | list) or self._is_first_argument(item):
            return Sample((item,))
        if len(item) > len(self._names):  # a DataLoader also yields the labels
            self._tell(
                f"{self} takes fewer arguments than the {len(item)} of each input; the last were left out"
            )
        return Sample(tuple(item[: len(self._names)]))

    def positional(self, item: Any) -> tuple[Any, ...]:
        """A value for every argument, defaults included."""
        sample = self.sample(item)
        given = {**dict(zip(self._names, sample.args, strict=False)), **sample.kwargs}
        if missing := [name for name in self._required if name not in given]:
            raise QuantizationError(f"the inputs lack {', '.join(missing)} for {self}")
        return tuple(given.get(argument.name, argument.default_value) for argument in self.arguments)

    def _first_kind(self) -> str:
        return str(self.arguments[0].type.kind()) if self.arguments else ""

    def _is_first_argument(self, item: tuple[Any, ...] | list[Any]) -> bool:
        return self._first_kind() in ("ListType", "TupleType") and not (item and _is_container(item[0]))


def _is_container(value: Any) -> bool:
    return isinstance(value, tuple | list | Mapping)
