"""No convolution reaches oneDNN in a form that its AMX kernels get wrong. Any CPU can check the routing."""

import random
from dataclasses import replace

import pytest
import torch
from passes import harness
from support import assert_close, assert_identical, chain, conv, engine, reloaded, run, saved
from test_ondevice import Device, quantize
from torch import nn
from torch.ao import quantization as aq

import jitquant
import jitquant.ondevice
from pipeline.amx import Geometry, draw, kernel_calls
from pipeline.tools import ENGINES, layers, precisions, static, tuned

pytestmark = [pytest.mark.usefixtures("untimed"), pytest.mark.filterwarnings("ignore::UserWarning")]


def on_device(model, inputs):
    device = Device(jitquant.ondevice.prepare(model, mode="static"), "zip")
    quantize(device, inputs)
    return device.quantized_forward


def by_the_pass(qconfig):
    return lambda model, inputs: reloaded(
        harness.convert(harness.OURS, harness.prepare(model, inputs, qconfig))
    )


FLOWS = {
    "quantize": lambda model, inputs: reloaded(tuned(model, inputs, mode="static")),
    "dropin": lambda model, inputs: reloaded(static(model, inputs)),
    "pass": by_the_pass(aq.default_qconfig),
    "pass per channel": by_the_pass(aq.default_per_channel_qconfig),
    "device": on_device,
}

# Each of these is wrong, or raises, on Emerald Rapids when it is called directly.
WRONG = {
    "one column": Geometry(64, 64, (3, 3), (16, 2), (2, 2), (1, 1), has_zero_point=False),
    "short axis": Geometry(64, 64, (3, 1), (3, 61), (3, 1), (1, 0)),
    "groups": Geometry(2, 40, (3, 3), (21, 21), padding=(1, 1), groups=4),
    "no padding in width": Geometry(8, 40, (3, 1), (61, 61), (2, 1), (1, 0), batch=2),
    "dilated padding": Geometry(24, 12, (3, 3), (9, 130), padding=(2, 2), dilation=(2, 2)),
    "joined taps": Geometry(16, 16, (16,), (39,), (3,)),
    "dilation with a stride": Geometry(
        24, 48, (1, 3), (174, 12), (2, 1), (0, 4), (1, 4), has_zero_point=False
    ),
    "repacking": Geometry(104, 104, (1, 1), (24, 1), groups=3, has_zero_point=False, batch=2),
    "one plane": Geometry(5, 5, (3, 3, 3), (1, 73, 6), (2, 2, 2), (1, 1, 1), has_zero_point=False, batch=3),
    "skipped planes": Geometry(17, 8, (2, 3, 3), (104, 24, 5), (3, 4, 1), (1, 0, 0), has_zero_point=False),
}
NEED_FBGEMM = {"groups", "joined taps", "dilation with a stride", "repacking", "skipped planes"}


def quantized_for(geometry, flow):
    """Calibration sees a larger input too, so no decision can rest on the size."""
    model, inputs = chain(geometry.layer(), nn.ReLU()), [(geometry.larger().input(),), (geometry.input(),)]
    return model, FLOWS[flow](model, inputs), inputs


def assert_right_and_routed(geometry, flow):
    model, quantized, inputs = quantized_for(geometry, flow)
    for (x,) in inputs:
        calls = kernel_calls(quantized, x)
        assert len(calls.onednn + calls.fbgemm) == 1
        for call in calls.onednn:  # the pass keeps torch's graph around a plain convolution
            assert call.faults() <= ({"short axis"} if flow.startswith("pass") and call.is_plain() else set())
    want, got = ([call(x).flatten() for (x,) in inputs] for call in (model, quantized))
    assert (torch.cat(want) - torch.cat(got)).abs().max() < 0.06 * torch.cat(want).max() + 0.02


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("fault", WRONG)
def test_each_fault_in_each_flow(fault, flow):
    assert fault in WRONG[fault].faults()
    assert_right_and_routed(WRONG[fault], flow)


@pytest.mark.parametrize("fault", WRONG)
def test_random_geometries(fault):
    rng = random.Random(fault)
    for flow in [*FLOWS, "quantize", "dropin", "dropin"]:
        while fault not in (geometry := draw(rng)).faults():
            pass
        print(geometry, flow)  # pytest shows it if the test fails
        assert_right_and_routed(geometry, flow)


@pytest.mark.parametrize("maker", ["fbgemm", "qnnpack"])
@pytest.mark.parametrize("fault", [fault for fault in WRONG if len(WRONG[fault].window) < 3])
def test_a_file_made_under_another_engine_has_the_detours(fault, maker):
    with engine(maker):
        model, quantized, inputs = quantized_for(WRONG[fault], "dropin")
        assert_close(run(model, inputs), run(quantized, inputs), 25)
        file = saved(quantized)
    loaded = torch.jit.load(file)
    assert not any(call.faults() for call in kernel_calls(loaded, *inputs[1]).onednn)
    assert_close(run(model, inputs), run(loaded, inputs), 25)


@pytest.mark.parametrize("flow", ["quantize", "dropin", "pass", "device"])
@pytest.mark.parametrize("fault", WRONG)
def test_the_onednn_engine_pads_or_stays_in_float(fault, flow):
    with engine("onednn"):
        if fault not in NEED_FBGEMM:
            return assert_right_and_routed(WRONG[fault], flow)
        if flow == "device":  # it has nothing to quantize
            found = jitquant.explain(jitquant.ondevice.prepare(chain(WRONG[fault].layer()), mode="static"))
            assert [layer.precision for layer in found] == ["float"]
            return None
        model, quantized, inputs = quantized_for(WRONG[fault], flow)
        assert not kernel_calls(quantized, *inputs[1]).onednn
        assert_close(run(model, inputs), run(quantized, inputs), 25)
        assert flow == "pass" or "AMX" in layers(quantized)["0"].reason


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("name", ["x86", "onednn"])
def test_a_window_of_one_plane_is_given_only_its_planes(name, flow):
    with engine(name):
        assert_right_and_routed(Geometry(32, 16, (1, 2, 2), (131, 4, 8), (2, 1, 2), batch=2), flow)


