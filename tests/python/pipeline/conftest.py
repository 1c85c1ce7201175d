import pytest

from jitquant._judging import measure


@pytest.fixture
def untimed(monkeypatch):
    """Fixed latencies, of float and then of the result: timing is slow, and its warning comes and goes."""
    latencies = [2.0, 1.0]
    monkeypatch.setattr(
        measure, "latencies", lambda _, samples, *__: {sample.method: latencies for sample in samples}
    )
    return latencies
