"""Each class of the default quantizer's table, and its guards, filters and constraints."""

import dataclasses
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from fx_support import (
    AFFINE,
    HEALTHY_DB,
    KEY,
    SYMMETRIC,
    WEIGHT,
    Net,
    config,
    export,
    input_observers,
    int8_layers,
    nodes,
    observer_of,
    output_observer,
    quantize,
    randn,
    sqnr,
)
from torch import nn
from torchao.quantization.pt2e import MinMaxObserver, PlaceholderObserver
from torchao.quantization.pt2e import quantizer as pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from jitquant import fx
from jitquant.fx._pt2e.table import RULES

X, Y = randn(2, 4, 8, 8), randn(2, 4, 8, 8, seed=1)
INDEX = torch.tensor([1, 0])


def prepared(model, *inputs, quantizer=None):
    return fx.prepare(export(model, *inputs), quantizer or fx.Quantizer(config()))


def run_op(op, function, quantizer=None):
    """The observers on the inputs and the output of the one `op` in `function`, whose result is checked."""
    model = Net(lambda _, x, y: function(x, y))
    module = prepared(model, X, Y, quantizer=quantizer)
    (node,) = nodes(module, op)
    result = next(iter(node.users)) if isinstance(node.meta["val"], list | tuple) else node
    observers = input_observers(node), output_observer(result)
    module(X, Y)
    assert sqnr(model(X, Y).float(), convert_pt2e(module)(X, Y).float()) > 15
    return observers


def test_every_name_in_the_table_is_an_op():
    assert [name for name in RULES if not hasattr(torch.ops.aten, name)] == ["getitem"]


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        (nn.Conv1d(4, 6, 3), (2, 4, 8), 0),
        (nn.Conv2d(4, 6, 3, padding="same"), (2, 4, 8, 8), 0),
        (nn.Conv3d(4, 6, 3, padding="valid", bias=False), (2, 4, 4, 4, 4), 0),
        (nn.ConvTranspose1d(4, 6, 3), (2, 4, 8), 1),
        (nn.ConvTranspose2d(4, 6, 3), (2, 4, 8, 8), 1),
        (nn.ConvTranspose2d(4, 6, 3, groups=2), (2, 4, 8, 8), 0),
        (nn.Linear(8, 6), (32, 8), 0),
    ],
    ids=str,
)
def test_weighted(layer, shape, axis):
    x = randn(*shape)
    module = prepared(layer, x)
    (node,) = (node for node in module.graph.nodes if KEY in node.meta)
    source, weight = input_observers(node)
    assert (source.qscheme, weight.ch_axis) == (torch.per_tensor_affine, axis)
    assert output_observer(node) is not source
    module(x)
    assert sqnr(layer(x), convert_pt2e(module)(x)) > HEALTHY_DB


def test_a_bias_is_observed_if_the_config_has_a_spec_for_it():
    (node,) = nodes(prepared(nn.Linear(8, 8), X, quantizer=fx.Quantizer(config(bias=SYMMETRIC))), "linear")
    assert observer_of(node.args[2]).qscheme == torch.per_tensor_symmetric


def test_a_weight_that_is_an_activation_gets_the_activation_spec():
    (node,) = nodes(prepared(Net(lambda _, x: F.linear(x, x[0, 0])), X), "linear")
    assert observer_of(node.args[1]).qscheme == torch.per_tensor_affine


@pytest.mark.parametrize(
    ("activation", "spec", "is_fused"),
    [
        (nn.ReLU(), AFFINE, True),
        (nn.ReLU6(inplace=True), AFFINE, True),
        (nn.Hardtanh(0, 1), AFFINE, True),
        (nn.Hardtanh(-1, 1), AFFINE, False),
        (nn.ReLU(), SYMMETRIC, False),
    ],
)
@pytest.mark.parametrize("layers", [[nn.Linear(8, 8)], [nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)]], ids=len)
def test_fused(layers, activation, spec, is_fused):
    model = nn.Sequential(*layers, activation).eval()
    converted = quantize(export(model, X), fx.Quantizer(config(spec)), (X,))
    (clamp,) = nodes(converted, "relu", "hardtanh")
    assert (clamp.args[0] in nodes(converted, "linear", "conv2d")) == is_fused
    assert sqnr(model(X), converted(X)) > HEALTHY_DB


@pytest.mark.parametrize("functional", [False, True])
def test_a_batch_norm_that_is_still_there_joins_the_chain(functional):
    program = export(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()).eval(), X)
    module = fx.Quantizer().annotate((program.run_decompositions({}) if functional else program).module())
    observed = [node for node in module.graph.nodes if KEY in node.meta and node.meta[KEY].output_qspec]
    assert observed == nodes(module, "relu")


