"""Every op that torch's static pipeline has a kernel for."""

from contextlib import nullcontext

import pytest
import torch
from support import (
    assert_close,
    batches,
    bn,
    conv,
    engine,
    fc,
    images,
    module,
    reloaded,
    rows,
    run,
    with_each,
)
from torch import nn
from torch.ao import quantization as aq

from passes.harness import (
    CAPTURES,
    OURS,
    assert_has,
    assert_like_torch,
    assert_right,
    capture,
    convert,
    net,
    prepare,
)

both_captures = pytest.mark.parametrize("how", CAPTURES)

RELUS = {
    "module": ("self.act({})", False),
    "module_inplace": ("self.act({})", True),
    "function": ("F.relu({})", False),
    "function_inplace": ("F.relu({}, True)", False),
}
CONVS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


def maps(rank):
    return batches(2, 4, *[6] * rank)


def check(how, model, inputs, expected, **options):
    assert_like_torch(capture(model, how, inputs), inputs, expected, **options)


def with_relu(relu, expression, arguments="x", setup="", **layers):
    form, inplace = RELUS[relu]
    return net(f"{setup}\nreturn {form.format(expression)}", arguments, act=nn.ReLU(inplace), **layers)


@both_captures
@pytest.mark.parametrize("shape", [(16, 8), (4, 5, 8)], ids=["2d", "3d"])
@pytest.mark.parametrize("bias", [True, False])
def test_linear(how, shape, bias):
    check(how, net("return self.a(x)", a=nn.Linear(8, 6, bias)), batches(*shape), {"linear": 1})


@both_captures
def test_functional_linear(how):
    model = net("return F.linear(x, self.w, self.c)", w=nn.Parameter(torch.randn(6, 8)), c=torch.randn(6))
    check(how, model, rows(), {"linear": 1})


@both_captures
@pytest.mark.parametrize("relu", RELUS)
def test_linear_relu(how, relu):
    check(how, with_relu(relu, "self.a(x)"), rows(), {"linear_relu": 1})


@both_captures
@pytest.mark.parametrize("rank", CONVS)
@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2, "padding": 1, "groups": 2, "bias": False}, {"dilation": 2}],
    ids=["plain", "grouped", "dilated"],
)
def test_conv(how, rank, options):
    model = net("return self.a(x)", a=CONVS[rank](4, 6, 3, **options))
    check(how, model, maps(rank), {f"conv{rank}d": 1})


@both_captures
@pytest.mark.parametrize("rank", CONVS)
@pytest.mark.parametrize("relu", ["module_inplace", "function"])
def test_conv_relu(how, rank, relu):
    check(how, with_relu(relu, "self.a(x)", a=CONVS[rank](4, 6, 3)), maps(rank), {f"conv{rank}d_relu": 1})


@both_captures
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(("name", "channels"), [("x86", 4), ("fbgemm", 6), ("qnnpack", 6)])
def test_conv_transpose(how, rank, name, channels):
    # On a CPU with VNNI, the x86 engine's kernel is wrong unless the channel counts in and out are equal.
    layer = getattr(nn, f"ConvTranspose{rank}d")(4, channels, 3, stride=2)
    with (
        engine(name),
        nullcontext() if channels == 4 else pytest.warns(UserWarning, match="loaded under the x86"),
    ):
        check(how, net("return self.a(x)", a=layer), maps(rank), {f"conv_transpose{rank}d": 1})


def test_conv_transpose_that_vnni_gets_wrong_stays_in_float_on_any_cpu():
    model = net("return self.b(self.a(x))", a=nn.Linear(6, 6), b=nn.ConvTranspose2d(4, 6, 3, stride=2))
    with engine("x86"):
        assert_right(torch.jit.script(model), maps(2), {"linear": 1})


@both_captures
def test_conv_transpose3d_has_no_kernel_in_torchs_finalize(how):
    model = net("return self.b(self.a(x))", a=nn.Linear(6, 6), b=nn.ConvTranspose3d(4, 4, 2))
    assert_right(capture(model, how, maps(3)), maps(3), {"linear": 1})


@both_captures
@pytest.mark.parametrize("rank", [2, 3])
def test_conv_batch_norm_relu(how, rank):
    model = nn.Sequential(CONVS[rank](4, 4, 3), bn(NORMS[rank]), nn.ReLU()).eval()
    check(how, model, maps(rank), {f"conv{rank}d_relu": 1, "batch_norm": 0})


QCONFIGS = {
    "per_channel": aq.default_per_channel_qconfig,
    "histogram": aq.get_default_qconfig("x86"),
    "qnnpack": aq.get_default_qconfig("qnnpack"),
    "symmetric_activations": aq.QConfig(
        aq.MinMaxObserver.with_args(qscheme=torch.per_tensor_symmetric, reduce_range=False),
        aq.MinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_tensor_symmetric, reduce_range=True),
    ),
    "affine_weights": aq.QConfig(
        aq.default_observer, aq.PerChannelMinMaxObserver.with_args(dtype=torch.qint8)
    ),
    "moving_average": aq.QConfig(
        aq.MovingAverageMinMaxObserver.with_args(reduce_range=True), aq.default_weight_observer
    ),
}


