"""An export is run on its example before it is written."""

import math

import onnxruntime
import pytest
import torch
from fx_scripts import Base, Mlp, X, quantized, scripted
from fx_support import randn

from jitquant import QuantizationError, export_onnx
from jitquant._export.check import check_on_example
from jitquant._export.loaded import Export
from jitquant.fx._onnx import convert


class Spoiled(Export):
    runtime = "the runtime"

    def __init__(self, module, spoil):
        super().__init__()
        self.module, self.spoil = module, spoil

    def _run(self, args):
        return self.spoil(self.module(*args))


def check(kind, spoil):
    module = scripted(kind)
    check_on_example(Spoiled(module, spoil), module, (X,))


def with_noise(share):
    return lambda y: y + share * y.std() * randn(*y.shape, seed=1)


class Rounds(Base):
    def forward(self, x):
        return quantized(x).dequantize()


class Chooses(Base):
    def forward(self, x):
        return x.argmax(1)


class Draws(Base):
    def forward(self, x):
        return torch.rand_like(x)


class Masks(Base):
    def forward(self, x):
        return x.log().triu() + torch.full_like(x, -math.inf).triu(2)


@pytest.mark.parametrize(
    ("kind", "spoil", "message"),
    [
        (Mlp, lambda y: y[99], "in the runtime, the export fails on the example: index 99"),
        (Mlp, lambda y: (y, y), "has 2 outputs, and the module 1"),
        (Mlp, lambda y: y.double(), r"is float64\[6, 8\], and the module's is float32\[6, 8\]"),
        (Mlp, lambda y: y[:1], r"is float32\[1, 8\]"),
        (Mlp, with_noise(0.05), "output 0 of the export differs"),
        (Rounds, torch.neg, "SQNR -6.0 dB"),
        (Rounds, lambda y: y / 0, "SQNR -inf dB"),
        (Masks, torch.nan_to_num, "differs"),
    ],
)
def test_a_difference_is_an_error(kind, spoil, message):
    with pytest.raises(QuantizationError, match=message):
        check(kind, spoil)


@pytest.mark.parametrize(("kind", "spoil"), [(Rounds, with_noise(0.3)), (Chooses, lambda y: y.flip(0))])
def test_a_difference_that_rounding_may_explain_is_a_warning(kind, spoil):
    with pytest.warns(UserWarning, match="Rounding may be the cause"):
        check(kind, spoil)


@pytest.mark.parametrize(
    ("kind", "spoil"),
    [(Mlp, with_noise(1e-4)), (Rounds, with_noise(0.03)), (Draws, torch.rand_like), (Masks, torch.clone)],
)
def test_rounding_random_numbers_and_equal_infinities_pass(kind, spoil, recwarn):
    module = scripted(kind)
    generator = torch.get_rng_state()
    check_on_example(Spoiled(module, spoil), module, (X,))
    assert [each for each in recwarn if "Rounding" in str(each.message)] == []
    assert torch.equal(generator, torch.get_rng_state())


def test_a_wrong_onnx_file_is_not_written(tmp_path, monkeypatch):
    faithful = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *args: [-y for y in faithful(*args)])
    with pytest.raises(QuantizationError, match=r"in ONNX Runtime .* differs"):
        export_onnx(scripted(Mlp), X, tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


def test_an_op_outside_the_sweep_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "SWEPT_OPS", convert.SWEPT_OPS - {"relu"})
    with pytest.warns(UserWarning, match="not tested the ONNX translation of relu:"):
        export_onnx(scripted(Mlp), X, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").exists()
