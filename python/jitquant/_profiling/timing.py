"""Times each op of a module on some calls."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.jit import ScriptModule

from jitquant._base.calls import Sample
from jitquant._base.extension import core
from jitquant._base.modules import wrap
from jitquant._base.state import preserved
from jitquant._judging.reference import Reference

_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 3, 50, 1.0


@dataclass(frozen=True)
class TimedOp:
    """One node of the graph, in an average call."""

    op: str
    name: str  # of its layer or module
    layers: list[str]  # those whose work it does
    not_fused: str  # why the backend left it alone, if it recognised it
    result: str  # dtype and sizes
    calls: float
    ms: float


def time_ops(
    model: Reference, samples: Sequence[Sample], counts: Mapping[str, int]
) -> tuple[list[TimedOp], float, list[Sample]]:
    """The ops that ran, the milliseconds between them, and the samples that there was time for.

    A sample's time is its lower quartile over the rounds. A method weighs as much as its entry in `counts`.
    """
    timed = core.TimedModule(model.module._c, list(counts))
    module = wrap(timed.module)
    with torch.random.fork_rng(devices=[]):
        samples = _warm_up(model, module, samples)
        timed.take()
        rounds: list[Tensor] = []
        deadline = time.perf_counter() + _SECONDS
        while len(rounds) < _MIN_ROUNDS or (len(rounds) < _MAX_ROUNDS and time.perf_counter() < deadline):
            rounds.append(_run_round(model, module, timed, samples))

    kept = Counter(sample.method for sample in samples)
    weights = torch.tensor([counts[s.method] / kept[s.method] for s in samples], dtype=torch.float64)
    # Other processes only ever add time, so a low quantile is steadier than the median.
    quartiles = torch.stack(rounds).kthvalue(1 + len(rounds) // 4, dim=0).values
    nanoseconds, calls = torch.tensordot(weights / weights.sum(), quartiles, 1).tolist()
    ops = [
        TimedOp(*row, count, spent / 1e6)
        for row, count, spent in zip(timed.ops(), calls[1:], nanoseconds[1:], strict=True)
        if count
    ]
    return ops, nanoseconds[0] / 1e6, samples


def _warm_up(model: Reference, module: ScriptModule, samples: Sequence[Sample]) -> list[Sample]:
    """Returns the samples that it ran. A slow model is timed on fewer, unless its state needs them all."""
    ran: list[Sample] = []
    deadline = time.perf_counter() + _SECONDS
    with preserved(module) if model.has_state else nullcontext(module) as running:
        for sample in samples:
            is_needed = model.has_state or all(other.method != sample.method for other in ran)
            if is_needed or time.perf_counter() < deadline:
                model.checked_call(running, sample)
                ran.append(sample)
    return ran


def _run_round(
    model: Reference, module: ScriptModule, timed: core.TimedModule, samples: Sequence[Sample]
) -> Tensor:
    """For each sample, nanoseconds and calls: first between the ops, and then of each op."""
    rows = []
    with preserved(module) if model.has_state else nullcontext(module) as running:
        for sample in samples:
            model.checked_call(running, sample)
            nanoseconds, calls, between = timed.take()
            rows.append([[between, *nanoseconds], [0, *calls]])
    return torch.tensor(rows, dtype=torch.float64)
