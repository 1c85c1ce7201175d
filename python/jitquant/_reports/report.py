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

_FORMAT, _VERSION = "jitquant-report", 1
# JSON has no infinity. A number in its place, unlike null or a string, still compares rightly.
_INFINITE, _UNBOUNDED = 999.0, ("sqnr", "divergence")


@dataclass(frozen=True)
class Layer:
    """One op that has a quantized kernel, and what became of it."""

    name: str  # unique in the model; recipes use it
    path: str  # the submodule that holds the op; empty for the root
    method: str
    op: str
    precision: str  # one of recipe.PRECISIONS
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
    agreement: float | None = None  # the share of the decisions that are float's
    decisions: int = 0
    divergence: float | None = None  # Kullback-Leibler, in nats a decision


@dataclass(frozen=True)
class MethodFigures:
    name: str
    calls: int
    outputs: list[OutputFigures]
    float_latency_ms: float | None = None
    quantized_latency_ms: float | None = None


@dataclass(frozen=True)
class Report:
    """The layers and the totals. SQNR, agreement and divergence are the worst of any output, if measured."""

    layers: list[Layer]
    engine: str  # empty on the native backend
    float_bytes: int
    quantized_bytes: int
    float_latency_ms: float | None = None
    quantized_latency_ms: float | None = None
    sqnr: float | None = None
    warnings: list[str] = field(default_factory=list)
    agreement: float | None = None
    divergence: float | None = None
    methods: list[MethodFigures] = field(default_factory=list)
    measured_on: str = ""
    target_met: bool | None = None
    cpu: str = ""
    threads: int | None = None
    depends_on_batch: bool | None = None  # whether a row's result can change with the other rows of its batch
    dropped: list[str] = field(default_factory=list)  # methods and attributes, other than parameters
    float_top1: float | None = None
    quantized_top1: float | None = None
    backend: str = "torch"
    isa: str = ""  # the instruction set that the native kernels were measured on
    cache_in_place: bool = False  # whether a step appends to the buffer of the KV cache that it is given
    delegation: Delegation | None = None  # of an ExecuTorch file

    @property
    def recipe(self) -> dict[str, Any]:
        """The decisions, to edit and pass back as `recipe=`."""
        return make_recipe({layer.name: layer.precision for layer in self.layers})

    def to_json(self) -> str:
        """Strict JSON. Plus or minus infinity is written as 999 or -999."""
        document = {"format": _FORMAT, "version": _VERSION, **asdict(self, dict_factory=_finite_fields)}
        return json.dumps(document, indent=2, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        try:
            values = _own_fields(cls, check_format(json.loads(text), _FORMAT, _VERSION, "the report"))
            values["layers"] = [Layer(**_own_fields(Layer, layer)) for layer in values["layers"]]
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


def describe_fidelity(methods: Sequence[MethodFigures]) -> str:
    sqnr, agreement, divergence = worst_of(methods)
    parts = [
        (sqnr, text.decibels(sqnr)),
        (agreement, f"{text.percent(agreement)} agree"),
        (divergence, f"divergence {text.nats(divergence)}"),
    ]
    return ", ".join(words for value, words in parts if value is not None)


def _finite_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    def finite(value: float) -> float:
        return -_INFINITE if math.isnan(value) else max(-_INFINITE, min(value, _INFINITE))

    return {key: finite(value) if key in _UNBOUNDED and value is not None else value for key, value in fields}


def _own_fields(cls: Any, entry: Any) -> dict[str, Any]:
    # Unknown keys are dropped, so that a field can be added without a new format version.
    values = {key: value for key, value in entry.items() if key in cls.__dataclass_fields__}
    return values | {
        key: values[key] * math.inf for key in _UNBOUNDED if values.get(key) in (_INFINITE, -_INFINITE)
    }
