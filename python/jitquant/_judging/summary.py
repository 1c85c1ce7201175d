"""The totals of a report, from a comparison and a timing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from jitquant._backend import native
from jitquant._base.calls import Sample
from jitquant._judging import measure
from jitquant._judging.reference import Reference
from jitquant._reports.report import MethodFigures, Report, main_share, worst_of, worst_scores


def summarize(
    reference: Reference,
    module: nn.Module,
    timed: Sequence[Sample],
    methods: Sequence[MethodFigures],
    engine: str,
    sizes: tuple[int, int],
) -> Report:
    """The latency of the whole is that of an average call."""
    times = measure.latencies([reference.module, module], timed, reference.differentiates) if timed else {}
    methods = [
        replace(method, float_latency_ms=times[method.name][0], quantized_latency_ms=times[method.name][1])
        if method.name in times
        else method
        for method in methods
    ]
    calls = {method.name: method.calls for method in methods if method.name in times}
    before, after = (
        sum(times[name][side] * count for name, count in calls.items()) / sum(calls.values())
        if calls
        else None
        for side in (0, 1)
    )
    sqnr, agreement, divergence = worst_of(methods)
    share = main_share(methods)
    report = Report(
        [],
        engine,
        *sizes,
        before,
        after,
        sqnr,
        agreement=agreement,
        agreement_interval=share.interval if share else None,
        decisions=share.count if share else 0,
        scores=worst_scores(methods),
        divergence=divergence,
        methods=methods,
        cpu=measure.cpu_name(),
        threads=torch.get_num_threads(),
    )
    return (
        replace(
            report,
            engine="",
            backend="native",
            isa=native.isa(),
            cache_in_place=native.appends_in_place(module),
        )
        if native.is_needed_by(module)
        else report
    )
