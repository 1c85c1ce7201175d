"""One prepared module, converted again from the same statistics for each plan that is tried."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.jit import ScriptModule

from jitquant._backend.choice import Backend
from jitquant._base.calls import Sample, submodules
from jitquant._base.extension import core
from jitquant._base.modules import MODES, wrap, wrap_for_calibration
from jitquant._base.notes import Notes
from jitquant._base.trees import tensors_in
from jitquant._judging.reference import Reference
from jitquant._quantizing import choices
from jitquant._quantizing.choices import Choices
from jitquant._reports.report import layers_from

_ATTENTION_LENGTHS = "attention_lengths"  # see watchAttention in csrc/pipeline/prepared_format.h


def _shapes(sample: Sample) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(t.shape) for t in tensors_in((sample.args, sample.kwargs)) if not t.is_nested)


class Job:
    def __init__(
        self,
        model: ScriptModule,
        mode: str,
        backend: Backend,
        recipe: Mapping[str, str],
        skip: Sequence[str],
        keep: Iterable[str],
        has_inputs: bool,
        notes: Notes,
    ) -> None:
        self._model, self._mode, self._backend, self._has_inputs = model, mode, backend, has_inputs
        self._recipe, self._skip, self._notes = recipe, skip, notes
        self._keep = list(dict.fromkeys([*keep, *choices.submodules_called(recipe, submodules(model._c))]))
        self.defaults: Choices = {}  # ours, in place of the core's; the search can change them
        self._calibrated_shapes: set[tuple[str, object]] = set()
        self._prepare()

    def calibrate(self, samples: Iterable[Sample]) -> None:
        running = wrap_for_calibration(self._prepared)
        for sample in samples:
            if self.make_callable(sample.owner):
                running = wrap_for_calibration(self._prepared)
            self.reference.checked_call(running, sample)
            self._calibrated_shapes.add((sample.method, _shapes(sample)))

    def limit_attention_to(self, judged: Sequence[Sample]) -> None:
        """Long attention may run in int8 only if the result is judged on an input that long."""
        bookkeeping = submodules(self._prepared)["_jitquant"]
        if not self._backend.is_native or not any(bookkeeping.getattr(_ATTENTION_LENGTHS)):
            return
        if self._calibrated_shapes <= {(sample.method, _shapes(sample)) for sample in judged}:
            return
        # On a second module, so that these inputs stay out of the calibration.
        scratch = self._prepared_with({}, Notes())
        by_size = sorted(judged, key=lambda sample: sum(map(math.prod, _shapes(sample))))
        for largest in {sample.method: sample for sample in by_size}.values():
            self.reference.checked_call(wrap_for_calibration(scratch), largest)
        bookkeeping.setattr(_ATTENTION_LENGTHS, submodules(scratch)["_jitquant"].getattr(_ATTENTION_LENGTHS))

    def input_ranges(self) -> dict[str, tuple[float, float]]:
        """The least and the greatest value that calibration gave each weighted layer."""
        return core.input_ranges(self._prepared)

    def keep_rows_apart(self) -> None:
        """For inputs that come in batches: no linear layer has one range for all of their rows."""
        names = [x.name for x in self.planned if x.precision == "dynamic" and x.op == "aten::linear"]
        with self._backend.in_use() as backend:
            small = set(core.too_small_for_per_row(self._prepared, backend) if names else [])
        self.defaults = {name: ("weight_only" if name in small else "per_row", "") for name in names}

    def make_callable(self, path: str) -> bool:
        """Returns whether the model had to be prepared again for that. What calibration has seen is kept."""
        if not path or path in self._keep:
            return False
        self._keep.append(path)
        earlier = self._prepared
        self._prepare()
        core.carry_calibration(earlier, self._prepared)
        return True

    def convert(self, steps: Choices, notes: Notes | None = None, debug: bool = False) -> ScriptModule:
        with self._backend.in_use() as backend, (Notes() if notes is None else notes).from_core():
            return wrap(
                core.convert_tuned(self._prepared, debug, self.defaults | steps | self.fixed, backend)
            )

    def trial(self, with_steps: bool) -> core.Trial:
        """Without steps, its layers can be switched only between their planned precision and float."""
        stepping = {layer.name for layer in self.planned} - self.fixed.keys() if with_steps else set()
        with self._backend.in_use() as backend:
            return core.Trial(self._prepared, self.defaults | self.fixed, stepping, backend)

    def _prepared_with(self, fixed: Choices, notes: Notes) -> torch._C.ScriptModule:
        with self._backend.in_use() as backend, notes.from_core():
            return core.prepare_tuned(
                self._model._c, MODES[self._mode], fixed, self._keep, self._has_inputs, backend
            )

    def _prepare(self) -> None:
        self._prepared = self._prepared_with({}, self._notes)
        with self._backend.in_use() as backend:
            self.planned = layers_from(core.preview(self._prepared, backend))
        paths = list(submodules(self._model._c))
        # A choice for a layer that was folded into another has no effect, but is no mistake.
        named = [*self.planned, *layers_from(core.folded_layers(self._prepared))]
        aliases = core.layer_aliases(self._prepared)
        from_recipe = choices.from_recipe(self._recipe, named, aliases, paths, self._notes)
        self.fixed = from_recipe | choices.from_skip(self._skip, named, aliases, paths)
        if from_recipe:  # they may need probes that the default plan does not
            self._prepared = self._prepared_with(from_recipe, self._notes)
        with self._notes.from_core():
            self.reference = Reference(self._model, self._keep)