def test_a_layer_with_a_second_user_is_not_fused():
    module = prepared(Net(lambda net, x: (h := net.a(x)).relu() + h), X)
    assert output_observer(nodes(module, "linear")[0])


UNARY = "abs ceil floor exp erf sin cos tanh sigmoid hardsigmoid hardswish silu gelu elu leaky_relu"
OWN = {op: lambda x, y, op=op: getattr(torch.ops.aten, op)(x) for op in UNARY.split()} | {
    "log": lambda x, y: (x.abs() + 1).log(),
    "rsqrt": lambda x, y: (x.abs() + 1).rsqrt(),
    "softmax": lambda x, y: x.softmax(1),
    "sum": lambda x, y: x.sum(1),
    "cumsum": lambda x, y: x.cumsum(1),
    "pow": lambda x, y: x**2,
    "neg": lambda x, y: -x,
}
BINARY = {op: getattr(torch, op) for op in ("add", "sub", "mul", "matmul", "minimum", "maximum")} | {
    "mm": lambda x, y: torch.mm(x[0, 0], y[0, 0]),
    "bmm": lambda x, y: torch.bmm(x[0], y[0]),
}


@pytest.mark.parametrize("op", OWN | BINARY)
def test_own_qparams(op):
    inputs, output = run_op(op, (OWN | BINARY)[op])
    assert output is not None
    assert len({*inputs, output}) == (3 if op in BINARY else 2)


SHARING = {
    "view": lambda x, y: x.view(2, -1),
    "reshape": lambda x, y: x.reshape(2, -1),
    "squeeze": lambda x, y: x[:1].squeeze(0),
    "unsqueeze": lambda x, y: x.unsqueeze(0),
    "expand": lambda x, y: x.expand(3, *x.shape),
    "repeat": lambda x, y: x.repeat(2, 1, 1, 1),
    "tile": lambda x, y: x.tile(2),
    "select": lambda x, y: x[1],
    "slice": lambda x, y: x[1:],
    "split": lambda x, y: x.split(1)[0],
    "chunk": lambda x, y: x.chunk(2)[0],
    "unbind": lambda x, y: x.unbind()[0],
    "transpose": lambda x, y: x.transpose(0, 1),
    "flip": lambda x, y: x.flip(0),
    "pad": lambda x, y: F.pad(x, (1, 1), value=6.0),
    "gather": lambda x, y: x.gather(0, INDEX.view(2, 1, 1, 1)),
    "index": lambda x, y: x[INDEX],
    "upsample_nearest2d": lambda x, y: F.interpolate(x, scale_factor=2),
    "upsample_bilinear2d": lambda x, y: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "amax": lambda x, y: x.amax(1),
    "amin": lambda x, y: x.amin(1),
    "clamp": lambda x, y: x.clamp(-1, 1),
}
INHERITING = {
    "relu": F.relu,
    "hardtanh": F.hardtanh,
    "max_pool2d": lambda x: F.max_pool2d(x, 2),
    "max_pool2d_with_indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 4),
    "mean": lambda x: x.mean(1),
    "permute": lambda x: x.permute(3, 2, 1, 0),
    "flatten": torch.flatten,
    "clone": torch.clone,
    "dropout": lambda x: F.dropout(x, training=False),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
}
GROUPS = {
    "cat": lambda x, y: torch.cat([x, y, x]),
    "stack": lambda x, y: torch.stack([x, y]),
    "where": lambda x, y: torch.where(torch.arange(8) > 3, x, y),
    "index_put": lambda x, y: x.index_put((INDEX[:1],), y[:1]),
}


@pytest.mark.parametrize("op", SHARING)
def test_the_output_shares_the_inputs_qparams(op):
    inputs, output = run_op(op, SHARING[op])
    assert inputs == [output]


def test_neg_shares_where_the_range_is_symmetric():
    inputs, output = run_op("neg", OWN["neg"], fx.Quantizer(config(SYMMETRIC)))
    assert inputs == [output]


@pytest.mark.parametrize("op", INHERITING)
def test_inherit(op):
    function = INHERITING[op]
    mixed = fx.Quantizer(pt2e.QuantizationConfig(AFFINE, SYMMETRIC, WEIGHT, None))
    module = prepared(Net(lambda _, x, y: (function(x.tanh()), function(y))), X, Y, quantizer=mixed)
    results = [node.args[0] for node in module.graph.output_node().all_input_nodes]
    for node, result, spec in zip(nodes(module, op), results, (SYMMETRIC, AFFINE), strict=True):
        assert input_observers(node) == [output_observer(result)]
        assert output_observer(result).qscheme == spec.qscheme


