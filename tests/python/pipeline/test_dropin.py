"""The options of the drop-in functions, and how they work with torch's own."""

import importlib
from pathlib import Path

import pytest
import torch
from support import (
    assert_close,
    assert_identical,
    bn,
    chain,
    conv,
    fc,
    images,
    kernels,
    kinds,
    reloaded,
    rows,
    run,
    script,
    unchanged,
)
from torch import nn
from torch.ao import quantization as aq

import jitquant
from pipeline.tools import (
    assert_accounted_for,
    compiled,
    dynamic,
    either,
    precisions,
    qconfig,
    static,
    tracks,
)

theirs = importlib.import_module("torch.ao.quantization.quantize_jit")
MODES = pytest.mark.parametrize("mode", ["static", "dynamic"])


def network():
    return nn.Sequential(conv(), bn(), nn.ReLU(), nn.Sequential(conv(), bn()), fc()).eval()


def used(how, inputs):
    """A module that has run often enough to have cached its methods and optimized graphs."""
    model = torch.jit.trace(network(), inputs[0]) if how == "traced" else torch.jit.script(network())
    model = {"reloaded": reloaded, "frozen": torch.jit.freeze}.get(how, lambda same: same)(model)
    run(model, inputs)
    assert model.code
    return model


def steps(mode):
    if mode == "static":
        return jitquant.prepare_jit, jitquant.convert_jit
    return jitquant.prepare_dynamic_jit, jitquant.convert_dynamic_jit


@MODES
@pytest.mark.parametrize("how", ["scripted", "traced", "reloaded", "frozen"])
@pytest.mark.parametrize("two_steps", [False, True])
def test_inplace(mode, how, two_steps):
    inputs = images()
    model = used(how, inputs)
    want = run(either(mode, model, inputs), inputs)
    if two_steps:
        prepare, convert = steps(mode)
        assert prepare(model, {"": qconfig(mode)}, inplace=True) is model
        run(model, inputs)
        assert convert(model, inplace=True) is model
    else:
        assert either(mode, model, inputs, inplace=True) is model
    assert_identical(want, run(model, inputs))
    assert_identical(want, run(reloaded(model), inputs))
    assert "quantized.linear" in model.code
    assert_accounted_for(model)


def test_inplace_leaves_the_eager_module_alone():
    eager, inputs = network(), images()
    want = run(eager, inputs)
    static(torch.jit.script(eager), inputs, inplace=True)
    assert_identical(want, run(eager, inputs))
    assert_close(want, run(torch.jit.script(eager), inputs), 100)


@MODES
def test_result_does_not_follow_later_changes_to_the_model(mode):
    model, inputs = chain(conv(), nn.LayerNorm(8), fc()), images()
    quantized = either(mode, model, inputs)
    want = run(quantized, inputs)
    for parameter in model.parameters():
        parameter.detach().add_(1)
    assert_identical(want, run(quantized, inputs))


@MODES
def test_preserved_attrs(mode):
    def forward(self, x):
        return self.a(x).sin() * self.gain

    model = script(forward, gain=2.0, labels=["cat", "dog"], spare=torch.arange(3), head=fc())
    prepare, convert = steps(mode)
    prepared, inputs = prepare(model, {"": qconfig(mode)}), rows()
    run(prepared, inputs)
    with pytest.warns(UserWarning, match="not its methods"):
        quantized = convert(prepared, preserved_attrs=["gain", "labels", "spare", "head"])
    quantized = tracks(model, quantized, inputs)
    assert list(quantized.labels) == ["cat", "dog"] and quantized.spare.tolist() == [0, 1, 2]
    assert torch.equal(model.head.weight, quantized.head.weight)
    model.gain = quantized.gain = -3.0
    assert_close(run(model, inputs), run(quantized, inputs))
    with pytest.raises(jitquant.QuantizationError, match="lables"):
        convert(prepared, preserved_attrs=["lables"])


