"""Size and latency of modules, and the machine that they were measured on."""

from __future__ import annotations

import platform
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import nn
from torch.jit import ScriptModule

from jitquant._base.calls import Sample, bound_method
from jitquant._base.notes import quietly
from jitquant._base.state import preserved
from jitquant._base.trees import copied_with_flags
from jitquant._base.weights import require_room_to_save

_WARM_UP_CALLS = 2  # the executor profiles the first call and optimizes in the second
_TIMED_SAMPLES = 8
_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 3, 200, 1.0
# A busy machine can spoil two rounds of three, so a slow model gets several times as long for more of them.
_ENOUGH_ROUNDS, _TIMES_AS_LONG = 12, 4


def saved_size(module: ScriptModule) -> int:
    """The bytes of the module's file."""
    require_room_to_save(module._c)
    with quietly():
        return len(module._c.save_to_buffer())


def cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def latencies(
    modules: Sequence[nn.Module], samples: Sequence[Sample], grad: bool = False
) -> dict[str, list[float]]:
    """Milliseconds a call, by method and module. They take turns, so that a busy machine slows all alike."""
    methods = dict.fromkeys(sample.method for sample in samples)
    with torch.set_grad_enabled(grad), quietly():
        try:
            return {method: _time_repeated(modules, samples, method) for method in methods}
        except (RuntimeError, torch.jit.Error):
            # Its state, such as a cache of fixed size, needs the given order.
            return _time_in_order(modules, samples)


def _time_in_order(modules: Sequence[nn.Module], samples: Sequence[Sample]) -> dict[str, list[float]]:
    runs: list[list[float]] = []
    for module in modules:
        for _ in range(_WARM_UP_CALLS + 1):
            with preserved(module) as running:
                times = [_time(running, sample) for sample in samples]
        runs.append(times)
    return {
        method: [
            1e3 * statistics.median(t for t, s in zip(run, samples, strict=True) if s.method == method)
            for run in runs
        ]
        for method in dict.fromkeys(sample.method for sample in samples)
    }


def _time_repeated(modules: Sequence[nn.Module], samples: Sequence[Sample], method: str) -> list[float]:
    start = next(index for index, sample in enumerate(samples) if sample.method == method)
    timed = [sample for sample in samples if sample.method == method][:_TIMED_SAMPLES]
    # The method may need the state that the latest call of each other method has set up.
    before = {sample.method: sample for sample in samples[:start]}.values()
    times: list[list[list[float]]] = [[[] for _ in timed] for _ in modules]
    with ExitStack() as stack:
        running = [stack.enter_context(preserved(module)) for module in modules]
        for module in running:
            for sample in [*before, *[timed[0]] * _WARM_UP_CALLS]:
                _time(module, sample)
        started = time.perf_counter()
        for turn in range(_MAX_ROUNDS):
            seconds = _SECONDS if turn >= _ENOUGH_ROUNDS else _TIMES_AS_LONG * _SECONDS
            if turn >= _MIN_ROUNDS and time.perf_counter() - started > seconds:
                break
            # A sample is repeated, since the first call with a new shape may build kernels.
            index = turn // _MIN_ROUNDS % len(timed)
            for module, record in zip(running, times, strict=True):
                record[index].append(_time(module, timed[index]))
    return [
        1e3 * statistics.fmean(statistics.median(runs) for runs in record if len(runs) >= _MIN_ROUNDS)
        for record in times
    ]


def _time(module: nn.Module, sample: Sample) -> float:
    args, kwargs = copied_with_flags((sample.args, sample.kwargs))
    method = bound_method(module, sample.method)
    start = time.perf_counter()
    method(*args, **kwargs)
    return time.perf_counter() - start