@both_captures
@pytest.mark.parametrize("name", QCONFIGS)
def test_observers(how, name):
    model = nn.Sequential(conv(), nn.ReLU(), fc()).eval()
    # qnnpack's qconfig uses all 8 bits on both sides, which can saturate on x86.
    floor = 10 if name == "qnnpack" else 18
    check(how, model, images(), {"conv2d_relu": 1, "linear": 1}, qconfig=QCONFIGS[name], min_sqnr=floor)


@both_captures
@pytest.mark.parametrize("relu", [None, *RELUS])
@pytest.mark.parametrize("inplace", [False, True], ids=["functional", "inplace"])
@pytest.mark.parametrize("operand", ["self.b(x)", "0.25"], ids=["tensor", "scalar"])
@pytest.mark.parametrize("op", ["add", "mul"])
@pytest.mark.may_warn("does not model the qparams")
def test_arithmetic(how, op, operand, inplace, relu):
    sign = {"add": "+", "mul": "*"}[op]
    setup = "y = self.a(x)\n" + (f"y {sign}= {operand}" if inplace else f"y = y {sign} {operand}")
    model = with_relu(relu, "y", setup=setup) if relu else net(f"{setup}\nreturn y")
    scalar = operand == "0.25"
    kernel = op + "_scalar" * scalar + "_relu" * bool(relu) + "_out" * (scalar and inplace)
    if (how, op) == ("traced", "add") and scalar and relu:
        # The tracer makes a tensor of the number, and with that, torch's add_scalar_relu skips the ReLU.
        inputs = rows()
        final = convert(OURS, prepare(capture(model, how, inputs), inputs))
        assert_close(run(model, inputs), run(reloaded(final), inputs), 15)
        assert_has(final, {"linear": 1})
    else:
        check(how, model, rows(), {kernel: 1}, min_sqnr=15)


@both_captures
@pytest.mark.parametrize("expression", ["x + y", "x * y", "torch.cat([x, y], 1)"])
def test_arithmetic_on_arguments_stays_in_float(how, expression):
    inputs = with_each(rows(), torch.randn(16, 8))
    model = net(f"return self.a(({expression}).sin()[:, :8])", "x, y")
    check(how, model, inputs, {"linear": 1, "add": 0, "mul": 0, "cat": 0})


@both_captures
@pytest.mark.parametrize("parts", ["self.a(x), self.b(x)", "self.a(x), self.b(x), self.a(x).relu()"])
@pytest.mark.parametrize("dim", [0, 1])
def test_cat(how, parts, dim):
    check(how, net(f"return torch.cat([{parts}], {dim})"), rows(), {"cat": 1})


@both_captures
@pytest.mark.parametrize("rank", NORMS)
@pytest.mark.parametrize("relu", [None, "module_inplace", "function"])
def test_batch_norm(how, rank, relu):
    norm = bn(NORMS[rank])
    model = with_relu(relu, "self.a(x)", a=norm) if relu else net("return self.a(x)", a=norm)
    fused = relu and rank > 1  # torch observes between a BatchNorm1d and its ReLU
    check(how, model, maps(rank), {"batch_norm_relu" if fused else "batch_norm": 1})


OTHERS = {
    "layer_norm": (lambda: nn.LayerNorm([6, 6]), 2, "layer_norm"),
    "group_norm": (lambda: nn.GroupNorm(2, 4), 2, "group_norm"),
    "instance_norm1d": (lambda: nn.InstanceNorm1d(4, affine=True), 1, "instance_norm"),
    "instance_norm2d": (lambda: nn.InstanceNorm2d(4, affine=True), 2, "instance_norm"),
    "instance_norm3d": (lambda: nn.InstanceNorm3d(4, affine=True), 3, "instance_norm"),
    "hardswish": (nn.Hardswish, 2, "hardswish"),
    "hardswish_inplace": (lambda: nn.Hardswish(True), 2, "hardswish"),
    "elu": (lambda: nn.ELU(0.7), 2, "elu"),
    "elu_inplace": (lambda: nn.ELU(0.7, True), 2, "elu"),
}


@both_captures
@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.may_warn("saw no data")
def test_norms_and_activations(how, name):
    layer, rank, kernel = OTHERS[name]
    count = 2 if (how, kernel) == ("scripted", "instance_norm") else 1  # one is for unbatched inputs
    check(how, nn.Sequential(nn.Linear(6, 6), layer()).eval(), maps(rank), {"linear": 1, kernel: count})


@both_captures
def test_residual_block(how):
    def forward(self, x):
        x = self.stem(x)
        y = self.norm(self.b(self.act(self.a(x))))
        y += x
        return self.head(torch.flatten(self.pool(self.act(y)), 1))

    layers = {"stem": conv(), "a": conv(), "b": conv(), "norm": bn(), "head": nn.Linear(16, 8)}
    model = module(forward, act=nn.ReLU(inplace=True), pool=nn.AdaptiveAvgPool2d(2), **layers)
    check(how, model, images(), {"conv2d": 2, "conv2d_relu": 1, "add_relu": 1, "linear": 1})
