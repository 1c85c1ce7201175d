"""Holds modules against the float model and a target, each from the state that it starts in."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError, lack_of_memory
from jitquant._base.notes import Notes
from jitquant._base.state import preserved
from jitquant._base.trees import tensors_in
from jitquant._judging.comparison import Comparison
from jitquant._judging.reference import Reference
from jitquant._judging.target import Target
from jitquant._reports.report import MethodFigures, describe_fidelity

Metric = Callable[[Any], float]


@dataclass(frozen=True)
class Verdict:
    methods: list[MethodFigures]
    drop: float | None
    load: float  # see Target.load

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
    ) -> None:
        self.reference, self.target, self._metric = reference, target, metric
        self._cases = list(zip(samples, reference.results(samples), strict=True))
        if poisoned := [sample for sample, want in self._cases if _is_poisoned(sample, want)]:
            if len(poisoned) == len(samples):
                raise QuantizationError("every input holds values that are not finite (NaN or Inf)")
            notes.add(
                f"{poisoned[0].origin} holds values that are not finite (NaN or Inf); such inputs are "
                "not measured"
            )
            kept = [sample for sample in samples if not any(sample is bad for bad in poisoned)]
            self._cases = list(zip(kept, reference.results(kept), strict=True))
        self.samples = [sample for sample, _ in self._cases]
        self._baseline = self._run_metric(reference.module)
        if math.isnan(self._baseline):
            raise QuantizationError("the metric gives NaN for the float model")

    def verdict(self, module: nn.Module) -> Verdict:
        methods = self._compare(module, self._cases)
        drop = self._baseline - self._run_metric(module) if self._metric else None
        return Verdict(methods, drop, self.target.load(methods, drop))

    def strain(self, module: nn.Module, picks: Sequence[int]) -> float:
        """A quick measure of the error, on these of `samples`."""
        if not self._cases:
            return max(self._baseline - self._run_metric(module), 0) / max(self.target.max_drop or 0, 1e-9)
        return self.target.strain(self._compare(module, [self._cases[pick] for pick in picks]))

    def _compare(self, module: nn.Module, cases: Sequence[tuple[Sample, Any]]) -> list[MethodFigures]:
        comparison = Comparison(self.reference.outputs, self.target.min_agreement is not None)
        with preserved(module) as running:
            for sample, want in cases:
                try:
                    got = self.reference.call(running, sample)
                except (RuntimeError, torch.jit.Error) as error:
                    if lack_of_memory(error):  # which says nothing of the module's accuracy
                        raise
                    comparison.add_failure(sample.method)  # a kernel can refuse what float takes, such as NaN
                else:
                    comparison.add(sample.method, want, got)
        return comparison.figures()

    def _run_metric(self, module: nn.Module) -> float:
        if self._metric is None:
            return 0.0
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
