"""Computes what is the same at every call: branches on attributes, qparams, and quantized weights."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jitquant.fx._aten import ops
from jitquant.fx._script import steps, tensor_ops
from jitquant.fx._script.ir import Block, Script, Step, Value, free_values, walk
from jitquant.fx._script.sizes import Number
from jitquant.fx._script.values import items, plain
from jitquant.fx._script.writes import Writes

_QUANTIZE = ("aten::quantize_per_tensor", "aten::quantize_per_channel")
_NEVER_FOLDED = ("assign", "aten::dequantize", "prim::CreateObject", "prim::RaiseException", "prim::Loop")
_QUERIES = ("aten::size", "aten::dim", "prim::dtype")
_MESSAGES = ("aten::warn", "prim::Print")
_DROPPED_IF_UNUSED = ("read", "aten::dequantize", "aten::format", "aten::str", "prim::ListConstruct")


def fold(script: Script) -> None:
    # The first round removes branches, and with them the writes that only training would do.
    for _ in range(2):
        script.body = _Folder(script).block(script.body)
    _look_up_in_quantized_tables(script)
    while _drop_unused(script.body, _used(script.body)):
        pass
    script.given = {value: script.given[value] for value in free_values(script.body)}


class _Folder:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._written = Writes(script).written
        changing = _memory([script.given[value] for value in self._written if value in script.given])
        self._known = {
            value: held
            for value, held in script.given.items()
            if value not in self._written and changing.isdisjoint(_memory(held))
        }
        self._renamed: dict[Value, Value] = {}
        self._blanks: dict[Value, Tensor] = {}  # Of dequantized weights: all but the elements is known.

    def block(self, block: Block) -> Block:
        kept = [left for step in block.steps for left in self._step(step)]
        return Block(block.inputs, kept, self._rename(block.outputs))

    def _rename(self, values: list[Value]) -> list[Value]:
        return [self._renamed.get(value, value) for value in values]

    def _step(self, step: Step) -> list[Step]:
        step = replace(step, inputs=self._rename(step.inputs))
        is_known = all(value in self._known for value in step.inputs)
        if step.kind == "prim::If" and is_known:
            taken = self.block(step.blocks[0 if self._known[step.inputs[0]] else 1])
            self._renamed.update(zip(step.outputs, taken.outputs, strict=True))
            return taken.steps
        if step.kind == "aten::dequantize" and isinstance(weight := self._known.get(step.inputs[0]), Tensor):
            self._blanks[step.outputs[0]] = torch.empty(weight.shape, dtype=torch.float32, device="meta")
        if step.kind in _QUERIES and step.inputs[0] in self._blanks and step.inputs[0] not in self._written:
            is_known = all(value in self._known for value in step.inputs[1:])
        if step.kind in _MESSAGES or (is_known and self._fold(step)):
            return []
        return [replace(step, blocks=[self.block(block) for block in step.blocks])]

    def _fold(self, step: Step) -> bool:
        args = [self._known.get(value, self._blanks.get(value)) for value in step.inputs]
        if not self._is_foldable(step, args):
            return False
        # A step that fails may be in a branch that never runs. If it does run, it fails again.
        with contextlib.suppress(Exception):
            if step.kind in _QUANTIZE:  # ATen's own rounding gives the very same weights.
                results = [tensor_ops.call_op(step, plain(args))]
            else:
                results = steps.compute(self._script, step, args)
            names = self._script.names
            sources = (value for value, arg in zip(step.inputs, args, strict=True) if _memory(arg))
            name = next((names[value] for value in sources if value in names), "")
            for value, result in zip(step.outputs, results, strict=True):
                self._known[value] = self._script.given[value] = result
                if name:
                    names[value] = name
            return True
        return False

    def _is_foldable(self, step: Step, args: list[Any]) -> bool:
        is_factory = not self._script.tensors.isdisjoint(step.outputs) and not _memory(args)
        return not (
            step.kind in _NEVER_FOLDED
            or step.kind.removeprefix("aten::") in ops.EMPTY
            or not step.kind.startswith(("aten::", "prim::", "read"))
            or (
                is_factory
                and step.kind not in ("prim::NumToTensor", "aten::tensor")
                and not _has_numbers(args)
            )
            or torch.Tag.nondeterministic_seeded in getattr(step.op, "tags", ())
            or not self._written.isdisjoint(step.outputs)
        )


def _has_numbers(args: list[Any]) -> bool:
    return any(isinstance(item, Number) for item in items(args))


def _memory(value: Any) -> set[int]:
    return {item.untyped_storage().data_ptr() for item in items(value) if isinstance(item, Tensor)}


def _look_up_in_quantized_tables(script: Script) -> None:
    """An embedding then dequantizes only the rows that it reads."""
    written = Writes(script).written
    tables = {
        step.outputs[0]: step.inputs[0]
        for step in walk(script.body)
        if step.kind == "aten::dequantize"
        and written.isdisjoint([*step.inputs, *step.outputs])
        and isinstance(table := script.given.get(step.inputs[0]), Tensor)
        and table.is_quantized
        and table.qscheme() == torch.per_channel_affine_float_qparams
        and table.q_per_channel_axis() == 0
    }
    for step in walk(script.body):
        # A bag's ninth argument names a row to skip, which has no number among the rows that were read.
        is_plain_bag = step.kind == "aten::embedding_bag" and all(
            script.given.get(value, 0) is None for value in step.inputs[8:]
        )
        if step.kind == "aten::embedding" or is_plain_bag:
            step.inputs[0] = tables.get(step.inputs[0], step.inputs[0])


def _used(body: Block) -> set[Value]:
    used = set(body.outputs)
    for step in walk(body):
        used.update(step.inputs, *(block.outputs for block in step.blocks))
    return used


def _drop_unused(block: Block, used: set[Value]) -> bool:
    count = len(block.steps)
    block.steps = [
        s for s in block.steps if s.kind not in _DROPPED_IF_UNUSED or not used.isdisjoint(s.outputs)
    ]
    inner = [_drop_unused(inner, used) for step in block.steps for inner in step.blocks]
    return any(inner) or len(block.steps) < count
