"""Accuracy control: rank the layers by the harm they do, and return the fewest to float."""

from __future__ import annotations

import logging
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.jit import ScriptModule

from jitquant._base.errors import QuantizationError
from jitquant._base.extension import core
from jitquant._base.modules import wrap
from jitquant._base.state import preserved
from jitquant._judging import measure
from jitquant._judging.measure import Sample

_LOG = logging.getLogger("jitquant")
# With the search over the ranking, which takes about 2 log2(layers), these bound the number of runs.
_MOST_RANKED, _MOST_RETRIES = 64, 12
_RANKING_SAMPLES = 4

Metric = Callable[[ScriptModule], float]


@dataclass(frozen=True)
class Score:
    sqnr: float | None
    drop: float | None
    passes: bool

    def __str__(self) -> str:
        parts = [f"{self.sqnr:.1f} dB"] if self.sqnr is not None else []
        return ", ".join(parts + ([f"metric down by {self.drop:.4g}"] if self.drop is not None else []))


class Judge:
    """Compares modules with the float model, each from the state that it starts in."""

    def __init__(
        self,
        model: ScriptModule,
        samples: Sequence[Sample],
        min_sqnr: float | None,
        metric: Metric | None,
        max_drop: float | None,
    ) -> None:
        self.samples = samples
        self._min_sqnr, self._metric, self._max_drop = min_sqnr, metric, max_drop
        self._want = measure.outputs(model, samples)
        self._baseline = self._run_metric(model)
        if math.isnan(self._baseline):
            raise QuantizationError("the metric gives NaN for the float model")

    def score(self, module: ScriptModule) -> Score:
        sqnr = self._sqnr(module, len(self.samples))
        drop = self._baseline - self._run_metric(module) if self._metric else None
        low = sqnr is not None and self._min_sqnr is not None and sqnr < self._min_sqnr
        dropped = drop is not None and self._max_drop is not None and not drop <= self._max_drop
        return Score(sqnr, drop, not low and not dropped)

    def harm(self, module: ScriptModule) -> float:
        """A quick measure for ranking: the higher, the worse."""
        sqnr = self._sqnr(module, _RANKING_SAMPLES)
        return -self._run_metric(module) if sqnr is None else -sqnr

    def _sqnr(self, module: ScriptModule, count: int) -> float | None:
        return measure.sqnr(self._want[:count], measure.outputs(module, self.samples[:count]))

    def _run_metric(self, module: ScriptModule) -> float:
        if self._metric is None:
            return 0.0
        with preserved(module) as running:
            return float(self._metric(running))


def layer_errors(trial: core.Trial, samples: Sequence[Sample]) -> dict[str, float]:
    """The SQNR of each layer that the samples reach, against the same layer in float on the same input."""
    trial.select(list(range(len(trial.layers))))
    measure.outputs(wrap(trial.module), samples[:_RANKING_SAMPLES])
    return {
        name: 10 * math.log10(signal / noise) if noise else math.inf
        for name, (signal, noise) in zip(trial.layers, trial.energies(), strict=True)
        if signal > 0
    }


def rank(trial: core.Trial, candidates: Sequence[str], errors: dict[str, float], judge: Judge) -> list[str]:
    """The candidates, most harmful first. Those with the largest own error are each tried alone."""
    by_error = sorted(candidates, key=lambda name: errors.get(name, math.inf))
    module, harm = wrap(trial.module), {}
    rows = {name: row for row, name in enumerate(trial.layers)}
    tried = by_error[:_MOST_RANKED]
    for number, name in enumerate(tried, 1):
        if number % 8 == 1:
            progress(f"Ranking layers by sensitivity: {number} of {len(tried)}")
        trial.select([rows[name]])
        harm[name] = judge.harm(module)
    return sorted(tried, key=lambda name: -harm[name]) + by_error[_MOST_RANKED:]


def fewest_in_float(ranked: list[str], passes: Callable[[list[str]], bool]) -> list[str] | None:
    """A short list that passes, given that the empty one does not. None if not even all of them do."""
    failing, count = 0, min(1, len(ranked))
    while not passes(ranked[:count]):
        if count == len(ranked):
            return None
        failing, count = count, min(2 * count, len(ranked))
    while count - failing > 1:
        middle = (failing + count) // 2
        failing, count = (failing, middle) if passes(ranked[:middle]) else (middle, count)
    chosen = ranked[:count]
    # The last is needed, but the ranking may have been wrong about those before it.
    if count > 2 and passes(chosen[-1:]):
        return chosen[-1:]
    for name in chosen[-2::-1][:_MOST_RETRIES]:
        fewer = [other for other in chosen if other != name]
        if passes(fewer):
            chosen = fewer
    return chosen


def progress(message: str) -> None:
    """A search can take minutes, so it is shown even if logging was never set up."""
    if _LOG.isEnabledFor(logging.INFO) or _LOG.level != logging.NOTSET:
        _LOG.info("%s", message)
    else:
        print(f"jitquant: {message}", file=sys.stderr)
