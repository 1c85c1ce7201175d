"""What quantization did to each layer, and what it gained."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from jitquant._base.errors import QuantizationError
from jitquant._reports import text as _text
from jitquant._reports.recipe import check_format, make_recipe

_FORMAT, _VERSION = "jitquant-report", 1
# JSON has no infinity. A number in its place, unlike null or a string, still compares rightly.
_INFINITE_DB = 999.0


@dataclass(frozen=True)
class Layer:
    """One op that has a quantized kernel, and what became of it."""

    name: str  # unique in the model; recipes use it
    path: str  # the submodule that holds the op; empty for the root
    method: str
    op: str
    precision: str  # static, dynamic, float16, table8, table4 or float
    kernel: str  # empty if the layer stays in float
    reason: str  # why it stays in float
    weight_bytes: int  # in float
    sqnr: float | None = None  # the layer's own error, in dB


@dataclass(frozen=True)
class Report:
    """The layers and the totals. Latency and SQNR are None if there were no inputs to measure with."""

    layers: list[Layer]
    engine: str
    float_bytes: int
    quantized_bytes: int
    float_latency_ms: float | None = None
    quantized_latency_ms: float | None = None
    sqnr: float | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def recipe(self) -> dict[str, Any]:
        """The decisions, to edit and pass back as `recipe=`."""
        return make_recipe({layer.name: layer.precision for layer in self.layers})

    def to_json(self) -> str:
        """Strict JSON. An SQNR of plus or minus infinity is written as 999 or -999."""
        document = {"format": _FORMAT, "version": _VERSION, **asdict(self)}
        for entry in (document, *document["layers"]):
            entry["sqnr"] = finite_db(entry["sqnr"])
        return json.dumps(document, indent=2, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        try:
            document = check_format(json.loads(text), _FORMAT, _VERSION, "the report")
            values = _own_fields(cls, document)
            values["layers"] = [Layer(**_own_fields(Layer, layer)) for layer in values["layers"]]
            return cls(**values)
        except QuantizationError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise QuantizationError(f"the report is malformed: {error}") from None

    def __str__(self) -> str:
        parts = [_align([LAYER_COLUMNS, *map(layer_row, self.layers)])] if self.layers else []
        parts.append(_align([SUMMARY_COLUMNS, *summary_rows(self)]))
        parts.append(headline(self))
        return "\n\n".join(parts + [f"Warning: {_text.printable(text)}" for text in self.warnings])


LAYER_COLUMNS = ("Layer", "Op", "Precision", "Weights", "SQNR", "Kernel, or why it stays in float")
SUMMARY_COLUMNS = ("", "Float", "Quantized", "")


def layer_row(layer: Layer) -> tuple[str, ...]:
    return (
        layer.name,
        layer.op.removeprefix("aten::"),
        layer.precision,
        _text.size(layer.weight_bytes) if layer.weight_bytes else "-",
        _text.decibels(layer.sqnr),
        layer.kernel or layer.reason,
    )


def summary_rows(report: Report) -> list[tuple[str, ...]]:
    sizes = report.float_bytes, report.quantized_bytes
    times = report.float_latency_ms, report.quantized_latency_ms
    rows: list[tuple[str, ...]] = [("Size", *map(_text.size, sizes), _text.gain(*sizes, "smaller", "larger"))]
    if None not in times:
        rows.append(("Latency", *map(_text.milliseconds, times), _text.gain(*times, "faster", "slower")))
    if report.sqnr is not None:
        rows.append(("SQNR", "", _text.decibels(report.sqnr), ""))
    return rows


def headline(report: Report) -> str:
    count = sum(layer.precision != "float" for layer in report.layers)
    return f"Quantized {count} of {len(report.layers)} layers for the {report.engine} engine."


def finite_db(value: float | None) -> float | None:
    if value is None:
        return None
    return -_INFINITE_DB if math.isnan(value) else max(-_INFINITE_DB, min(value, _INFINITE_DB))


def _own_fields(cls: type[Layer | Report], entry: Any) -> dict[str, Any]:
    # Unknown keys are dropped, so that a field can be added without a new format version.
    values = {key: value for key, value in entry.items() if key in cls.__dataclass_fields__}
    if values.get("sqnr") in (_INFINITE_DB, -_INFINITE_DB):
        values["sqnr"] *= math.inf
    return values


def _align(rows: Sequence[Sequence[str]]) -> str:
    cells = [[_text.printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