@pytest.mark.parametrize("name", ["x86", "onednn"])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_narrow_image_after_calibration_on_a_wide_one(channels, name):
    model, image = chain(nn.Conv2d(channels, 4, 3, 2)), torch.randn(1, channels, 97, 101)
    with engine(name):
        calls = kernel_calls(reloaded(tuned(model, [image])), torch.randn(1, channels, 97 * 101, 3))
    assert [call.size for call in calls.onednn] == [(97 * 101, 5)]


@pytest.mark.parametrize("flow", FLOWS)
def test_the_layers_of_a_resnet_reach_onednn_as_they_are(flow):
    geometries = [
        Geometry(3, 64, (7, 7), (32, 32), (2, 2), (3, 3)),
        Geometry(64, 64, (3, 3), (16, 16), (1, 1), (1, 1), has_zero_point=False),
        Geometry(64, 128, (3, 3), (16, 16), (2, 2), (1, 1), has_zero_point=False),
        Geometry(128, 64, (1, 1), (8, 8), (2, 2), (0, 0), has_zero_point=False),
    ]
    model = chain(*(part for geometry in geometries for part in (geometry.layer(), nn.ReLU())))
    inputs = [(geometries[0].input(),)]
    calls = kernel_calls(FLOWS[flow](model, inputs), *inputs[0])
    assert calls.onednn == [replace(geometry, dilation=(1, 1)) for geometry in geometries]


@pytest.mark.parametrize("name", ENGINES)
def test_the_zero_point_of_one_channel_changes_no_weight(name):
    model, inputs = chain(WRONG["groups"].layer()), [(WRONG["groups"].input(),)]
    result = jitquant.quantize(model, inputs, mode="static", min_sqnr=None)
    want = result.qdq_module()(*inputs[0])
    with engine(name):
        if name == "onednn":
            with pytest.raises(RuntimeError, match="symmetric"):
                reloaded(result.module)
        else:
            assert_close(want, reloaded(result.module)(*inputs[0]), 50)


@pytest.mark.parametrize("flow", ["quantize", "pass"])
def test_an_input_that_is_too_small_for_the_window_is_not_padded_to_fit(flow):
    _, quantized, _ = quantized_for(Geometry(8, 8, (5, 5), (9, 9), (2, 2), (1, 1)), flow)
    with pytest.raises(RuntimeError, match="Kernel size"):
        quantized(torch.randn(1, 8, 9, 2))


@pytest.mark.parametrize("channels", [1, 4])
def test_a_cropped_result_suits_the_kernels_after_it(channels):
    model = chain(nn.Conv2d(4, channels, 3, 2, 1), nn.AvgPool2d(3, 1, 1), nn.Upsample(scale_factor=2.0))
    inputs = [
        (torch.randn(batch, 4, *size),) for size in ((9, 9), (3, 9), (9, 2), (1, 1)) for batch in (1, 2)
    ]
    quantized = reloaded(static(model, inputs))
    inputs += [(torch.randn(0, 4, 2, 2),)]
    for (x,) in inputs:
        torch.testing.assert_close(quantized(x), model(x), rtol=0, atol=0.04)


def test_the_pass_sends_a_weight_that_is_computed_at_run_time_to_fbgemm():
    model = torch.jit.script(
        harness.net(
            "return F.conv2d(self.a(x), self.w * x.mean().cos(), groups=2)",
            a=conv(),
            w=torch.randn(80, 2, 3, 3),
        )
    )
    inputs = [(torch.randn(2, 4, 12, 12),)]
    quantized = FLOWS["pass"](model, inputs)
    assert not any(call.faults() for call in kernel_calls(quantized, *inputs[0]).onednn)
    assert_close(run(model, inputs), run(quantized, inputs), 20)


@pytest.mark.parametrize(
    ("length", "has_zero_point", "padding"), [(2000, True, 0), (2000, False, 3), (40, True, 3)]
)
def test_a_long_line_with_a_zero_point_is_padded_before_the_kernel(length, has_zero_point, padding):
    """With AMX, oneDNN's own padding would take longer than float, and megabytes for each new length."""
    geometry = Geometry(80, 80, (7,), (length,), padding=(3,), has_zero_point=has_zero_point)
    model, inputs = chain(geometry.layer()), [(geometry.input(),)]
    quantized = reloaded(tuned(model, inputs))
    assert precisions(quantized) == {"0": "static"}
    assert [call.padding for call in kernel_calls(quantized, *inputs[0]).onednn] == [(padding,)]
    (x,) = inputs[0]
    others = [(x,), (x[0],), (x[:0],), (x[..., :1],)]
    assert_close(run(model, others), run(quantized, others), 25)
    assert_identical(quantized(x), quantized(x.mT.contiguous().mT))


def test_a_long_narrow_line_does_not_reach_onednn():
    """With AMX it would take two or three times as long as float."""
    geometry = Geometry(32, 32, (7,), (2000,), padding=(3,))
    model, inputs = chain(geometry.layer()), [(geometry.input(),)]
    quantized = FLOWS["quantize"](model, inputs)
    assert precisions(quantized) == {"0": "static"}
    assert not kernel_calls(quantized, *inputs[0]).onednn
    assert_close(run(model, inputs), run(quantized, inputs), 25)
