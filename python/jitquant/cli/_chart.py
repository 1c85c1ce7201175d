"""The columns of the HTML report's two plots: one of time and one of error, over the same layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from jitquant._reports.profile import LayerTime, Profile
from jitquant._reports.report import Layer

_LEAST_SHARE = 0.005  # for a column of ops that are no layer


@dataclass(frozen=True)
class ErrorBar:
    row: int  # in the table of layers
    layer: Layer
    percent: float  # the error's amplitude, relative to the signal's


@dataclass(frozen=True)
class Column:
    """Layers that run as one call share a column, as they have one time."""

    time: LayerTime | None
    rows: list[int] = field(default_factory=list)
    errors: list[ErrorBar] = field(default_factory=list)

    @property
    def ms(self) -> float:
        return self.time.ms if self.time else 0


def columns_of(layers: Sequence[Layer], profile: Profile | None) -> list[Column]:
    """In the model's order, and then the layers that have an error but no time."""
    timed = [Column(time) for time in (profile.layers if profile else ())]
    # A fused layer is also listed by the cheap ops around its kernel, so the slowest entry holds it.
    by_layer = {
        name: column
        for column in sorted(timed, key=lambda column: column.ms)
        for name in (column.time.layers if column.time else ())
    }
    untimed = []
    for row, layer in enumerate(layers):
        if layer.name not in by_layer:
            untimed.append(Column(None))
        column = by_layer.get(layer.name) or untimed[-1]
        column.rows.append(row)
        if layer.sqnr is not None:
            # Noise as strong as the signal is the end of the scale.
            column.errors.append(ErrorBar(row, layer, 100 * 10 ** (-max(layer.sqnr, 0) / 20)))
    return [
        column
        for column in (*timed, *untimed)
        if column.errors or (column.time and (column.rows or column.time.share >= _LEAST_SHARE))
    ]


def legend_of(columns: Sequence[Column]) -> dict[str, str]:
    """The meaning of each colour that the plots use, by its CSS class."""
    times = [column.time for column in columns if column.time]
    precisions = [bar.layer.precision for column in columns for bar in column.errors]
    precisions += [time.precision for time in times if time.ms_outside_kernels < time.ms]
    legend = {name or "kernel": name or "other kernels" for name in precisions}
    if any(time.ms_outside_kernels for time in times):
        legend["outside"] = "outside the backend's kernels"
    return legend


def ticks(highest: float) -> list[float]:
    """Round values from 0 to just past `highest`."""
    highest = max(highest, 0.001)
    magnitude = 10 ** math.floor(math.log10(highest / 4))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if 4 * magnitude * factor >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]