def test_getitem_of_an_op_in_float_stays_in_float():
    module = prepared(Net(lambda _, x: x.sort()[0]), X)
    assert KEY not in nodes(module, "getitem")[0].meta


@pytest.mark.parametrize("op", GROUPS)
def test_shared_group(op):
    inputs, output = run_op(op, GROUPS[op])
    assert inputs == [output, output]


def test_a_copy_follows_its_source():
    module = prepared(Net(lambda net, x: net.last.copy_(x.tanh()) + 1, last=torch.zeros_like(X)), X)
    (copy,) = nodes(module, "copy_")
    assert copy.args[0].op == "get_attr"
    assert input_observers(copy) == [output_observer(nodes(module, "tanh")[0])]


@pytest.mark.parametrize("seed", range(12))
def test_tangled_groups_get_one_set_of_qparams_each(seed):
    def function(_, *values):
        rng, values = random.Random(seed), list(values)
        for _ in range(8):
            picked = rng.sample(values, 3)
            values.append(rng.choice([torch.cat(picked)[:2], picked[0].relu(), picked[1] + picked[2]]))
        return values[4:]

    module = prepared(Net(function), *(randn(2, 8, seed=i) for i in range(4)))
    for node in nodes(module, "cat", "slice", "relu"):
        assert set(input_observers(node)) == {output_observer(node)}


@pytest.mark.parametrize("op", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_comparisons(op):
    (node,) = nodes(prepared(Net(lambda _, x, y: getattr(torch, op)(x, y)), X, Y), op)
    first, second = input_observers(node)
    assert first is second and next(iter(node.users)).op == "output"


FACTORIES = {
    "full": lambda x, y: x + torch.full((8,), 0.7),
    "zeros": lambda x, y: x + torch.zeros(8),
    "ones": lambda x, y: x + torch.ones(8),
    "fill": lambda x, y: x + torch.fill(y, -0.7),
    "scalar_tensor": lambda x, y: x + torch.scalar_tensor(0.7),
}


@pytest.mark.parametrize("op", FACTORIES)
def test_factories_are_observed_at_the_output_only(op):
    inputs, output = run_op(op, FACTORIES[op])
    assert not inputs and output is not None


def test_only_float32_is_annotated():
    module = prepared(Net(lambda net, x, i: (net.a(x) + x, i + i)).double(), X.double(), INDEX)
    assert not any(map(observer_of, module.graph.nodes))


@pytest.mark.parametrize(("scalar", "is_annotated"), [(3e15, True), (4e15, False), (-4e15, False)])
def test_a_scalar_too_large_for_a_histogram(scalar, is_annotated):
    module = prepared(Net(lambda _, x: x * scalar), X)
    assert (KEY in nodes(module, "mul")[0].meta) == is_annotated


class FirstLinearSymmetric(pt2e.Quantizer):
    def annotate(self, model):
        node = nodes(model, "linear")[0]
        node.meta[KEY] = pt2e.QuantizationAnnotation({node.args[0]: SYMMETRIC}, SYMMETRIC, _annotated=True)
        return model

    def validate(self, model):
        pass


def test_nodes_already_annotated_are_kept():
    both = pt2e.ComposableQuantizer([FirstLinearSymmetric(), fx.Quantizer()])
    first, second = nodes(prepared(Net(lambda net, x: net.b(net.a(x).relu())), X, quantizer=both), "linear")
    assert output_observer(first).qscheme == torch.per_tensor_symmetric and len(input_observers(first)) == 1
    assert output_observer(second).qscheme == torch.per_tensor_affine


class Head(nn.Linear):
    pass


def three_layers():
    parts = {"block": nn.Sequential(nn.Linear(8, 8), nn.Tanh()), "block2": Head(8, 8)}
    return Net(lambda net, x: net.block2(net.block(net.a(x))), **parts)


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ([], [True, True, True]),
        (["block"], [True, False, True]),
        ("block.0", [True, False, True]),
        ([Head], [True, True, False]),
        ([nn.Sequential, "a"], [False, False, True]),
        ([nn.Linear], [False, False, False]),
        ([lambda node: node.name == "linear"], [False, True, True]),
    ],
)
def test_skip(skip, expected):
    converted = quantize(export(three_layers(), X), fx.Quantizer(config(), skip=skip), (X,))
    assert int8_layers(converted) == expected


def test_a_skipped_activation_is_not_fused():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    module = prepared(model, X, quantizer=fx.Quantizer(skip=[nn.ReLU]))
    assert output_observer(nodes(module, "linear")[0]) and KEY not in nodes(module, "relu")[0].meta


def test_a_skip_that_matches_nothing_is_reported():
    with pytest.raises(ValueError, match="'blok'"):
        prepared(three_layers(), X, quantizer=fx.Quantizer(skip=["blok"]))
    with pytest.warns(UserWarning, match="LSTM"):
        prepared(three_layers(), X, quantizer=fx.Quantizer(skip=[nn.LSTM]))


class SpelledOutNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(8))

    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weight


@pytest.mark.parametrize(
    "norm",
    [nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.RMSNorm(8), SpelledOutNorm()],
    ids=type,
)
def test_the_weights_of_a_norm_stay_in_float(norm):
    module = prepared(nn.Sequential(nn.Tanh(), norm, nn.Tanh()).eval(), X)
    users = [user for node in module.graph.find_nodes(op="get_attr") for user in node.users]
    assert users and not any(map(observer_of, users))


def test_a_dynamic_config_quantizes_the_layers_only():
    dynamic = dataclasses.replace(AFFINE, observer_or_fake_quant_ctr=PlaceholderObserver, is_dynamic=True)
    model = three_layers()
    quantizer = fx.Quantizer(pt2e.QuantizationConfig(dynamic, None, WEIGHT, None))
    converted = quantize(export(model, X), quantizer, (X,))
    assert len(nodes(converted, "choose_qparams")) == 3
    assert sqnr(model(Y * 10), converted(Y * 10)) > HEALTHY_DB


def test_it_works_under_stock_prepare():
    model = three_layers()
    module = prepare_pt2e(export(model, X).module(), fx.Quantizer())
    module(X)
    converted = convert_pt2e(module)
    assert int8_layers(converted) == [True] * 3 and sqnr(model(X), converted(X)) > HEALTHY_DB


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant_range": {torch.int8: (-127, 127)}}, "config.input_activation breaks quant_range"),
        ({"config": config(SYMMETRIC), "min_scale": 2**-12}, "config.input_activation breaks min_scale"),
        ({"fixed_qparams": {"tanh": (1 / 128, 128)}}, r"breaks fixed_qparams\['tanh'\]: zero point"),
        ({"config": config(SYMMETRIC), "fixed_qparams": {"sigmoid": (1 / 256, -127)}}, "symmetric"),
        ({"fixed_qparams": {"tan h": (1.0, 0)}}, "names of quantized ops"),
        ({"fixed_qparams": {"tanh": (0.0, 0)}}, "positive scale"),
    ],
)
def test_a_broken_constraint_is_reported_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        fx.Quantizer(**options)


def test_constraints_that_are_met_hold_in_the_result():
    observer = MinMaxObserver.with_args(eps=0.01)
    spec = dataclasses.replace(SYMMETRIC, observer_or_fake_quant_ctr=observer)
    quantizer = fx.Quantizer(
        config(spec, spec),
        quant_range={torch.int8: (-127, 127)},
        min_scale=0.01,
        fixed_qparams={"tanh": (1 / 64, 0)},
    )
    model = Net(lambda net, x: net.a(x).tanh() * torch.full((8,), 0.002))
    converted = quantize(export(model, X), quantizer, (X,))
    (after_tanh,) = nodes(converted, "tanh")[0].users
    assert after_tanh.args[1:3] == (1 / 64, 0)
    assert min(node.args[1] for node in nodes(converted, "dequantize_per_tensor")) > 0.00999


def test_the_annotations_of_another_quantizer_are_held_to_the_constraints():
    module = FirstLinearSymmetric().annotate(export(three_layers(), X).module())
    with pytest.raises(ValueError, match="node 'linear' breaks fixed_qparams"):
        fx.Quantizer(fixed_qparams={"linear": (0.1, 0)}).validate(module)


@pytest.mark.parametrize(
    "options", [{"config": "int8"}, {"skip": [3]}, {"skip": nn.ReLU()}, {"quant_range": (0, 1)}]
)
def test_arguments_of_the_wrong_type(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        fx.Quantizer(**options)


def test_new_attributes_get_unused_names_and_new_nodes_keep_the_stack_trace():
    model = Net(lambda net, x: F.linear(x, net.a.weight * 2) + net.linear_weight, linear_weight=randn(8))
    module = prepared(model, X)
    torch.testing.assert_close(module(X), model(X))
    folded = nodes(module, "linear")[0].args[1].args[0]
    assert folded.target == "linear_weight_1"
    for node in itertools.chain([folded], nodes(module, "linear")[0].users):
        assert "in forward" in node.meta["stack_trace"]


def test_new_attributes_get_the_modules_device():
    model = Net(lambda net, x: net.norm(net.conv(x)), conv=nn.Conv2d(4, 4, 1), norm=nn.BatchNorm2d(4))
    module = prepared(model.to("meta"), X.to("meta"))
    assert not nodes(module, "batch_norm")
    assert {tensor.device.type for tensor in [*module.parameters(), *module.buffers()]} == {"meta"}
