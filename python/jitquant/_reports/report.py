"""What quantization did to each layer, and what it gained."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from jitquant._base.errors import QuantizationError
from jitquant._reports import text
from jitquant._reports.delegation import Delegation
from jitquant._reports.recipe import check_format, make_recipe
from jitquant._reports.scores import MAIN_SHARES, Interval, Score, figure, in_prose, main_measure

_FORMAT, _VERSION = "jitquant-report", 1
# JSON has no infinity. A number in its place, unlike null or a string, still compares rightly.
_INFINITE, _UNBOUNDED = 999.0, ("sqnr", "divergence", "value")
_METRICS = ("float_metric", "quantized_metric")  # they have no bounds of their own


@dataclass(frozen=True)
class Layer:
    """One op that has a quantized kernel, and what became of it."""

    name: str  # unique in the model; recipes use it
    path: str  # the submodule that holds the op; empty for the root
    method: str
    op: str
    precision: str  # such as static, per_row or float
    kernel: str  # empty if the layer stays in float
    reason: str  # why it stays in float
    weight_bytes: int  # in float
    sqnr: float | None = None  # the layer's own error, in dB
    stepped_from: str = ""  # the faster precision that the accuracy target ruled out
    harm: float | None = None  # the share of the allowed error that it would have used there
    not_fused: str = ""  # what the backend recognised at or after this layer but left alone, and why


def layers_from(rows: Iterable[tuple[str, str, str, str, str, str, str, int, str]]) -> list[Layer]:
    """The layers that the core describes."""
    return [Layer(*row[:8], not_fused=row[8]) for row in rows]


@dataclass(frozen=True)
class OutputFigures:
    """How near one output is to float's. A figure is None where it does not apply or was not measured."""

    position: str  # the indices and keys that lead to it in the result
    kind: str  # values, logits, channel_logits, probabilities, odds, labels or selection
    sqnr: float | None = None
    agreement: float | None = None  # the share of the decisions that are float's, or the task's own share
    decisions: int = 0  # what that is a share of
    divergence: float | None = None  # Kullback-Leibler, in nats a decision
    agreement_interval: Interval | None = None  # 95% confidence
    task: str = ""  # empty for plain values, labels and selections
    is_guessed: bool = False  # whether the task is our guess from the model's code
    task_target: float | None = None  # as it was given with the task
    scores: dict[str, Score] = field(default_factory=dict)  # by the keys of scores.MEASURES
    read_as: str = ""  # the layout of a detector's boxes, or the range of a picture
    sequence_length: float | None = None  # the mean number of tokens, if the method generates
    banding: float | None = None  # the steps in a picture's smooth gradients, in levels of 255

    @property
    def has_named_task(self) -> bool:
        return bool(self.task) and not self.is_guessed


@dataclass(frozen=True)
class MethodFigures:
    name: str
    calls: int
    outputs: list[OutputFigures]
    float_latency_ms: float | None = None
    quantized_latency_ms: float | None = None


