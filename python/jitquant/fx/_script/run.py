"""Interprets the blocks of a script, on real tensors or on those of torch.export."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import SymBool, SymInt
from torch.fx import traceback
from torch.fx.experimental.symbolic_shapes import free_symbols

from jitquant.fx._aten.torch_private import require
from jitquant.fx._script import branches, steps
from jitquant.fx._script.ir import Block, Script, Step, Value, free_values
from jitquant.fx._script.python_ops import negation
from jitquant.fx._script.writes import Writes

Values = dict[Value, Any]


class StepError(ValueError):
    """Names the step that failed."""


class Interpreter:
    def __init__(self, script: Script, writes: Writes, free_sizes: list[Any]) -> None:
        """A size in `free_sizes` is made static if a branch that depends on it cannot be a cond."""
        self._script = script
        self._writes = writes
        self._free_sizes = [size for size in free_sizes if isinstance(size, SymInt)]

    def run(self, block: Block, values: Values) -> list[Any]:
        for step in block.steps:
            with _blaming(step):
                results = self._step(step, [values[value] for value in step.inputs], values)
                values.update(zip(step.outputs, results, strict=True))
        return [values[value] for value in block.outputs]

    def _step(self, step: Step, args: list[Any], values: Values) -> list[Any]:
        if step.kind == "prim::If":
            return self._branch(step, args[0], values)
        if step.kind == "prim::Loop":
            return self._loop(step.blocks[0], args, values)
        if step.kind == "prim::RaiseException":
            raise ValueError(f"the model raises: {args[0]}")
        if step.kind == "assign":
            values[step.inputs[0]] = args[1]
            return []
        return steps.compute(self._script, step, args)

    def _branch(self, step: Step, predicate: Any, values: Values) -> list[Any]:
        then, otherwise = step.blocks
        if isinstance(predicate, SymBool) and _raises(then) != _raises(otherwise):
            is_sound = negation(predicate) if _raises(then) else predicate
            if branches.depends_on_data(predicate):
                require(is_sound)
                predicate = not _raises(then)
        elif isinstance(predicate, SymBool):
            try:
                return self._cond(step, predicate, values)
            except branches.NoCond:
                if branches.depends_on_data(predicate):
                    raise
        return self.run(then if self._decide(predicate, step) else otherwise, values)

    def _cond(self, step: Step, predicate: SymBool, values: Values) -> list[Any]:
        if self._writes.has_side_effects(step):
            raise branches.NoCond("it depends on data, and a value from around it is changed in place")
        outer = {value: values[value] for value in free_values(*step.blocks)}
        return list(branches.cond(predicate, [partial(self.run, block) for block in step.blocks], outer))

    def _loop(self, body: Block, args: list[Any], values: Values) -> list[Any]:
        limit, goes_on, *carried = args
        count = 0
        while self._decide(goes_on) and self._decide(count < limit):
            values.update(zip(body.inputs, [count, *carried], strict=True))
            goes_on, *carried = self.run(body, values)
            count += 1
        return carried

    def _decide(self, predicate: Any, branch: Step | None = None) -> bool:
        if isinstance(predicate, SymBool):
            if branches.depends_on_data(predicate):
                raise ValueError("how often the loop runs depends on data")
            # Export would record a guard, but none that tells 1 from 2, and ONNX has no guards.
            if branch is None or not any(map(_raises, branch.blocks)):
                for size in self._free_sizes:
                    if free_symbols(size) & free_symbols(predicate):
                        int(size)
        return bool(predicate)


def _raises(block: Block) -> bool:
    return any(
        step.kind == "prim::RaiseException" or (step.kind == "prim::If" and all(map(_raises, step.blocks)))
        for step in block.steps
    )


@contextlib.contextmanager
def _blaming(step: Step) -> Iterator[None]:
    """Gives the step's source line to the nodes and the errors that come of it."""
    if step.source and torch.compiler.is_exporting():
        traceback.set_stack_trace([step.source])
    try:
        yield
    except StepError:
        raise
    except Exception as error:
        place = f"\n  {step.source}" if step.source else ""
        raise StepError(f"{step.kind}: {error}{place}") from error