@MODES
@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("how", ["scripted", "traced"])
def test_convert_takes_what_torch_prepared(mode, how, debug):
    inputs = images()
    model = used(how, inputs)
    if mode == "static":
        prepared = theirs.prepare_jit(model, {"": aq.default_per_channel_qconfig})
        run(prepared, inputs)
    else:
        prepared = theirs.prepare_dynamic_jit(model, {"": aq.default_dynamic_qconfig})
    with unchanged(prepared):
        quantized = tracks(model, steps(mode)[1](prepared, debug=debug), inputs)
    if debug:
        assert not kernels(quantized) and kinds(quantized)["aten::dequantize"]
    else:
        assert kernels(quantized).total() == (3 if mode == "static" else 1)
        assert_accounted_for(quantized)


def test_report_of_what_torch_prepared_tells_the_truth():
    model, inputs = chain(fc(), fc()), rows()
    prepared = theirs.prepare_jit(model, {"0": aq.default_qconfig})
    run(prepared, inputs)
    quantized = tracks(model, jitquant.convert_jit(prepared), inputs)
    assert precisions(quantized) == {"0": "static", "1": "float"}
    assert_accounted_for(quantized)


def test_what_torch_prepared_needs_calibration():
    prepared = theirs.prepare_jit(chain(fc()), {"": aq.default_qconfig})
    with pytest.raises(jitquant.QuantizationError, match="calibrat"):
        jitquant.convert_jit(prepared)


@pytest.mark.parametrize("how", ["scripted", "traced", "reloaded"])
@pytest.mark.parametrize("inplace", [False, True])
def test_fuse_conv_bn(how, inplace):
    inputs = images()
    model = used(how, inputs)
    original = reloaded(model)
    fused = jitquant.fuse_conv_bn_jit(model, inplace=inplace)
    assert (fused is model) == inplace
    assert kinds(model)["aten::batch_norm"] == (0 if inplace else 2)
    assert "aten::batch_norm" not in kinds(tracks(original, fused, inputs, 100))

    quantized = static(reloaded(fused), inputs, {"": "static", "3.0": None, "4": "dynamic"})
    assert precisions(tracks(original, quantized, inputs)) == {"0": "static", "3.0": "float", "4": "dynamic"}


@pytest.mark.parametrize(
    ("kind", "norm", "dims"),
    [(nn.Conv1d, nn.BatchNorm1d, 1), (nn.Conv3d, nn.BatchNorm3d, 3), (nn.ConvTranspose2d, nn.BatchNorm2d, 2)],
)
def test_fuse_other_convs(kind, norm, dims):
    model = chain(kind(4, 6, 2, groups=2, bias=False), bn(norm, 6, eps=0.1))
    fused = tracks(model, jitquant.fuse_conv_bn_jit(model), [(torch.randn(2, 4, *[5] * dims),)], 100)
    assert "aten::batch_norm" not in kinds(fused)


def test_nearest_qconfig_applies():
    model, inputs = chain(fc(), nn.Sequential(fc(), fc()), *(nn.Identity() for _ in range(8)), fc()), rows()
    quantized = static(model, inputs, {"": "static", "1": None, "1.1": "float16"})
    want = {"0": "static", "1.0": "float", "1.1": "float16", "10": "static"}
    assert precisions(tracks(model, quantized, inputs)) == want


class Coarse(nn.Module):
    """An observer written from scratch, whose grid has four steps to the largest magnitude."""

    def __init__(self, dtype, zero_point):
        super().__init__()
        self.dtype, self.qscheme, self.zero_point = dtype, torch.per_tensor_affine, zero_point
        self.register_buffer("largest", torch.zeros(1))

    def forward(self, x):
        self.largest.copy_(torch.maximum(self.largest, x.detach().abs().max()))
        return x

    @torch.jit.export
    def calculate_qparams(self):
        return self.largest / 4, torch.tensor([self.zero_point])


@pytest.mark.filterwarnings("ignore:.*VNNI")
def test_custom_observers_set_the_grids():
    def rounded(tensor):
        step = tensor.abs().max() / 4
        return (tensor / step).round() * step

    layer, (x,) = nn.Linear(8, 8, bias=False).requires_grad_(False), rows()[0]
    custom = aq.QConfig(lambda: Coarse(torch.quint8, 64), lambda: Coarse(torch.qint8, 0))
    step = layer(x).abs().max() / 4
    want = (rounded(x) @ rounded(layer.weight).t() / step).round() * step
    assert_close(want, static(chain(layer), [(x,)], custom)(x), 60)