@dataclass(frozen=True)
class Report:
    """The layers and the totals. SQNR, agreement, divergence and each score are the worst of any output."""

    layers: list[Layer]
    engine: str  # empty on the native backend
    float_bytes: int
    quantized_bytes: int
    float_latency_ms: float | None = None
    quantized_latency_ms: float | None = None
    sqnr: float | None = None  # in dB
    warnings: list[str] = field(default_factory=list)
    agreement: float | None = None  # the share of decisions that are float's, or the task's own share
    divergence: float | None = None  # Kullback-Leibler, in nats a decision
    methods: list[MethodFigures] = field(default_factory=list)  # the figures of each method and output
    measured_on: str = ""  # which inputs were judged on
    target_met: bool | None = None
    cpu: str = ""  # that the latencies were measured on
    threads: int | None = None
    depends_on_batch: bool | None = None  # whether a row's result can change with the other rows of its batch
    dropped: list[str] = field(default_factory=list)  # methods and attributes that the result lacks
    float_top1: float | None = None  # with labels
    quantized_top1: float | None = None
    backend: str = "torch"
    isa: str = ""  # the instruction set that the native kernels were measured on
    cache_in_place: bool = False  # whether a step appends to the buffer of the KV cache that it is given
    delegation: Delegation | None = None  # of an ExecuTorch file
    agreement_interval: Interval | None = None  # 95% confidence
    decisions: int = 0  # what `agreement` is a share of
    scores: dict[str, Score] = field(default_factory=dict)  # the measures of the tasks, by name
    float_metric: float | None = None  # the score of the user's `metric`
    quantized_metric: float | None = None
    float_top1_interval: Interval | None = None
    quantized_top1_interval: Interval | None = None
    labelled: int = 0  # the answers that top-1 is a share of
    repeated_layers: list[Layer] = field(default_factory=list)  # copies in a submodule that no input called

    @property
    def recipe(self) -> dict[str, Any]:
        """The decisions, to edit and pass back as `recipe=`."""
        return make_recipe({layer.name: layer.precision for layer in (*self.layers, *self.repeated_layers)})

    def to_json(self) -> str:
        """Strict JSON. Plus or minus infinity is written as 999 or -999."""
        document = {"format": _FORMAT, "version": _VERSION, **asdict(self, dict_factory=_finite_fields)}
        return json.dumps(document, indent=2, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        try:
            values = _own_fields(cls, check_format(json.loads(text), _FORMAT, _VERSION, "the report"))
            values["layers"] = [Layer(**_own_fields(Layer, layer)) for layer in values["layers"]]
            values["repeated_layers"] = [
                Layer(**_own_fields(Layer, layer)) for layer in values.get("repeated_layers", [])
            ]
            methods = [_own_fields(MethodFigures, method) for method in values.get("methods", [])]
            for method in methods:
                method["outputs"] = [
                    OutputFigures(**_own_fields(OutputFigures, output)) for output in method["outputs"]
                ]
            values["methods"] = [MethodFigures(**method) for method in methods]
            if values.get("delegation"):
                values["delegation"] = Delegation(**_own_fields(Delegation, values["delegation"]))
            return cls(**values)
        except QuantizationError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise QuantizationError(f"the report is malformed: {error}") from None

    def __str__(self) -> str:
        from jitquant._reports.tables import as_text

        return as_text(self)


def worst_of(methods: Sequence[MethodFigures]) -> tuple[float | None, float | None, float | None]:
    """SQNR, agreement and divergence."""
    outputs = [output for method in methods for output in method.outputs]
    return (
        min((output.sqnr for output in outputs if output.sqnr is not None), default=None),
        min((output.agreement for output in outputs if output.agreement is not None), default=None),
        max((output.divergence for output in outputs if output.divergence is not None), default=None),
    )


def worst_scores(methods: Sequence[MethodFigures]) -> dict[str, Score]:
    worst: dict[str, Score] = {}
    for output in (output for method in methods for output in method.outputs):
        for name, score in output.scores.items():
            worst[name] = min(worst.get(name, score), score, key=_rank)
    return worst


def main_share(methods: Sequence[MethodFigures]) -> Score | None:
    """The score behind the worst `agreement` of any output."""
    outputs = (output for method in methods for output in method.outputs)
    firsts = (each.scores.get(main_measure(each.scores)) for each in outputs)
    return min(filter(None, firsts), key=_rank, default=None)


def output_name(method: str, position: str) -> str:
    return f"{method}[{position}]" if position else method


def describe_fidelity(methods: Sequence[MethodFigures]) -> str:
    sqnr, _, divergence = worst_of(methods)
    parts = [] if sqnr is None else [text.decibels(sqnr)]
    for name, score in worst_scores(methods).items():
        if name == "agreement":
            parts.append(f"{text.percent(score.value)} agree")
        elif name != "sqnr" and (score.target is not None or name in MAIN_SHARES):
            parts.append(f"{in_prose(name)} {figure(name, score.value)}")
    return ", ".join(parts + ([] if divergence is None else [f"divergence {text.nats(divergence)}"]))


def _rank(score: Score) -> tuple[float, float]:
    """Of two equal values, the less certain is the worse."""
    return score.value, score.interval[0] if score.interval else 0


def _finite_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    def finite(value: float) -> float:
        return -_INFINITE if math.isnan(value) else max(-_INFINITE, min(value, _INFINITE))

    def is_clamped(key: str, value: Any) -> bool:
        return value is not None and (key in _UNBOUNDED or (key in _METRICS and not math.isfinite(value)))

    return {key: finite(value) if is_clamped(key, value) else value for key, value in fields}


def _own_fields(cls: Any, entry: Any) -> dict[str, Any]:
    # Unknown keys are dropped, so that a field can be added without a new format version.
    values = {key: value for key, value in entry.items() if key in cls.__dataclass_fields__}
    values |= {key: tuple(value) for key, value in values.items() if key.endswith("interval") and value}
    if "scores" in values:
        values["scores"] = {
            name: Score(**_own_fields(Score, score)) for name, score in values["scores"].items()
        }
    return values | {
        key: values[key] * math.inf for key in _UNBOUNDED if values.get(key) in (_INFINITE, -_INFINITE)
    }
