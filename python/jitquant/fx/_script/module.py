"""An nn.Module that holds the tensors of a script and runs its steps."""

from __future__ import annotations

import copy
import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import traceback

from jitquant.fx._aten.nodes import unused_name
from jitquant.fx._script.ir import Script, Value
from jitquant.fx._script.quantized import Quantized
from jitquant.fx._script.run import Interpreter
from jitquant.fx._script.values import have_one_structure, items, map_items, map_parts, parts, plain
from jitquant.fx._script.writes import Writes


@dataclass(frozen=True)
class _Stored:
    path: tuple[str, ...]


class ScriptRunner(nn.Module):
    def __init__(self, script: Script, parameters: set[str], *, may_fix_sizes: bool) -> None:
        """Takes over `script`. A tensor keeps its path, and is a parameter if that is in `parameters`."""
        super().__init__()
        self._writes = Writes(script)
        self._script = script
        self._parameter_paths = parameters
        self._may_fix_sizes = may_fix_sizes
        self._stored: dict[object, Any] = {}
        self._state_memory: set[int] = set()
        # State comes first, so that what shares its memory is noticed.
        order = sorted(script.given, key=lambda value: value not in self._writes.written)
        script.given = {value: self._store_all(value) for value in order}
        self.eval()

    def __deepcopy__(self, memo: dict[int, Any]) -> ScriptRunner:
        """Copies only the tensors. The script is never changed, and holds objects that have no copy."""
        result = copy.copy(self)
        for name in ("_parameters", "_buffers", "_modules"):
            vars(result)[name] = copy.deepcopy(vars(self)[name], memo)
        return result

    def with_named_inputs(self) -> ScriptRunner:
        """Export names the inputs of a program after the parameters of `forward`."""

        def forward(module: ScriptRunner, *args: Any) -> Any:
            return ScriptRunner.forward(module, *args)

        names = ["self", *(name for name, _ in self._script.parameters)]
        formals = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        forward.__signature__ = inspect.Signature(formals)  # type: ignore[attr-defined]
        self.__class__ = type(type(self).__name__, (ScriptRunner,), {"forward": forward})
        return self

    def forward(self, *args: Any) -> Any:
        script = self._script
        before = map_parts(self._fetch, script.given)
        values = map_parts(lambda part: part, before) | dict(zip(script.body.inputs, args, strict=True))
        sizes = [
            size for x in items(args) if isinstance(x, Tensor) and self._may_fix_sizes for size in x.shape
        ]
        with traceback.preserve_node_meta():
            (result,) = plain(Interpreter(script, self._writes, sizes).run(script.body, values))
            updates = [
                update
                for slot in before
                if slot < 0 and slot in self._writes.written
                for update in _updates(script.names[slot], before[slot], values[slot])
            ]
            if updates:  # The result, or one new value, may be what another overwrites.
                result = map_items(lambda x: x.clone() if isinstance(x, Tensor) else x, result)
            for old, new in [(old, new.clone()) for old, new in updates]:
                old.copy_(new)
        return result

    def _fetch(self, part: Any) -> Any:
        if not isinstance(part, _Stored):
            return part
        held: Any = self
        for name in part.path:
            held = getattr(held, name)
        return held

    def _store_all(self, value: Value) -> Any:
        path = self._script.names.get(value, "constant")
        is_state = value in self._writes.written

        def store(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            # After torch.jit.load, two attributes that were one tensor only share its memory.
            memory = item.untyped_storage().data_ptr()
            key = (
                (memory, item.storage_offset(), item.shape, item.stride(), item.dtype) if memory else id(item)
            )
            if key not in self._stored:
                if memory in self._state_memory:
                    raise ValueError(f"the attribute '{path}' is a view of one that a call changes")
                if is_state and memory:
                    self._state_memory.add(memory)
                self._stored[key] = self._store_tensor(item, path, is_state)
            return self._stored[key]

        return map_items(store, self._script.given[value])

    def _store_tensor(self, tensor: Tensor, path: str, is_state: bool) -> Any:
        if not tensor.is_quantized:
            return self._register(tensor, path, path in self._parameter_paths and not is_state)
        held = Quantized.of(tensor)
        codes = self._register(held.codes, path, False)
        if held.axis is None:
            return Quantized(codes, held.scale, held.zero_point)
        scale = self._register(held.scale, f"{path}_scale", False)
        return Quantized(
            codes, scale, self._register(held.zero_point, f"{path}_zero_point", False), held.axis
        )

    def _register(self, tensor: Tensor, path: str, is_parameter: bool) -> Any:
        *outer, stem = (re.sub(r"\W", "_", name) for name in path.split("."))
        owner: nn.Module = self
        for i, name in enumerate(outer):
            if name not in dict(owner.named_children()):
                outer[i] = name = unused_name(owner, name)
                owner.add_module(name, nn.Module())
            owner = owner.get_submodule(name)
        name = unused_name(owner, stem)
        # torch.export.load reads back only contiguous tensors as they were.
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        if is_parameter:
            owner.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        else:
            owner.register_buffer(name, tensor)
        return _Stored((*outer, name))


def _updates(name: str, old: Any, new: Any) -> list[tuple[Tensor, Tensor]]:
    """A program keeps state only by overwriting its buffers."""
    if have_one_structure(old, new):
        changed = [(a, b) for a, b in zip(parts(old), parts(new), strict=True) if a is not b]
        tensors = [(a, b) for a, b in changed if isinstance(a, Tensor) and isinstance(b, Tensor)]
        others = [(a, b) for a, b in changed if not (isinstance(a, Tensor) or isinstance(b, Tensor))]
        if (
            len(tensors) + len(others) == len(changed)
            and all(a.dtype == b.dtype and a.shape == b.shape for a, b in tensors)
            and all(a == b for a, b in others)
        ):
            return tensors
    raise ValueError(
        f"a call changes the attribute '{name}', and only the elements of a tensor may change: "
        "if just the first call does so, call the module once before you convert it"
    )