@pytest.mark.parametrize(
    ("activation", "weight"),
    [
        (aq.MovingAverageMinMaxObserver, aq.default_weight_observer),
        (aq.HistogramObserver, aq.MovingAveragePerChannelMinMaxObserver.with_args(dtype=torch.qint8)),
    ],
)
def test_torchs_other_observers(activation, weight):
    model, inputs = chain(fc(), nn.ReLU(), fc()), rows()
    quantized = static(model, inputs, aq.QConfig(activation.with_args(reduce_range=True), weight))
    assert set(precisions(tracks(model, quantized, inputs, 18)).values()) == {"static"}


def test_a_scripted_qconfig_can_be_used_again():
    model, inputs = chain(fc()), rows()
    want = run(static(model, inputs), inputs)
    static(model, [(x * 100,) for (x,) in inputs])
    assert_identical(want, run(static(model, inputs), inputs))


def test_prepared_module_computes_in_float():
    model, inputs = torch.jit.script(network()), images()
    tracks(model, jitquant.prepare_jit(model, {"": qconfig("static")}), inputs, 100)


def test_torchs_quantization_passes_are_not_used(monkeypatch):
    words = ("observer", "quant", "convbn", "conv_bn", "swap_functional_linear", "dedup_module_uses")
    passes = [
        name for name in dir(torch._C) if name.startswith("_jit_pass_") and any(w in name for w in words)
    ]
    assert "_jit_pass_insert_quant_dequant" in passes
    for name in passes:
        monkeypatch.delattr(torch._C, name)
    model, inputs = torch.jit.script(network()), images()
    assert kernels(static(jitquant.fuse_conv_bn_jit(model), inputs))
    assert kernels(dynamic(model))
    assert kernels(jitquant.quantize(model, inputs).module)

    # Nor does the extension link to their C++ entry points.
    binary = Path(jitquant._C.__file__).read_bytes()
    for name in ("InsertObservers", "InsertQuantDeQuant", "Finalize", "FoldConvBatchNorm", "QuantFusion"):
        assert f"_ZN5torch3jit{len(name)}{name}E".encode() not in binary


def test_calibration_may_use_keywords_grad_and_inference_mode():
    model, inputs = compiled("return self.b(self.a(x))"), rows()

    def calibrate(prepared):
        prepared(x=inputs[0][0].clone().requires_grad_())
        with torch.inference_mode():
            prepared(inputs[1][0].clone())
        prepared.forward(inputs[2][0])

    quantized = jitquant.quantize_jit(model, {"": qconfig("static")}, calibrate, [])
    assert_identical(run(static(model, inputs), inputs), run(quantized, inputs))


@MODES
def test_whole_call_in_inference_mode(mode):
    model, inputs = torch.jit.script(network()), images()
    with torch.inference_mode():
        quantized = either(mode, model, inputs)
    tracks(model, quantized, inputs)


def test_a_large_float_table_is_independent_of_its_source():
    """It is copied only when one of the two is written."""
    model = reloaded(chain(nn.Embedding(70_000, 64), nn.Linear(64, 8)))
    ids = torch.arange(5)
    quantized = jitquant.quantize_dynamic_jit(model, {"": qconfig("dynamic")})
    before = quantized(ids)
    model(ids).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert not torch.allclose(model(ids), before, atol=0.5)
    del model
    assert torch.equal(quantized(ids), before)
    assert torch.equal(reloaded(quantized)(ids), before)


def test_calibration_that_reaches_no_layer_is_still_calibration():
    def forward(self, x):
        return self.a(x) if x.size(0) > 100 else x.sin()

    model, inputs = script(forward), rows()
    with pytest.warns(UserWarning, match="never reached"):
        quantized = jitquant.quantize_jit(model, {"": qconfig("static")}, run, [inputs])
    assert_identical(run(model, inputs), run(quantized, inputs))


def test_calibration_is_not_profiled():
    """Profiling and optimizing a deep graph takes longer than all the rest of quantizing it."""
    graphs = []

    def calibrate(prepared):
        prepared(torch.randn(2, 8))
        graphs.append(str(torch.jit.last_executed_optimized_graph()))

    jitquant.quantize_jit(chain(fc(), fc()), {"": qconfig("static")}, calibrate, [])
    assert "aten::linear" in graphs[0] and "prim::profile" not in graphs[0]
