"""Which values of a script may be changed in place. Each answer errs towards yes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from jitquant.fx._aten.torch_private import schema_of_op
from jitquant.fx._script.ir import Block, Script, Step, Value, free_values, walk

# These may return their argument, although their schemas do not say so.
_HIDDEN_ALIASES = ("aten::type_as", "aten::dropout", "aten::feature_dropout", "aten::alpha_dropout")


class Writes:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._steps = list(walk(script.body))
        self._sources: dict[Value, set[Value]] = defaultdict(set)  # What a value may be, or hold.
        for step in self._steps:
            self._link(step)
        for step in self._steps:
            for target in _targets(step):
                if step.kind == "assign" or target in script.containers:
                    for holder in self._reach([target]) & script.containers | {target}:
                        self._sources[holder].update(step.inputs)
        self.written = self._written_by(self._steps)

    def has_side_effects(self, branch: Step) -> bool:
        """Whether it matters that the blocks of `branch` work on the very values around them."""
        outer = self._reach(free_values(*branch.blocks))
        if outer & self._written_by(walk(*branch.blocks)):
            return True
        loops = (step for step in self._steps if step.kind == "prim::Loop")
        start = next((loop for loop in loops if branch in walk(*loop.blocks)), branch)
        later = self._steps[self._steps.index(start) :]
        return bool(outer & self._reach(branch.outputs) & self._written_by(later))

    def _written_by(self, steps: Iterable[Step]) -> set[Value]:
        written: set[Value] = set()
        for step in steps:
            for target in _targets(step):
                if step.kind == "assign":
                    written.add(target)
                elif target in self._script.containers:
                    written |= self._reach([target]) & self._script.containers
                else:
                    written |= self._reach([target])
        return written

    def _link(self, step: Step) -> None:
        for block in step.blocks:
            self._link_block(step, block)
        if step.blocks:
            return
        is_opaque = step.op is None or step.kind in _HIDDEN_ALIASES
        has_alias = is_opaque or any(result.alias_info for result in schema_of_op(step.op).returns)
        for output in step.outputs:
            if has_alias or output in self._script.containers:
                # An op on a tensor returns its first argument, or the one that it writes.
                is_on_tensor = not is_opaque and self._script.tensors.issuperset(step.inputs[:1])
                self._sources[output].update(
                    _targets(step) or step.inputs[:1] if is_on_tensor else step.inputs
                )

    def _link_block(self, step: Step, block: Block) -> None:
        if step.kind == "prim::Loop":
            for output, carried, *sources in zip(
                step.outputs, block.inputs[1:], step.inputs[2:], block.outputs[1:], strict=True
            ):
                self._sources[output].update(sources)
                self._sources[carried].update(sources)
        else:
            for output, result in zip(step.outputs, block.outputs, strict=False):
                self._sources[output].add(result)

    def _reach(self, starts: Iterable[Value]) -> set[Value]:
        reached: set[Value] = set()
        pending = list(starts)
        while pending:
            value = pending.pop()
            if value not in reached and (
                value < 0 or value in self._script.tensors or value in self._script.containers
            ):
                reached.add(value)
                pending += self._sources[value]
        return reached


def _targets(step: Step) -> list[Value]:
    if step.kind in ("assign", "prim::SetAttr", "aten::_no_grad_embedding_renorm_"):
        return step.inputs[:1]
    formals = schema_of_op(step.op).arguments if step.op is not None else []
    return [
        value
        for formal, value in zip(formals, step.inputs, strict=False)
        if formal.alias_info and formal.alias_info.is_write
    ]
