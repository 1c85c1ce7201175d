"""Every test starts on one thread, from the same seed, and leaves the quantized engine as it found it."""

import os

import pytest
import torch

from jitquant._base.extension import core
from jitquant._judging import measure

pytest.register_assert_rewrite("support", "conformance.check", "passes.harness")


def pytest_configure():
    os.environ["JITQUANT_VERIFY"] = "1"  # the core checks what each of its stages promises
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    engine = torch.backends.quantized.engine
    yield
    torch.backends.quantized.engine = engine


@pytest.fixture
def untimed(monkeypatch):
    """Fixed latencies, of float and then of the result: timing is slow, and its warning comes and goes."""
    latencies = [2.0, 1.0]
    monkeypatch.setattr(
        measure, "latencies", lambda _, samples, *__: {sample.method: latencies for sample in samples}
    )
    return latencies


@pytest.fixture
def toy_layers_as_large(monkeypatch):
    """For tests of the int8 kernels on batches: `auto` would find their layers too small for `per_row`."""
    monkeypatch.setattr(core, "too_small_for_per_row", lambda *_: [])
