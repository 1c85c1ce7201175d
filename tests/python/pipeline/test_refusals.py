"""Bad input is refused with its cause, and the caller's module is left as it was."""

import pytest
import torch
from support import chain, fc, reloaded, rows, run, unchanged
from torch import nn
from torch.ao import quantization as aq

import jitquant
from jitquant import QuantizationError
from pipeline.tools import compiled, dynamic, either, precisions, qconfig, static, tracks


def calibrated():
    prepared = jitquant.prepare_jit(chain(fc()), {"": qconfig("static")})
    run(prepared, rows())
    return prepared


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_unknown_key_suggests_the_nearest(mode):
    model = compiled("return self.encoder(x)", encoder=nn.Sequential(fc()))
    with unchanged(model), pytest.raises(QuantizationError, match=r"'encodr\.0'.*'encoder\.0'"):
        either(mode, model, rows(), qconfigs={"": mode, "encodr.0": None}, inplace=True)


@pytest.mark.parametrize(
    ("qconfigs", "words"),
    [
        (aq.default_dynamic_qconfig, "must map"),
        ({nn.Linear: aq.default_dynamic_qconfig}, "module paths"),
        ({"": "int8"}, "QConfig"),
        ({"": aq.QConfig(lambda: nn.ReLU(), lambda: nn.ReLU())}, "not an observer"),
    ],
)
def test_malformed_qconfigs(qconfigs, words):
    with pytest.raises(QuantizationError, match=words):
        jitquant.quantize_dynamic_jit(chain(fc()), qconfigs)


@pytest.mark.parametrize("qconfigs", [{}, {"": None}])
def test_quantizing_nothing_is_announced(qconfigs):
    model = chain(fc())
    with pytest.warns(UserWarning, match="nothing was quantized"):
        tracks(model, static(model, rows(), qconfigs), rows(), 100)


def test_failed_conversion_can_be_tried_again():
    model, inputs = chain(fc()), rows()
    prepared = jitquant.prepare_jit(model, {"": qconfig("static")})
    run(prepared, [(torch.zeros(0, 8),)])
    with unchanged(prepared), pytest.raises(QuantizationError, match="not calibrated"):
        jitquant.convert_jit(prepared, inplace=True)
    run(prepared, inputs)
    tracks(model, jitquant.convert_jit(prepared, inplace=True), inputs)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_values_that_are_not_finite(value):
    model, inputs = chain(fc(), fc()), rows()
    poisoned = inputs[0][0].clone()
    poisoned[0, 0] = value
    with pytest.warns(UserWarning, match="not finite"):
        quantized = static(model, [(poisoned,), *inputs])
    assert set(precisions(tracks(model, quantized, inputs)).values()) == {"static"}
    with unchanged(model), pytest.raises(QuantizationError, match="finite"):
        static(model, [(torch.full((2, 8), value),)], inplace=True)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda: jitquant.convert_jit(chain(fc())), "not prepared"),
        (lambda: jitquant.convert_dynamic_jit(chain(fc())), "not prepared"),
        (lambda: jitquant.convert_jit(jitquant.convert_jit(calibrated())), "already converted"),
        (lambda: dynamic(calibrated()), "already prepared"),
        (lambda: dynamic(static(chain(fc()), rows())), "already quantized"),
        (lambda: jitquant.explain(chain(fc())), "no report"),
        (lambda: jitquant.quantize_jit(chain(fc()), {"": qconfig("static")}, None, None), "calibration"),
        (lambda: dynamic(torch.jit.script(nn.Linear(8, 8, device="meta").eval())), "CPU"),
    ],
)
def test_step_out_of_order(step, words):
    with pytest.raises(QuantizationError, match=words):
        step()


def test_module_prepared_by_a_newer_version():
    prepared = calibrated()
    prepared._jitquant.version += 1
    with pytest.raises(QuantizationError, match="newer jitquant"):
        jitquant.convert_jit(reloaded(prepared))


def test_report_from_a_newer_version():
    quantized = dynamic(chain(fc()))
    version, table = quantized._jitquant_report
    quantized._jitquant_report = (version + 1, table)
    with pytest.raises(QuantizationError, match="newer jitquant"):
        jitquant.explain(reloaded(quantized))


def wrapped(depth, code):
    """A linear layer inside this many modules. Compiled one by one, as Python's stack is too shallow."""
    model = chain(fc())
    for _ in range(depth):
        model = compiled(code, inner=model)
    return model


def test_nesting_limit():
    model = wrapped(60, "return self.inner(x)")
    assert list(precisions(tracks(model, dynamic(model), rows())).values()) == ["dynamic"]
    with pytest.raises(QuantizationError, match=r"nested deeper than the limit of \d+"):
        dynamic(wrapped(210, "return self.inner(x)"))


def test_size_limit():
    """Each level doubles the inlined size, so the refusal must come before any inlining."""
    with pytest.raises(QuantizationError, match=r"size limit of \d+"):
        dynamic(wrapped(40, "return self.inner(self.inner(x))"))
