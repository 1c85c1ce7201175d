"""How far from float a result may be."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jitquant._reports.report import MethodFigures, OutputFigures


class _Default(float):
    """The default has limits on decisions too, so it is not the same as asking for its number."""

    def __repr__(self) -> str:
        return "<the default target>"


DEFAULT_MIN_SQNR: float = _Default(12.0)

SLACK_OF_4_BITS = 3

_MOST_DIVERGENCE = 0.05  # in nats, which is about 5% of perplexity
# In a confident model, each of a few changed decisions diverges hugely. So agreement excuses some divergence.
_EXCUSING_AGREEMENT, _MANY_DECISIONS, _MOST_EXCUSED = 0.96, 200, 3
_LEAST_AGREEMENT = {"labels": 0.9, "selection": 0.8, "logits": 0.75, "probabilities": 0.75}
_LEAST_DECISIONS = 32  # with fewer, one near tie among scores would decide


@dataclass(frozen=True)
class Target:
    min_sqnr: float | None = DEFAULT_MIN_SQNR
    min_agreement: float | None = None
    max_drop: float | None = None
    slack: float = 1  # times the error that the default allows

    @property
    def is_default(self) -> bool:
        """Whatever the user asks for takes the place of our limits on decisions."""
        return isinstance(self.min_sqnr, _Default) and self.min_agreement is None and self.max_drop is None

    def load(self, methods: Sequence[MethodFigures], drop: float | None = None) -> float:
        """The share of the allowed error that the worst measure uses. The target is met up to 1."""
        loads = [load for method in methods for output in method.outputs for load in self._loads(output)]
        if drop is not None and self.max_drop is not None:
            if self.max_drop > 0 and not math.isnan(drop):
                loads.append(max(drop, 0) / self.max_drop)
            else:
                loads.append(0 if drop <= self.max_drop else math.inf)
        return max(loads, default=0)

    def strain(self, methods: Sequence[MethodFigures]) -> float:
        """Like `load`, but it changes smoothly, so that small errors can be ranked."""
        smooth = Target(DEFAULT_MIN_SQNR if self.min_sqnr is None else self.min_sqnr, slack=self.slack)
        outputs = [output for method in methods for output in method.outputs]
        loads = [load for output in outputs for load in smooth._loads(output, smooth=True)]
        if self.min_agreement is not None:
            loads += [load for output in outputs for load in Target()._loads(output, smooth=True)]
        return max(loads, default=0)

    def unmeasured(self, methods: Sequence[MethodFigures]) -> str | None:
        """Why a target that was asked for cannot be checked."""
        outputs = [output for method in methods for output in method.outputs]
        asks_sqnr = self.min_sqnr is not None and not isinstance(self.min_sqnr, _Default)
        if not methods and (asks_sqnr or self.min_agreement is not None):
            return "there are no inputs to measure it on"
        if asks_sqnr and all(output.sqnr is None for output in outputs):
            return "the model gave no floating-point output, so it has no SQNR"
        if self.min_agreement is not None and all(output.agreement is None for output in outputs):
            return "the model gave no scores or labels, so it has no agreement"
        return None

    def _loads(self, output: OutputFigures, smooth: bool = False) -> Iterator[float]:
        slack = self.slack if self.is_default else 1
        if output.sqnr is not None and (
            self.min_sqnr is not None or (output.sqnr == -math.inf and self.min_agreement is not None)
        ):
            yield (
                0
                if output.sqnr == math.inf
                else 10 ** min(((self.min_sqnr or 0) - output.sqnr) / 10, 100) / slack
            )
        if self.is_default and output.divergence is not None:
            load = output.divergence / _MOST_DIVERGENCE
            if not smooth and output.agreement is not None and output.decisions >= _MANY_DECISIONS:
                load = min(
                    load, max((1 - output.agreement) / (1 - _EXCUSING_AGREEMENT), load / _MOST_EXCUSED)
                )
            yield load / slack
        least = self.min_agreement
        is_sampled = output.divergence is not None and (smooth or output.decisions < _LEAST_DECISIONS)
        # The SQNR of a selection says nothing of the rows that it lacks.
        backs_sqnr = output.kind == "selection" and self.min_sqnr is not None
        if least is None and not is_sampled and (self.is_default or smooth or backs_sqnr):
            least = _LEAST_AGREEMENT.get(output.kind)
        if least is not None and output.agreement is not None:
            # Decisions change in proportion to the error's amplitude.
            yield (1 - output.agreement) / max(1 - least, 1e-9) / math.sqrt(slack)
