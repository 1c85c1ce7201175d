"""Weights that have decayed to subnormal floats, on which a CPU is many times slower."""

import warnings

import pytest
import torch
from support import assert_close, assert_identical, chain, nodes, reloaded, unchanged
from test_ondevice import Device, quantize
from torch import nn

import jitquant
import jitquant.ondevice
from jitquant._judging.reference import Reference
from pipeline.tools import compiled, static

pytestmark = pytest.mark.usefixtures("untimed")

SMALLEST_SAFE = 1e-31  # its product with an ordinary activation is a normal float


@torch.no_grad()
def decayed(model, factor):
    """Every third output of each layer is dead, with values from `factor` up to 1e12 times that."""
    for parameter in model.parameters():
        dead = parameter[::3]
        dead *= factor * 10 ** torch.linspace(0, 12, dead.numel()).view(dead.shape)
    return model


def convs(factor=1e-40):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(12)
    norm.bias.data.normal_()
    layers = nn.Conv2d(12, 12, 3), norm, nn.PReLU(12), nn.Conv2d(12, 12, 3, dilation=2), nn.Conv2d(12, 12, 1)
    return decayed(chain(*layers), factor), list(torch.rand(3, 1, 12, 10, 10))


def sequences(factor=1e-40):
    torch.manual_seed(0)
    parts = {"table": nn.Embedding(9, 12), "rnn": nn.LSTM(12, 12), "norm": nn.LayerNorm(12)}
    model = compiled("return self.a(self.norm(self.rnn(self.table(x))[0]))", a=nn.Linear(12, 12), **parts)
    return decayed(model, factor), list(torch.randint(9, (3, 10, 1)))


def floats_in(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in floats_in(part)]
    if isinstance(value, torch.ScriptObject):  # packed weights
        return floats_in(value.__getstate__())
    return [value] if isinstance(value, torch.Tensor) and value.dtype == torch.float32 else []


def smallest_stored(model):
    graph = model.inlined_graph  # it owns the nodes
    constants = [node.output() for node in nodes(graph) if node.kind() == "prim::Constant"]
    values = [x.toIValue() for x in constants if x.type().kind() != "FunctionType"]
    stored = torch.cat([x.flatten() for x in floats_in([values, list(model.state_dict().values())])]).abs()
    return stored[stored > 0].min()


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize(("make", "skip"), [(convs, "0"), (sequences, ()), (sequences, "rnn")])
def test_a_result_holds_none_and_the_report_says_so(make, skip, backend):
    model, inputs = make()
    with unchanged(model), pytest.warns(UserWarning) as caught:
        result = jitquant.quantize(model, inputs, backend=backend, skip=skip, min_sqnr=None)
    assert [str(warning.message) for warning in caught] == result.report.warnings
    (note,) = (text for text in result.report.warnings if "subnormal" in text)
    assert "also in the float model" in note
    loaded = reloaded(result.module)
    assert smallest_stored(loaded) > SMALLEST_SAFE
    assert_close(model(inputs[0]), loaded(inputs[0]), 22)
    assert torch.tensor(1e-30) * 1e-10 > 0  # the floating-point mode is as it was


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("make", [convs, sequences])
def test_float_is_timed_with_zeros_in_their_place(make, frozen):
    model, inputs = make()
    with pytest.warns(UserWarning, match=r"subnormal weights \(\d+ of \d+, [123]\d\.\d%\)"):
        reference = Reference(torch.jit.freeze(model) if frozen else model).module
    assert smallest_stored(reference) > SMALLEST_SAFE
    assert_close(make(0)[0](inputs[0]), reference(inputs[0]), 100)


def test_a_stray_one_becomes_zero_without_a_warning():
    model = chain(nn.Linear(512, 512))
    model.state_dict()["0.weight"][0, 0] = 1e-40
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert smallest_stored(Reference(model).module) > SMALLEST_SAFE


def test_the_drop_in_functions():
    model, inputs = convs()
    with pytest.warns(UserWarning, match="subnormal"):
        loaded = reloaded(static(model, [(x,) for x in inputs]))
    assert smallest_stored(loaded) > SMALLEST_SAFE
    assert_close(model(inputs[0]), loaded(inputs[0]), 18)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_device(backend):
    model, inputs = convs()
    with pytest.warns(UserWarning, match="subnormal"):
        device = Device(jitquant.ondevice.prepare(model, mode="static", backend=backend), "zip")
    quantize(device, [(x,) for x in inputs])
    result = device.quantized_forward(inputs[0])
    assert_close(model(inputs[0]), result, 18)
    assert not result[:, ::3].any()


def test_a_bias_that_decays_on_the_device():
    prepared = jitquant.ondevice.prepare(chain(nn.Linear(12, 12)), mode="dynamic")
    for parameter in prepared.parameters():
        parameter.data[::3] *= 1e-39
    device, x = Device(prepared, "zip"), torch.randn(2, 12)
    quantize(device, [(x,)])
    assert not device.quantized_forward(x)[:, ::3].any()


def test_small_values_that_matter_stay():
    layer = nn.Linear(8, 8, bias=False)
    layer.weight.data[0] *= 1e-25
    parts = {"a": layer, "epsilon": torch.full([8], 1e-35), "odds": torch.full([8], 1e-42)}
    model = compiled("return self.a(x) * 1e25, (x.relu() + self.epsilon).log(), x + self.odds.log()", **parts)
    x = torch.randn(1, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = jitquant.quantize(model, [x], skip="a").module
    assert not any("subnormal" in str(warning.message) for warning in caught)
    assert_identical(model(x)[0][:, 0], reloaded(result)(x)[0][:, 0])
    assert_identical(model(x)[1:], reloaded(result)(x)[1:])
