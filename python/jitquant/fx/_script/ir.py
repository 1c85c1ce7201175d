"""The `forward` of a TorchScript module, with its calls inlined, as plain data."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jitquant.fx._aten.torch_private import script_attribute, script_object, script_op, script_parameters
from jitquant.fx._script.sizes import Number

Value = int

_TRACED_FRAME = re.compile(r"^(\S.*)\((\d+)\): \S+$", re.MULTILINE)
_SCRIPTED_FRAME = re.compile(r'File "([^"]+)", line (\d+).*\n(?:.*\n)*?(.*)\n *~+.*<--- HERE')
_CONTAINERS = ("ListType", "DictType", "TupleType", "OptionalType", "UnionType", "AnyType", "ClassType")


@dataclass(eq=False)
class Step:
    """A node. Attributes of modules are read by the kind "read" and written by the kind "assign"."""

    kind: str
    inputs: list[Value]
    outputs: list[Value]
    blocks: list[Block] = field(default_factory=list)
    op: Any = None
    name: str = ""  # Of an attribute, or of the class of a new object.
    source: str = ""  # One frame of a Python traceback.


@dataclass(eq=False)
class Block:
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]


@dataclass
class Script:
    body: Block
    parameters: list[tuple[str, Any]]  # The name and the default of each argument.
    # The values that no step computes: constants, and what each attribute holds before a call.
    given: dict[Value, Any] = field(default_factory=dict)
    names: dict[Value, str] = field(default_factory=dict)
    tensors: set[Value] = field(default_factory=set)
    containers: set[Value] = field(default_factory=set)


def walk(*blocks: Block) -> Iterator[Step]:
    for block in blocks:
        for step in block.steps:
            yield step
            yield from walk(*step.blocks)


def free_values(*blocks: Block) -> list[Value]:
    """The values that the blocks use and do not define, in the order of their first use."""
    steps = list(walk(*blocks))
    every_block = [*blocks, *(block for step in steps for block in step.blocks)]
    used = [value for step in steps for value in step.inputs]
    used += [value for block in every_block for value in block.outputs]
    defined = {value for step in steps for value in step.outputs}
    defined |= {value for block in every_block for value in block.inputs}
    return [value for value in dict.fromkeys(used) if value not in defined]


def read(module: torch.jit.ScriptModule) -> Script:
    return _Reader(module).script


class _Reader:
    def __init__(self, module: torch.jit.ScriptModule) -> None:
        graph = module.inlined_graph
        self.script = Script(Block([], [], []), script_parameters(module))
        # Each value that is a module, and the path to it.
        self._modules = {next(graph.inputs()).unique(): (script_object(module), "")}
        self._slots: dict[tuple[int, str], Value] = {}
        self.script.body = self._block(graph)
        del self.script.body.inputs[0]
        self.script.given |= dict.fromkeys(self._modules, "a module")

    def _block(self, block: Any) -> Block:
        steps = [step for node in block.nodes() if (step := self._step(node))]
        return Block(self._define(block.inputs()), steps, [value.unique() for value in block.outputs()])

    def _define(self, values: Any) -> list[Value]:
        defined = []
        for value in values:
            defined.append(value.unique())
            self._note_type(defined[-1], value)
        return defined

    def _note_type(self, value: Value, like: Any) -> None:
        if like.type().kind() == "TensorType":
            self.script.tensors.add(value)
        elif like.type().kind() in _CONTAINERS:
            self.script.containers.add(value)

    def _step(self, node: Any) -> Step | None:
        kind = node.kind()
        inputs, outputs = [value.unique() for value in node.inputs()], self._define(node.outputs())
        if kind in ("prim::Constant", "prim::Uninitialized"):
            if node.output().uses():
                self.script.given[outputs[0]] = _constant(node)
            return None
        name = node.s("name") if kind in ("prim::GetAttr", "prim::SetAttr") else ""
        if name and inputs[0] in self._modules:
            owner, path = self._modules[inputs[0]]
            held = script_attribute(owner, name)
            # torch names qparams after values, like "x.1_scale_0".
            path += name.replace(".", "_")
            if isinstance(held, torch.ScriptModule):
                if kind == "prim::GetAttr":
                    self._modules[outputs[0]] = held, path + "."
                    return None
            else:
                # A module may have several paths, and its hash is its identity.
                inputs[0] = slot = self._slots.setdefault((hash(owner), name), -1 - len(self._slots))
                self.script.given[slot] = held
                self.script.names.setdefault(slot, path)
                self._note_type(slot, node.output() if outputs else node.inputsAt(1))
                kind = "read" if outputs else "assign"
        elif kind == "prim::CreateObject":
            name = node.output().type().name()
        blocks = [self._block(block) for block in node.blocks()]
        return Step(kind, inputs, outputs, blocks, script_op(node.schema()), name, _source(node))


def _constant(node: Any) -> Any:
    output = node.output()
    if node.kind() == "prim::Uninitialized" or output.type().kind() == "FunctionType":
        return None
    value = output.toIValue()
    # The tracer records each Python number in tensor arithmetic as a tensor.
    if output.type().kind() == "TensorType" and isinstance(value, int | float):
        return Number(value, None)
    if isinstance(value, Tensor) and value.dim() == 0 and value.dtype in (torch.int64, torch.float64):
        return Number(value.item(), value.dtype, is_literal=True)
    return value


def _source(node: Any) -> str:
    text = node.sourceRange()
    torch_folder = Path(torch.__file__).parent
    if frames := _TRACED_FRAME.findall(text):
        file, line = next((f for f in frames if not Path(f[0]).is_relative_to(torch_folder)), frames[0])
        return f'File "{file}", line {line}, in forward'
    if found := _SCRIPTED_FRAME.search(text):
        return f'File "{found[1]}", line {found[2]}, in forward\n    {found[3].strip()}'
    return ""
