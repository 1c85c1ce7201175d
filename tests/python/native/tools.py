"""Short ways to quantize for the native backend."""

from pipeline.tools import tracks, tuned
from support import kernels


def calls(model, method="forward"):
    """How often each op of the runtime is called. There must be no other kernels."""
    found = kernels(model, method)
    assert all(kind.startswith("jitquant::") for kind in found)
    return {kind.removeprefix("jitquant::"): count for kind, count in found.items()}


def native(model, inputs, min_sqnr=28, **options):
    """The result, saved and loaded, which must be close to the model."""
    return tracks(model, tuned(model, inputs, backend="native", **options), inputs, min_sqnr)
