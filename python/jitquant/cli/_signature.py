"""Matches what a file holds to the arguments of a model's method."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.jit import ScriptModule
from torch.utils._pytree import tree_map_only

from jitquant._base.calls import find_method
from jitquant._base.errors import QuantizationError
from jitquant._base.state import attributes
from jitquant._base.weights import constant_tensors
from jitquant._files.archive import TensorSpec
from jitquant.cli._folders import natural_order

Arguments = tuple[Any, ...]
_SCALARS = {"IntType": int, "FloatType": float, "BoolType": bool, "StringType": str, "NumberType": None}
_WIDEST_IN_TORCH = {"g": np.float64, "G": np.complex128}  # for NumPy's long doubles


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    return tree_map_only((Tensor, np.ndarray), function, value)


def outline(arguments: Sequence[Any]) -> str:
    """Such as "float32[1, 3], 16000"."""

    def spec(array: Any) -> TensorSpec:
        return TensorSpec(str(array.dtype).removeprefix("torch."), tuple(array.shape))

    return ", ".join(repr(map_arrays(spec, value)) for value in arguments)


def describe(arguments: Sequence[Any]) -> str:
    """The outline, short enough for a message."""
    text = outline(arguments)
    return text if len(text) <= 200 else text[:200] + "..."


def method_signature(schema: Any) -> str:
    """A method as Python would declare it, without self and the result."""
    parts = [
        f"{formal.name}: {formal.type.annotation_str}"
        + (f" = {formal.default_value!r}" if formal.has_default_value() else "")
        for formal in schema.arguments[1:]
    ]
    return f"{schema.name}({', '.join(parts)})"


class Signature:
    """The arguments of a method. `keys` picks and orders the saved values that fill them."""

    def __init__(self, module: ScriptModule, method: str, keys: Sequence[str] | None) -> None:
        self.method, schema = find_method(module._c, method)
        self._others = [
            (name, len(module._c._get_method(name).schema.arguments) - 1)
            for name in module._c._method_names()
            if not name.startswith("_")
        ]
        self._text = method_signature(schema)
        self._formals = schema.arguments[1:]
        self.required = [formal.name for formal in self._formals if not formal.has_default_value()]
        self._keys = keys
        self._floats = _weight_dtypes(module)
        self.unused: set[str] = set()

    def split(self, content: Any) -> tuple[Iterator[Any], bool]:
        """A file's records (the arguments of a call, or a stack of them), and whether it has several."""
        if isinstance(content, Mapping) and self._is_numbered_samples(content):
            return (content[key] for key in sorted(content, key=natural_order)), True
        if isinstance(content, list) and not self._is_one_call(content):
            return iter(content), len(content) > 1
        return iter([content]), False

    def bind(self, record: Any) -> Arguments:
        """The record's values in the order of the arguments."""
        if self._keys is not None:
            values = [self._pick(record, key) for key in self._keys]
        elif isinstance(record, Mapping):
            return self._bind_names(record)
        elif isinstance(record, list | tuple) and not self._is_first_argument(record):
            values = list(record)
        else:
            values = [record]
        if len(values) > len(self._formals):
            suited = [
                f"; they may be for {name}, which takes them with --call {name} PATH"
                for name, count in self._others
                if count == len(values)
            ]
            raise self._mismatch(
                f"has {len(values)} values a call ({describe(values)})",
                "choose among them with --keys, such as --keys 0, or save samples in a list"
                + "".join(suited[:1]),
            )
        if len(values) < len(self.required):
            raise self._mismatch(
                f"has {len(values)} value{'s' * (len(values) != 1)} a call ({describe(values)})",
                "save the arguments together, by name in a .npz or as a tuple in a .pt",
            )
        return tuple(values)

    def is_scalar(self, position: int) -> bool:
        return _kind(self._formals[position].type) in _SCALARS

    def convert(self, arguments: Arguments) -> Arguments:
        """Reads the arrays of one call into values of the types that the method declares."""
        return tuple(map(self._convert, self._formals, arguments))

    def _convert(self, formal: Any, value: Any) -> Any:
        kind = _kind(formal.type)
        if is_array(value) and kind in _SCALARS and np.prod(value.shape) == 1:
            item, cast = value.item(), _SCALARS[kind]
            # 16000.0 serves as an int, but 0.5 does not.
            return cast(item) if cast and not isinstance(item, str | bytes) and cast(item) == item else item
        if is_array(value) and formal.type.annotation_str in ("List[int]", "List[float]", "List[bool]"):
            return value.tolist()
        return map_arrays(self._to_tensor, value)

    def _to_tensor(self, array: Any) -> Tensor:
        if isinstance(array, np.ndarray):
            if array.dtype.kind not in "biufc":
                raise QuantizationError(f"holds an array of {array.dtype}, not of numbers")
            dtype = _WIDEST_IN_TORCH.get(array.dtype.char, array.dtype.newbyteorder("="))
            array = torch.from_numpy(np.array(array, dtype, order="C"))
        tensor: Tensor = array.detach()
        if tensor.is_floating_point():
            if len(self._floats) == 1:
                return tensor.to(next(iter(self._floats)))
            return tensor if tensor.dtype in self._floats else tensor.float()
        # Token ids are often stored in these, which almost no op accepts.
        return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor

    def _bind_names(self, record: Mapping[Any, Any]) -> Arguments:
        names = [formal.name for formal in self._formals]
        named = [name for name in names if name in record]
        if named and set(named) >= set(self.required):
            self.unused.update(str(key) for key in record if key not in names)
            return tuple(
                record.get(formal.name, formal.default_value)
                for formal in self._formals[: names.index(named[-1]) + 1]
            )
        if self._takes("DictType"):
            return (dict(record),)
        positions = [f"arr_{index}" for index in range(len(record))]  # as np.savez names them
        if set(record) == set(positions):
            return self.bind(tuple(record[key] for key in positions))
        if len(record) == 1 and len(self.required) <= 1:
            return self.bind(tuple(record.values()))
        hint = "name the ones to use, in the order of the arguments, with --keys"
        raise self._mismatch(f"has the keys {_listed(record)}", hint)

    def _pick(self, record: Any, key: str) -> Any:
        if isinstance(record, Mapping):
            choices = {str(name): name for name in record}
        else:
            record = record if isinstance(record, list | tuple) else [record]
            choices = {str(index): index for index in range(len(record))}
        if key not in choices:
            raise QuantizationError(f"has no key {key!r} for --keys: it has {_listed(choices)}")
        return record[choices[key]]

    def _is_numbered_samples(self, content: Mapping[Any, Any]) -> bool:
        """Such as sample_0, sample_1 and so on, more than the model has arguments."""
        if self._keys or len(self.required) > 1 or len(content) <= len(self._formals):
            return False
        matches = [re.fullmatch(r"(\D*)\d+", key) if isinstance(key, str) else None for key in content]
        return not self._takes("DictType") and all(matches) and len({m[1] for m in matches if m}) == 1

    def _is_one_call(self, items: list[Any]) -> bool:
        """A list is usually samples, but a DataLoader also gives one batch as a list."""
        if not items or any(isinstance(item, list | tuple | Mapping) for item in items):
            return False
        return bool(self._keys) or len(self.required) > 1 or self._takes("ListType")

    def _is_first_argument(self, record: Sequence[Any]) -> bool:
        wrapped = len(record) > 0 and isinstance(record[0], list | tuple)
        return (self._takes("ListType") or self._takes("TupleType")) and not wrapped

    def _takes(self, kind: str) -> bool:
        """Whether one value of this kind is enough for a call."""
        return bool(self._formals) and len(self.required) <= 1 and _kind(self._formals[0].type) == kind

    def _mismatch(self, found: str, hint: str) -> QuantizationError:
        return QuantizationError(f"{found}, but the model takes {self._text}: {hint}")


def _weight_dtypes(module: ScriptModule) -> set[torch.dtype]:
    """Those of the parameters or, if the module is frozen, of the matrices and kernels in its code."""
    weights = [slot.owner.getattr(slot.name) for slot in attributes(module._c) if slot.is_parameter]
    if not weights:
        weights = [tensor for tensor in constant_tensors(module._c) if tensor.ndim > 1]
    return {w.dtype for w in weights if isinstance(w, Tensor) and w.is_floating_point()}


def _kind(declared: Any) -> str:
    return str((declared.getElementType() if declared.kind() == "OptionalType" else declared).kind())


def _listed(keys: Mapping[Any, Any]) -> str:
    names = [str(key) for key in keys]
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "") if names else "(none)"
