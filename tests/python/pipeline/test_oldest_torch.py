"""A result that needs a newer torch than its float model says so. tests/old_torch tries old releases."""

import pytest
from support import chain, fc

import jitquant
import jitquant.ondevice
from jitquant._backend import oldest_torch
from pipeline.tools import compiled

pytestmark = pytest.mark.usefixtures("untimed")

ATTENTION = "return F.scaled_dot_product_attention(x, x, x{})"
NORM = "if x.dim() > 1:\n    x = F.rms_norm(x, [8])\nreturn x"


def why(before, after):
    return oldest_torch.why_newer_torch_is_needed(compiled(before)._c, compiled(after)._c)


def test_a_newer_op_is_named_unless_the_float_model_calls_it():
    assert "it calls aten::rms_norm, which torch 2.1 lacks" in why("return x", NORM)
    assert not why(NORM, NORM)


def test_a_newer_overload_is_named():
    assert "aten::any.dims" in why("return x.any(0)", "return x.any([0, 1])")


def test_a_newer_argument_counts_only_if_a_file_would_hold_it():
    assert not why("return x", ATTENTION.format(", scale=0.5, enable_gqa=False"))
    for value in ("True", "x.dim() > 3"):
        assert "with enable_gqa" in why(ATTENTION.format(""), ATTENTION.format(f", enable_gqa={value}"))


@pytest.fixture
def without_dynamic_linear(monkeypatch):
    """No rewrite adds a newer op, so this takes one that they do add for newer."""
    counts = oldest_torch._argument_counts() | {"quantized::linear_dynamic": {}}
    monkeypatch.setattr(oldest_torch, "_argument_counts", lambda: counts)


@pytest.mark.usefixtures("without_dynamic_linear")
def test_a_module_for_a_device_warns():
    with pytest.warns(UserWarning, match="newer torch.*quantized::linear_dynamic"):
        jitquant.ondevice.prepare(chain(fc()))
