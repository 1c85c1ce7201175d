"""What the pass leaves behind: the order of nodes, attributes, class types and warnings."""

import re
import warnings

import pytest
import torch
from support import (
    assert_close,
    assert_identical,
    batches,
    bn,
    chain,
    conv,
    fc,
    images,
    kinds,
    module,
    reloaded,
    rows,
    run,
    script,
)
from torch import Tensor, nn
from torch.ao import quantization as aq
from torch.jit._recursive import wrap_cpp_module
from torch.testing import FileCheck

from passes.harness import (
    CAPTURES,
    DQ,
    OURS,
    Q_CHANNEL,
    STATIC,
    TORCHS,
    Q,
    assert_like_torch,
    capture,
    convert,
    net,
    objects,
    observers,
    prepare,
    qparams,
    sequence,
    type_groups,
)

both_schemes = pytest.mark.parametrize("per_channel", [False, True], ids=["per_tensor", "per_channel"])


def qconfig_for(per_channel):
    return aq.default_per_channel_qconfig if per_channel else aq.default_qconfig


def raw(insert, prepared, debug=False):
    """The pass's own output, before anything tidies it."""
    return wrap_cpp_module(insert(prepared._c, "forward", False, debug, STATIC))


MODELS = {
    "convs": lambda: nn.Sequential(conv(), conv()).eval(),
    "conv_bn_relu": lambda: nn.Sequential(conv(), bn(), nn.ReLU(), conv()).eval(),
    "pooled": lambda: nn.Sequential(
        conv(), nn.MaxPool2d(2), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16, 8)
    ).eval(),
    "shared_input": lambda: net("return self.a(x) + self.b(x)", a=conv(), b=conv()),
    "residual": lambda: net("y = self.a(x)\nreturn F.relu(self.b(y) + y)", a=conv(), b=conv()),
    "cat": lambda: net("return torch.cat([self.a(x), self.b(x)], 1).sigmoid()", a=conv(), b=conv()),
}


@pytest.mark.parametrize("how", CAPTURES)
@pytest.mark.parametrize("name", MODELS)
def test_ops_come_in_torchs_order(name, how):
    prepared = prepare(capture(MODELS[name](), how, images()), images())
    for debug in (True, False):
        assert sequence(convert(OURS, prepared, debug=debug)) == sequence(
            convert(TORCHS, prepared, debug=debug)
        )


@both_schemes
def test_a_conv_stands_between_dequantize_and_quantize(per_channel):
    debug = convert(OURS, prepare(chain(conv()), images(), qconfig_for(per_channel)), debug=True)
    text = str(debug.graph)
    weight = Q_CHANNEL if per_channel else Q
    FileCheck().check(Q).check_next(DQ).check(weight).check_next(DQ).check("aten::conv2d").check(
        Q
    ).check_next(DQ).check_next("return").run(text)
    FileCheck().check_count(f"{Q}(", 3 - per_channel, exactly=True).run(text)
    FileCheck().check_not("prim::CallMethod").run(text)
    FileCheck().check_not("_observer_").run(text)


def test_every_dequantize_has_one_use():
    model = torch.jit.script(net("y = self.a(x)\nreturn self.b(y) + y * y - x.sin()"))
    dequantizes = raw(OURS, prepare(model, rows())).graph.findAllNodes(DQ)
    assert len(dequantizes) >= 8
    assert all(len(node.output().uses()) == 1 for node in dequantizes)


@both_schemes
def test_submodule_graphs_are_rewritten_too(per_channel):
    prepared = prepare(chain(nn.Sequential(conv(), fc()), fc()), images(), qconfig_for(per_channel))
    ours, torchs = (objects(raw(insert, prepared)) for insert in (OURS, TORCHS))
    assert ours.keys() == torchs.keys()
    for path in ("0", "0.0", "0.1", "1"):
        found, expected = (kinds(wrap_cpp_module(tree[path])) for tree in (ours, torchs))
        assert [found[kind] for kind in (Q, Q_CHANNEL)] == [expected[kind] for kind in (Q, Q_CHANNEL)]
        assert "_observer_" not in str(ours[path]._get_method("forward").graph)


@both_schemes
def test_attributes_have_the_documented_names_and_types(per_channel):
    found = qparams(raw(OURS, prepare(chain(conv()), images(), qconfig_for(per_channel))))
    pattern = re.compile(r"0/weight[.\d]*_(scale|zero_point|axis|scalar_type)_0")
    weight = {pattern.fullmatch(name)[1]: value for name, value in found.items() if name.startswith("0/")}
    assert len(found) - len(weight) == 6  # three each for the input and the output
    assert weight.pop("scalar_type") == 12  # qint8
    if per_channel:
        assert weight.pop("axis") == 0
        assert {k: (v.dtype, v.shape) for k, v in weight.items()} == {
            "scale": (torch.float32, (4,)),
            "zero_point": (torch.int32, (4,)),
        }
    else:
        assert {k: type(v) for k, v in weight.items()} == {"scale": float, "zero_point": int}


def test_a_taken_attribute_name_gets_the_next_number():
    def build(**attributes):
        return prepare(torch.jit.script(net("return self.a(x)", **attributes)), rows())

    taken = next(
        name[1:] for name in qparams(raw(TORCHS, build())) if name.startswith("/x") and "_scale_" in name
    )
    found = qparams(raw(OURS, build(**{taken: 123.0})))
    assert found[f"/{taken}"] == 123.0
    assert 0 < found[f"/{taken[:-1]}1"] < 1


