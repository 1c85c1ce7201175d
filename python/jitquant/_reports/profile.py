"""The time of each layer and op of a model, for people and as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from jitquant._reports import text
from jitquant._reports.tables import Row, align

_FORMAT, _VERSION = "jitquant-profile", 1
ROWS_SHOWN = 15
_BUSY_RATIO, _CALL_OVERHEAD_MS = 1.5, 0.5


@dataclass(frozen=True)
class OpTime:
    """All calls of one kind of op, in a layer or in the whole model."""

    op: str
    calls: float
    ms: float
    share: float
    ms_outside_kernels: float


@dataclass(frozen=True)
class LayerTime:
    """The ops that work for one layer of the report, or for one module of the model."""

    name: str
    layers: list[str]  # the report's layers whose work it does: several if they were fused, or none
    precision: str  # of the first of those, or empty
    result: str  # the dtype and sizes that its slowest op gives, such as float32[1, 64]
    ms: float
    share: float
    ms_outside_kernels: float
    ops: list[OpTime]  # the slowest first


@dataclass(frozen=True)
class NotFused:
    """The calls of one op that run outside the backend's kernels for one reason."""

    op: str
    reason: str
    names: list[str]  # of their layers, the slowest first
    ms: float
    share: float


@dataclass(frozen=True)
class MethodTime:
    name: str
    calls: int  # among the inputs
    latency_ms: float


@dataclass(frozen=True)
class Profile:
    """Times and counts are those of an average call. Shares are of `timed_ms`."""

    backend: str  # torch or native, or float for a model without a quantized kernel
    engine: str  # on the torch backend
    isa: str  # on the native backend
    cpu: str
    threads: int
    latency_ms: float  # of the model as it is
    timed_ms: float  # the sum of the ops' own times, and of the time between them
    between_ops_ms: float  # for sizes, containers and control flow
    share_outside_kernels: float | None  # None for a float model
    methods: list[MethodTime]
    layers: list[LayerTime]  # in the model's order
    ops: list[OpTime]  # the slowest first
    not_fused: list[NotFused]  # the slowest first
    warnings: list[str]

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, "version": _VERSION, **asdict(self)}, indent=2, allow_nan=False)

    def __str__(self) -> str:
        parts = [align([table.columns, *table.rows]) for table in tables_of(self, ROWS_SHOWN)]
        lines = [*summary_of(self), *(f"Warning: {warning}" for warning in self.warnings)]
        return "\n\n".join([*parts, "\n".join(map(text.printable, lines))])


class Table(NamedTuple):
    columns: Row
    rows: list[Row]
    figures: Sequence[int]  # the columns that hold numbers


def tables_of(profile: Profile, top: int | None) -> list[Table]:
    """With the `top` slowest layers and ops."""
    tables = [_layer_table(profile, top), op_table(profile, top), not_fused_table(profile)]
    if [method.name for method in profile.methods] != ["forward"]:
        rows: list[Row] = [(m.name, str(m.calls), text.milliseconds(m.latency_ms)) for m in profile.methods]
        tables.append(Table(("Method", "Calls", "Latency"), rows, (1, 2)))
    return [table for table in tables if table.rows]


def op_table(profile: Profile, top: int | None) -> Table:
    rows: list[Row] = [(op.op, f"{round(op.calls, 2):g}", *_time_cells([op])) for op in profile.ops[:top]]
    if rest := profile.ops[len(rows) :]:
        rows.append((f"and {len(rest)} more", "", *_time_cells(rest)))
    between = profile.between_ops_ms
    rows.append(("between ops", "", text.milliseconds(between), text.percent(between / profile.timed_ms)))
    return Table(("Op", "Calls", "Time", "Share"), rows, (1, 2, 3))


def not_fused_table(profile: Profile) -> Table:
    rows: list[Row] = [
        (entry.op, *_time_cells([entry]), text.some(entry.names, 1), entry.reason)
        for entry in profile.not_fused
    ]
    return Table(("Outside the kernels", "Time", "Share", "In", "Why"), rows, (1, 2))


def summary_of(profile: Profile) -> list[str]:
    kernels = {
        "float": "Float model",
        "torch": f"Torch backend, {profile.engine} engine",
        "native": f"Native backend, on {profile.isa}",
    }
    call = "A call" if len(profile.methods) == 1 else "An average call"
    times = (
        f"{call} takes {text.milliseconds(profile.latency_ms)}; timed op by op, "
        f"{text.milliseconds(profile.timed_ms)}."
    )
    if profile.share_outside_kernels is not None:
        times += f" {text.percent(profile.share_outside_kernels)} of that is outside the backend's kernels."
    machine = f"{kernels[profile.backend]}. Threads: {profile.threads}. CPU: {profile.cpu}."
    return [times, machine, *doubts_of(profile)]


def doubts_of(profile: Profile) -> list[str]:
    """An op's time leaves most interruptions out, and the time of a whole call cannot."""
    if profile.latency_ms < _BUSY_RATIO * profile.timed_ms + _CALL_OVERHEAD_MS:
        return []
    return ["A whole call took much longer than its ops, as on a busy machine, so single times may be off."]


def label_of(layer: LayerTime) -> str:
    """Its name, and the number of other layers whose work it does."""
    return layer.name + (f" (+{len(layer.layers) - 1})" if len(layer.layers) > 1 else "")


def _layer_table(profile: Profile, top: int | None) -> Table:
    ranked = sorted(profile.layers, key=lambda layer: -layer.ms)
    rows: list[Row] = [
        (
            label_of(layer),
            *_time_cells([layer]),
            layer.precision,
            layer.result,
            text.some([op.op.removeprefix("aten::") for op in layer.ops]),
        )
        for layer in ranked[:top]
    ]
    if rest := ranked[len(rows) :]:
        rows.append((f"and {len(rest)} more", *_time_cells(rest), "", "", ""))
    rows.insert(0, ("Layer", "Time", "Share", "Precision", "Result", "Ops"))
    if not any(layer.precision for layer in ranked):
        rows = [(*row[:3], *row[4:]) for row in rows]
    return Table(rows[0], rows[1:], (1, 2))


def _time_cells(parts: Sequence[OpTime | LayerTime | NotFused]) -> Row:
    return text.milliseconds(sum(part.ms for part in parts)), text.percent(sum(part.share for part in parts))
