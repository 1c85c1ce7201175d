"""Dynamic int8 and float16 quantization, and the weight observers that the pass runs by itself."""

import pytest
import torch
from support import batches, chain, conv, fc, images, kinds, rows, with_each
from torch import nn
from torch.ao import quantization as aq

from passes.harness import (
    CAPTURES,
    CHOOSE,
    DQ,
    DYNAMIC,
    FP16,
    OURS,
    Q_CHANNEL,
    Q,
    assert_like_torch,
    assert_right,
    capture,
    convert,
    net,
    prepare,
    qparams,
    sequence,
)

both_captures = pytest.mark.parametrize("how", CAPTURES)
QCONFIGS = {
    "per_tensor": (aq.default_dynamic_qconfig, "linear_dynamic"),
    "per_channel": (aq.per_channel_dynamic_qconfig, "linear_dynamic"),
    "float16": (aq.float16_dynamic_qconfig, "linear_dynamic_fp16"),
}
BODIES = {
    "one_layer": ("return self.a(x)", 1),
    "two_layers": ("return self.b(self.a(x))", 2),
    "shared_input": ("return self.a(x) - self.b(x)", 2),
    "input_has_a_float_user": ("return self.a(x) - x.sin()", 1),
    "called_twice": ("return self.a(self.a(x).tanh())", 2),
    "shape_ops_between": ("return self.b(self.a(x).view(2, 8, 8).transpose(1, 2))", 2),
    "add_and_cat_between": ("y = self.a(x)\nreturn self.b(torch.cat([y + y, y * y]))", 2),
    "functional": ("return F.linear(x, self.w)", 1),
    "transposed_weight": ("return F.linear(x, self.w.t())", 1),
    "computed_weight": ("return F.linear(x, (self.w * 2.0).sin())", 1),
}


def check(model, inputs, expected, qconfig=None):
    return assert_like_torch(model, inputs, expected, qconfig, DYNAMIC)


@both_captures
@pytest.mark.parametrize("scheme", QCONFIGS)
@pytest.mark.parametrize("name", BODIES)
@pytest.mark.may_warn("fills all 8 bits")
def test_linear(how, scheme, name):
    (body, count), (qconfig, kernel), inputs = BODIES[name], QCONFIGS[scheme], rows()
    model = net(body, **({"w": nn.Parameter(torch.randn(8, 8))} if "self.w" in body else {}))
    check(capture(model, how, inputs), inputs, {kernel: count}, qconfig)


@both_captures
@pytest.mark.parametrize("scheme", QCONFIGS)
def test_relu_and_three_dimensions(how, scheme):
    qconfig, kernel = QCONFIGS[scheme]
    inputs = batches(3, 5, 8)
    model = nn.Sequential(fc(), nn.ReLU(), nn.Linear(8, 4, bias=False)).eval()
    check(capture(model, how, inputs), inputs, {kernel: 2}, qconfig)


@pytest.mark.parametrize("scheme", QCONFIGS)
def test_branch(scheme):
    qconfig, kernel = QCONFIGS[scheme]
    model = torch.jit.script(net("return self.a(x) if flag else self.b(x)", "x, flag: bool"))
    check(model, with_each(rows(), True, False), {kernel: 2}, qconfig)


def test_int8_float16_and_float_layers_of_one_class():
    qconfig = {"0": aq.default_dynamic_qconfig, "1": aq.float16_dynamic_qconfig}
    check(chain(fc(), fc(), fc()), rows(), {"linear_dynamic": 1, "linear_dynamic_fp16": 1}, qconfig)


def debug_graph(model, qconfig=None):
    return convert(OURS, prepare(model, qconfig=qconfig, quant_type=DYNAMIC), DYNAMIC, debug=True)


@pytest.mark.parametrize("per_channel", [False, True])
def test_each_layer_gets_a_triple_and_a_quantized_weight(per_channel):
    qconfig = aq.per_channel_dynamic_qconfig if per_channel else None
    debug = debug_graph(chain(fc(), fc()), qconfig)
    assert sequence(debug) == [CHOOSE, Q, DQ, Q_CHANNEL if per_channel else Q, DQ, "aten::linear"] * 2
    for node in debug.graph.findAllNodes(CHOOSE):
        assert node.inputsAt(1).toIValue() is True  # reduce_range
    # Only weights have a stored scale. Activations store just their dtype.
    assert sorted(name.split("/")[0] for name in qparams(debug) if "_scale_" in name) == ["0", "1"]


def test_each_user_of_a_value_has_its_own_triple():
    debug = debug_graph(torch.jit.script(net("return self.a(x) - self.b(x)")))
    assert kinds(debug)[CHOOSE] == 2
    for node in debug.graph.findAllNodes(CHOOSE):
        assert [len(value.uses()) for value in node.outputs()] == [1, 1]


def test_no_triple_stands_before_an_op_without_a_dynamic_kernel():
    model = chain(conv(), nn.ReLU(), fc())
    found = sequence(debug_graph(model))
    assert found.count(CHOOSE) == 1
    assert found.index("aten::conv2d") < found.index(CHOOSE)
    assert_like_torch(model, images(), {"linear_dynamic": 1}, None, DYNAMIC)


def test_float16_touches_only_the_weight():
    assert sequence(debug_graph(chain(fc()), aq.float16_dynamic_qconfig)) == [FP16, "aten::linear"]


@pytest.mark.parametrize(
    "qconfig", [aq.default_dynamic_qconfig, aq.per_channel_dynamic_qconfig], ids=["per_tensor", "per_channel"]
)
def test_each_instance_gets_the_qparams_of_its_own_weight(qconfig):
    layers = [fc() for _ in range(3)]
    for i, layer in enumerate(layers):
        layer.weight.data *= 10**i
    found = qparams(debug_graph(chain(layers[0], nn.Sequential(*layers[1:])), qconfig))
    for path, layer in zip(("0", "1.0", "1.1"), layers, strict=True):
        observer = qconfig.weight()
        observer(layer.weight)
        (scale,) = (
            value for name, value in found.items() if name.startswith(f"{path}/") and "_scale_" in name
        )
        assert torch.equal(torch.as_tensor(scale).flatten(), observer.calculate_qparams()[0])


def test_weight_is_observed_after_the_ops_that_compute_it():
    weight = torch.randn(8, 8)
    debug = debug_graph(torch.jit.script(net("return F.linear(x, self.w * 50.0)", w=weight)))
    observer = aq.default_dynamic_qconfig.weight()
    observer(weight * 50)
    (scale,) = (value for name, value in qparams(debug).items() if "_scale_" in name)
    assert scale == observer.calculate_qparams()[0].item()


def test_weight_passed_to_another_method():
    inner = net("return F.linear(x, w)", "x, w")
    model = net("return self.inner(x, self.w)", inner=inner, w=nn.Parameter(torch.randn(8, 8)))
    assert_right(torch.jit.script(model), rows(), {}, None, DYNAMIC)
