"""Holds modules against the float model and a target, each from the state that it starts in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError, lack_of_memory
from jitquant._base.notes import Notes
from jitquant._base.state import preserved
from jitquant._base.trees import tensors_in
from jitquant._judging.batches import batch_axis
from jitquant._judging.comparison import Comparison
from jitquant._judging.own_caches import OwnCaches
from jitquant._judging.reference import Reference
from jitquant._judging.target import Target
from jitquant._judging.validation import Validation
from jitquant._reports.report import MethodFigures, describe_fidelity

Metric = Callable[[Any], float]
_FIRST_CHECK = 32  # after so many calls of a stream, and each time that their number doubles
_MOST_CACHED_BYTES, _BYTES_OF_A_TENSOR = 64 << 20, 1000


@dataclass(frozen=True)
class Verdict:
    methods: list[MethodFigures]
    drop: float | None
    load: float  # see Target.load
    metric: float | None = None  # the module's score
    is_partial: bool = False  # the first validation inputs were enough to miss the target

    @property
    def ran(self) -> bool:
        """Whether every call gave a result that could be paired with float's."""
        return all(output.sqnr != -math.inf for method in self.methods for output in method.outputs)

    def __str__(self) -> str:
        parts = [
            describe_fidelity(self.methods),
            "" if self.drop is None else f"metric down by {self.drop:.4g}",
        ]
        return ", ".join(filter(None, parts))


