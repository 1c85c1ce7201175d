"""Every test starts on one thread, from the same seed, and leaves the quantized engine as it found it."""

import os
from contextlib import ExitStack

import pytest
import torch

from jitquant._base.extension import core
from jitquant._judging import measure

pytest.register_assert_rewrite("support", "conformance.check", "passes.harness")


def pytest_configure():
    os.environ["JITQUANT_VERIFY"] = "1"  # the core checks what each of its stages promises
    torch.set_num_threads(1)
    # torch knows its builtins by id, and frees some of them. A module's tuple can then get such an id, and
    # scripting it fails at random.
    find_builtin = torch.jit._recursive._find_builtin
    torch.jit._recursive._find_builtin = lambda value: find_builtin(value) if callable(value) else None


def pytest_collection_modifyitems(items):
    for item in items:
        for mark in list(item.iter_markers("may_warn")):
            item.add_marker(pytest.mark.filterwarnings(f"ignore:.*{mark.args[0]}"))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    with ExitStack() as expected:
        for mark in pyfuncitem.iter_markers("warns"):
            expected.enter_context(pytest.warns(UserWarning, match=mark.args[0]))
        return (yield)


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    engine = torch.backends.quantized.engine
    with torch.enable_grad():  # an example in the docs may turn it off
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