@both_schemes
def test_instances_share_a_type_but_not_values(per_channel):
    layers = [conv() for _ in range(3)]
    for i, layer in enumerate(layers):
        layer.weight.data *= 3**i
    _, debug = assert_like_torch(chain(*layers), images(), {"conv2d": 3}, qconfig_for(per_channel))
    assert ["0", "1", "2"] in type_groups(debug)
    scales = [
        torch.as_tensor(v).max()
        for name, v in qparams(debug).items()
        if re.match(r"\d/weight.*_scale_", name)
    ]
    assert len(scales) == 3
    assert scales[0] < scales[1] < scales[2]


def test_nested_instances_of_one_block():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = fc(), fc()

        def forward(self, x):
            return self.second(self.first(x).relu()) + x

    model = chain(nn.Sequential(Block(), Block()), nn.Sequential(Block(), Block()))
    _, debug = assert_like_torch(model, rows(), {"linear_relu": 4, "linear": 4, "add": 4})
    assert max(map(len, type_groups(debug))) >= 4


def test_one_class_under_different_qconfigs():
    qconfig = {"0": aq.default_qconfig, "1": aq.default_per_channel_qconfig}
    _, debug = assert_like_torch(chain(conv(), conv(), conv()), images(), {"conv2d": 2}, qconfig)
    assert kinds(debug)[Q_CHANNEL] == 1
    assert not [name for name in qparams(debug) if name.startswith("2/")]


def test_one_instance_called_twice():
    assert_like_torch(torch.jit.script(net("return self.a(self.a(x))")), rows(), {"linear": 2})


def test_a_helper_method_is_rewritten():
    def helper(self, x):
        return self.b(x) + self.a(x)

    def forward(self, x):
        return self.helper(x.sin())

    assert_like_torch(script(forward, helper), rows(), {"linear": 2, "add": 1})


def test_a_reloaded_prepared_module():
    inputs = rows()
    prepared = prepare(chain(fc(), nn.ReLU(), fc()), inputs)
    assert_identical(run(convert(TORCHS, prepared), inputs), run(convert(OURS, reloaded(prepared)), inputs))


def test_inplace_copies_no_weights():
    inputs = rows()
    prepared = prepare(chain(fc(), fc()), inputs)
    want, weight = run(raw(TORCHS, prepared), inputs), objects(prepared)["0"].getattr("weight")
    result = wrap_cpp_module(OURS(prepared._c, "forward", True, False, STATIC))
    assert not observers(result)
    assert objects(result)["0"].getattr("weight").data_ptr() == weight.data_ptr()
    assert_identical(want, run(reloaded(result), inputs))


def test_arguments_by_keyword_and_quant_type_as_an_int():
    prepared = prepare(chain(fc()), rows())
    result = OURS(module=prepared._c, method_name="forward", inplace=False, debug=False, quant_type_int=1)
    assert kinds(wrap_cpp_module(result))[Q] == 3


@pytest.mark.parametrize("name", ["_observer_0_like", "my_observer_1"])
def test_a_users_module_with_a_similar_name_is_no_observer(name):
    model, inputs = torch.jit.script(net(f"return self.a(self.{name}(x))", **{name: nn.Softsign()})), rows()
    result = convert(OURS, prepare(model, inputs), debug=True)
    assert name in objects(result)
    assert_close(run(model, inputs), run(reloaded(result), inputs))


@torch.jit.interface
class Stage(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


def test_a_call_through_an_interface_is_left_alone():
    class Outer(nn.Module):
        stage: Stage

        def __init__(self):
            super().__init__()
            self.stage, self.head = nn.Softsign(), fc()

        def forward(self, x):
            return self.head(self.stage.forward(x))

    model, inputs = torch.jit.script(Outer().eval()), rows()
    prepared = prepare(model, inputs)
    ours, torchs = convert(OURS, prepared), convert(TORCHS, prepared)
    assert kinds(ours)["quantized::linear"] == 1
    assert_identical(run(torchs, inputs), run(ours, inputs))
    assert_close(run(model, inputs), run(reloaded(ours), inputs))


@pytest.mark.warns("saw no data")
def test_a_forked_call():
    def forward(self, x):
        future = torch.jit.fork(self.a, x)
        return self.b(torch.jit.wait(future))

    model, inputs = torch.jit.script(module(forward)), rows()
    prepared = prepare(model, inputs)
    ours, torchs = convert(OURS, prepared), convert(TORCHS, prepared)
    assert kinds(ours)["quantized::linear"] >= kinds(torchs)["quantized::linear"] >= 1
    assert_close(run(model, inputs), run(reloaded(ours), inputs))


def test_an_uncalibrated_module_converts_with_a_warning_that_names_an_observer():
    prepared = prepare(chain(conv()))
    with pytest.warns(UserWarning, match="_observer_"):
        ours = convert(OURS, prepared, debug=True)
    torchs = convert(TORCHS, prepared, debug=True)
    assert sequence(ours) == sequence(torchs)
    assert_identical(qparams(torchs), qparams(ours))


@pytest.mark.parametrize("debug", [True, False])
def test_debug_warns_once_about_scalar_arithmetic(debug):
    prepared = prepare(torch.jit.script(net("return self.b((self.a(x) + 0.25) * 2.0 + 0.5)")), batches(4, 8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        raw(OURS, prepared, debug)
    assert sum("scalar" in str(warning.message).lower() for warning in caught) == debug