class Judge:
    def __init__(
        self,
        reference: Reference,
        samples: Sequence[Sample],
        target: Target,
        metric: Metric | None,
        notes: Notes,
        validation: Validation | None = None,
    ) -> None:
        """With `validation`, verdicts are on all of it, and `samples` are those of it in memory."""
        self.reference, self.target, self._metric, self._notes = reference, target, metric, notes
        self._cases = list(zip(samples, reference.results(samples), strict=True))
        if poisoned := [sample for sample, want in self._cases if _is_poisoned(sample, want)]:
            if len(poisoned) == len(samples):
                raise QuantizationError("every input holds values that are not finite (NaN or Inf)")
            self._note_poisoned(poisoned[0])
            kept = [sample for sample in samples if not any(sample is bad for bad in poisoned)]
            self._cases = list(zip(kept, reference.results(kept), strict=True))
        self._has_noted_poison = bool(poisoned)
        self.samples = [sample for sample, _ in self._cases]
        self.batch_axis = batch_axis(reference, self.samples)
        self._stream = validation if validation and len(validation) > len(samples) else None
        self._methods = {sample.method for sample in samples} | set(validation.methods if validation else ())
        self._cached: list[Any] = []  # float's results for the start of the stream
        self._cache_room = _MOST_CACHED_BYTES
        if target.tasks and self._cases:
            self._try_tasks()
        self.float_metric = self._run_metric(reference.module)
        if self.float_metric is not None and math.isnan(self.float_metric):
            raise QuantizationError("the metric gives NaN for the float model")

    def verdict(self, module: nn.Module) -> Verdict:
        """It may end early if the module misses the target; see `completed`."""
        methods, is_partial = self._judged(module, may_stop=True)
        score = self._run_metric(module)
        drop = None if score is None or self.float_metric is None else self.float_metric - score
        return Verdict(methods, drop, self.target.load(methods, drop), score, is_partial)

    def completed(self, module: nn.Module, verdict: Verdict) -> Verdict:
        """The module's verdict on all the inputs."""
        if not verdict.is_partial:
            return verdict
        methods, _ = self._judged(module, may_stop=False)
        return replace(
            verdict, methods=methods, load=self.target.load(methods, verdict.drop), is_partial=False
        )

    def strain(self, module: nn.Module, picks: Sequence[int]) -> float:
        """A quick and smooth measure of the error, on these of `samples`."""
        if not self._cases:
            drop = (self.float_metric or 0) - (self._run_metric(module) or 0)
            return max(drop, 0) / max(self.target.max_drop or 0, 1e-9)
        cases = [self._cases[pick] for pick in picks]
        return self.target.strain(self._compare(module, cases).figures())

    def comparison(self) -> Comparison:
        facts = self.reference.facts_of(self._methods)
        return Comparison(facts, self.target.min_agreement is not None, self.target.tasks, self.batch_axis)

    def _try_tasks(self) -> None:
        """Raises before the long work if a task names no output, or one that does not suit it."""
        comparison, firsts = self.comparison(), {case[0].method: case for case in reversed(self._cases)}
        for sample, want in firsts.values():
            comparison.add(sample.method, want, want, sample)
        if firsts.keys() == self._methods:
            comparison.outputs.require_tasks_used()

    def _judged(self, module: nn.Module, may_stop: bool) -> tuple[list[MethodFigures], bool]:
        """Also whether it stopped early."""
        if self._stream is None:
            return self.target.noted_in(self._compare(module, self._cases).figures()), False
        comparison, caches, check = self.comparison(), OwnCaches(), _FIRST_CHECK
        with preserved(self.reference.module) as original, preserved(module) as running:
            for count, (sample, want) in enumerate(self._streamed(self._stream, original), 1):
                self._add(comparison, caches, running, sample, want)
                if may_stop and count == check:
                    check, methods = 2 * check, comparison.figures()
                    # Even if the rest had no error, this would be too much.
                    if self.target.load(methods) * count > len(self._stream) > count and (
                        not self.target.unmeasured(methods)
                    ):
                        return self.target.noted_in(methods), True
        comparison.outputs.require_tasks_used()
        return self.target.noted_in(comparison.figures()), False

    def _streamed(self, stream: Validation, original: nn.Module) -> Iterator[tuple[Sample, Any]]:
        may_cache = stream.is_repeatable and not self.reference.has_state
        for number, sample in enumerate(stream):
            if _is_poisoned(sample, None):  # before it can reach the model's state
                want = None
            elif number < len(self._cached):
                want = self._cached[number]
            else:
                with torch.random.fork_rng(devices=[]):  # so that the other module draws the same numbers
                    want = self.reference.checked_call(original, sample)
            if may_cache and number == len(self._cached) and self._cache_room > 0:
                sizes = (t.numel() * t.element_size() + _BYTES_OF_A_TENSOR for t in tensors_in(want))
                self._cache_room -= sum(sizes, _BYTES_OF_A_TENSOR)
                self._cached.append(want)
            if not _is_poisoned(sample, want):
                yield sample, want
            elif not self._has_noted_poison:
                self._note_poisoned(sample)

    def _compare(self, module: nn.Module, cases: Iterable[tuple[Sample, Any]]) -> Comparison:
        comparison, caches = self.comparison(), OwnCaches()
        with preserved(module) as running:
            for sample, want in cases:
                self._add(comparison, caches, running, sample, want)
        return comparison

    def _add(
        self, comparison: Comparison, caches: OwnCaches, running: nn.Module, sample: Sample, want: Any
    ) -> None:
        try:
            got = self.reference.call(running, caches.put_into(sample))
        except (RuntimeError, torch.jit.Error) as error:
            if lack_of_memory(error):  # which says nothing of the module's accuracy
                raise
            comparison.add_failure(sample.method)  # a kernel can refuse what float takes, such as NaN
        else:
            comparison.add(sample.method, want, got, sample)
            caches.record(sample.method, want, got)

    def _note_poisoned(self, sample: Sample) -> None:
        self._has_noted_poison = True
        self._notes.add(
            f"{sample.origin} holds values that are not finite (NaN or Inf); such inputs are not measured"
        )

    def _run_metric(self, module: nn.Module) -> float | None:
        if self._metric is None:
            return None
        with preserved(module) as running:
            return float(self._metric(running))


def _is_poisoned(sample: Sample, output: object) -> bool:
    """Minus infinity is how masks are written, so it counts only if it makes the output NaN."""
    given = tensors_in((sample.args, sample.kwargs))
    floats = [tensor for tensor in given if tensor.is_floating_point() and tensor.layout == torch.strided]
    if all(tensor.isfinite().all() for tensor in floats):
        return False
    return any(tensor.isposinf().any() for tensor in floats) or any(
        t.isnan().any() for t in floats + tensors_in(output)
    )
