"""Size, fidelity and latency of TorchScript modules."""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves_with_path

from jitquant._base.notes import quietly
from jitquant._base.state import preserved
from jitquant._base.trees import copied

_WARM_UP_CALLS = 2  # the executor profiles the first call and optimizes in the second
_TIMED_SAMPLES = 8
_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 3, 200, 1.0


@dataclass(frozen=True)
class Sample:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


def saved_size(module: ScriptModule) -> int:
    """The bytes of the module's file."""
    with quietly():
        return len(module._c.save_to_buffer())


def outputs(module: ScriptModule, samples: Iterable[Sample]) -> list[Any]:
    """The result of each sample, run in order. The samples and the module's state are left as they were."""
    with preserved(module) as running, torch.no_grad():
        return [call(running, sample) for sample in samples]


def call(module: ScriptModule, sample: Sample) -> Any:
    """One result. It is a copy, because a module may return state that its next call overwrites."""
    args, kwargs = copied((sample.args, sample.kwargs))
    with quietly():
        return copied(module(*args, **kwargs))


class Fidelity:
    """Signal and noise at each output position, pooled over the samples added so far."""

    def __init__(self) -> None:
        self._signal: dict[tuple[Any, ...], float] = defaultdict(float)
        self._noise: dict[tuple[Any, ...], float] = defaultdict(float)

    def add(self, want: Any, got: Any) -> None:
        wanted, found = _float_outputs(want), _float_outputs(got)
        for position in wanted.keys() | found.keys():
            signal, noise = _powers(wanted.get(position), found.get(position))
            self._signal[position] += signal
            self._noise[position] += noise

    @property
    def sqnr(self) -> float | None:
        return min((_decibels(self._signal[key], noise) for key, noise in self._noise.items()), default=None)


def sqnr(want: Sequence[Any], got: Sequence[Any]) -> float | None:
    """The SQNR in dB of the worst output, given one result a sample. None if no output is a float."""
    fidelity = Fidelity()
    for a, b in zip(want, got, strict=True):
        fidelity.add(a, b)
    return fidelity.sqnr


def latencies(modules: Sequence[ScriptModule], samples: Sequence[Sample]) -> list[float]:
    """Milliseconds a call for each module. They take turns, so that a busy machine slows all alike."""
    samples = samples[:_TIMED_SAMPLES]
    times: list[list[list[float]]] = [[[] for _ in samples] for _ in modules]
    with ExitStack() as stack, torch.no_grad(), quietly():
        modules = [stack.enter_context(preserved(module)) for module in modules]
        for module in modules:
            for _ in range(_WARM_UP_CALLS):
                _time(module, samples[0])
        deadline = time.perf_counter() + _SECONDS
        for turn in range(_MAX_ROUNDS):
            if turn >= _MIN_ROUNDS and time.perf_counter() > deadline:
                break
            # A sample is repeated, since the first call with a new shape may build kernels.
            index = turn // _MIN_ROUNDS % len(samples)
            for module, record in zip(modules, times, strict=True):
                record[index].append(_time(module, samples[index]))
    return [
        1e3 * statistics.fmean(statistics.median(runs) for runs in record if len(runs) >= _MIN_ROUNDS)
        for record in times
    ]


def _time(module: ScriptModule, sample: Sample) -> float:
    args, kwargs = copied((sample.args, sample.kwargs))
    start = time.perf_counter()
    module(*args, **kwargs)
    return time.perf_counter() - start


def _float_outputs(result: Any) -> dict[tuple[Any, ...], Tensor]:
    found = {}
    for position, leaf in tree_leaves_with_path(result):
        if isinstance(leaf, float):
            found[position] = torch.tensor(leaf, dtype=torch.float64)
        elif isinstance(leaf, Tensor) and leaf.is_complex():
            found[position] = torch.view_as_real(leaf.resolve_conj()).double()
        elif isinstance(leaf, Tensor) and leaf.is_quantized:
            found[position] = leaf.dequantize().double()
        elif isinstance(leaf, Tensor) and leaf.is_floating_point():
            found[position] = leaf.detach().to_dense().double()
    return found


def _powers(want: Tensor | None, got: Tensor | None) -> tuple[float, float]:
    if want is None or got is None or want.shape != got.shape:
        return 0.0, math.inf
    finite = want.isfinite()
    if not finite.all():
        # Masked logits are infinite in both models, and carry no signal.
        if (want != got)[want.isinf()].any():
            return 0.0, math.inf
        want, got = want[finite], got[finite]
    noise = float((want - got).square().sum())
    return float(want.square().sum()), math.inf if math.isnan(noise) else noise


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    if signal == 0 or math.isinf(noise):
        return -math.inf
    return 10 * (math.log10(signal) - math.log10(noise))
