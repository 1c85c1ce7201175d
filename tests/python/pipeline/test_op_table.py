"""Every row of the op table, between two static layers."""

import re
from dataclasses import dataclass

import pytest
import torch
from support import assert_close, batches, function, kernels, kinds, module, nodes, run
from torch import nn

import jitquant
from pipeline.tools import assert_accounted_for, ops_run, qconfig, static, tracks

ROWS = {schema: (rule, kernel, relu) for schema, rule, kernel, relu, _ in jitquant._C.op_table()}


@dataclass
class Case:
    """`code` computes z from y, the first layer's output, whose shape is [2, 4] and then `dims` sixes."""

    code: str
    dims: int = 2
    qconfig: str = "static"  # for the op's own weights
    stays_int8: bool = True


def weighted(code, dims=1, qconfig="dynamic"):
    return Case(code, dims, qconfig)


# Their outputs can be far smaller than their inputs, so they run in float and get a range of their own.
OWN_RANGE = tuple(f"aten::{name}" for name in ("adaptive", "mean", "relu6", "sigmoid", "hardsigmoid", "tanh"))

STATE = "h = torch.zeros(1, 2, 6); "
PACKED = STATE + "data = y.reshape(8, 6); sizes = torch.tensor([2, 2, 2, 2]); "
LSTM = "[self.w.i4, self.w.h4, self.w.b4, self.w.b4], True, 1, 0.0, False, False"
GRU = "[self.w.i3, self.w.h3, self.w.b3, self.w.b3], True, 1, 0.0, False, False"
CELL = "v = y.reshape(8, 6); h = torch.ones(8, 6); "
IDS = "ids = torch.arange(x.size(0) * 4); starts = torch.arange(x.size(0) * 2) * 2; "
BAG = IDS + "z = y + torch.embedding_bag(self.w.table, ids, starts, False, 0, False, None, False{})[0]"
GENERAL = "(y, self.w.k2, self.w.bias, [1, 1], [1, 1], [1, 1], False, [0, 0], 1"

CASES = {
    "linear": Case("F.linear(y, self.w.i1, self.w.b1)"),
    **{f"conv{n}d": Case(f"F.conv{n}d(y, self.w.k{n}, self.w.bias)", n) for n in (1, 2, 3)},
    **{f"conv{n}d.padding": Case(f"F.conv{n}d(y, self.w.k{n}, padding='same')", n) for n in (1, 2, 3)},
    "conv_transpose1d": Case("F.conv_transpose1d(y, self.w.k1, self.w.bias)", 1),
    "conv_transpose2d.input": Case("F.conv_transpose2d(y, self.w.k2, self.w.bias)"),
    "conv_transpose3d.input": Case("F.conv_transpose3d(y, self.w.k3, self.w.bias)", 3),
    "convolution": Case(f"torch.convolution{GENERAL})"),
    "_convolution": Case(f"torch._convolution{GENERAL}, False, False, True, True)"),
    "_convolution.deprecated": Case(f"torch._convolution{GENERAL}, False, False, True)"),
    "_convolution_mode": Case("torch._convolution_mode(y, self.w.k2, None, [1, 1], 'same', [1, 1], 1)"),
    "lstm.input": weighted(f"{STATE}z = torch.lstm(y, [h, h], {LSTM}, True)[0]"),
    "lstm.data": weighted(f"{PACKED}z = torch.lstm(data, sizes, [h, h], {LSTM})[0]"),
    "gru.input": weighted(f"{STATE}z = torch.gru(y, h, {GRU}, True)[0]"),
    "gru.data": weighted(f"{PACKED}z = torch.gru(data, sizes, h, {GRU})[0]"),
    "lstm_cell": weighted(CELL + "z = torch.lstm_cell(v, [h, h], self.w.i4, self.w.h4, self.w.b4, None)[0]"),
    "gru_cell": weighted(CELL + "z = torch.gru_cell(v, h, self.w.i3, self.w.h3, self.w.b3, self.w.b3)"),
    "rnn_tanh_cell": weighted(CELL + "z = torch.rnn_tanh_cell(v, h, self.w.i1, self.w.h1, self.w.b1)"),
    "rnn_relu_cell": weighted(CELL + "z = torch.rnn_relu_cell(v, h, self.w.i1, self.w.h1, self.w.b1)"),
    "embedding": weighted(IDS + "z = y + F.embedding(ids, self.w.table).view(2, 4, 6)", 1, "weight_only8"),
    "embedding_bag": weighted(BAG.format(""), 1, "placeholder8"),
    "embedding_bag.padding_idx": weighted(BAG.format(", None"), 1, "placeholder8"),
    "add.Tensor": Case("y + self.c(x)"),
    "mul.Tensor": Case("y * self.c(x)"),
    **{name: Case(f"torch.{name}([y, self.c(x)], 1)") for name in ("cat", "concat", "concatenate")},
    # The pool keeps the norm from being folded into the first layer.
    "batch_norm": Case(
        "F.batch_norm(F.max_pool2d(y, 2), self.w.bias, self.w.gain, self.w.gain, self.w.bias)"
    ),
    "layer_norm": Case("F.layer_norm(y, [6], self.w.b1 + 1, self.w.b1)"),
    "group_norm": Case("F.group_norm(y, 2, self.w.gain, self.w.bias)"),
    "instance_norm": Case("F.instance_norm(y, None, None, self.w.gain, self.w.bias)"),
    "hardswish": Case("F.hardswish(y)"),
    "elu": Case("F.elu(y, 0.7)"),
    "add.Scalar": Case("y + 0.75"),
    "mul.Scalar": Case("y * -1.5"),
    **{
        f"{pool}{n}d": Case(f"F.{pool}{n}d(y, {[2] * n})", n)
        for pool in ("max_pool", "avg_pool", "adaptive_avg_pool")
        for n in (1, 2, 3)
    },
    "dropout": Case("torch.dropout(y, 0.5, False)"),
    "feature_dropout": Case("torch.feature_dropout(y, 0.5, False)"),
    **{name: Case(f"y.{name}().reshape(1, 1)") for name in ("max", "min")},
    **{f"{name}.dim": Case(f"y.{name}(2)[0]") for name in ("max", "min")},
    "sort": Case("y.sort(1)[0]"),
    "relu": Case("y.transpose(1, 2).relu()"),
    "flatten.using_ints": Case("y.flatten(1)"),
    "reshape": Case("y.reshape(-1, 9)"),
    "resize": Case("y.contiguous().resize_([8, 36])", stays_int8=False),
    "view": Case("y.view(2, -1)"),
    "transpose.int": Case("y.transpose(1, 3)"),
    "permute": Case("y.permute(0, 2, 3, 1)"),
    "contiguous": Case("y.contiguous()"),
    "squeeze": Case("y.unsqueeze(0).squeeze()"),
    "squeeze.dim": Case("y.unsqueeze(0).squeeze(0)"),
    "squeeze.dims": Case("y.unsqueeze(0).squeeze([0, 1])"),
    "unsqueeze": Case("y.unsqueeze(2)"),
    "detach": Case("y.detach()"),
    "chunk": Case("y.chunk(2, 1)[1]"),
    "repeat": Case("y.repeat(1, 2, 1, 2)"),
    "repeat_interleave.self_int": Case("y.repeat_interleave(2, 1)"),
    "repeat_interleave.self_Tensor": Case("y.repeat_interleave(torch.tensor([1, 0, 2, 3]), 1)"),
    "stack": Case("torch.stack([y, y.transpose(2, 3)], 1)"),
    "__getitem__.t": Case("y.chunk(2, 1)[x.size(0) - 1]"),
    "prim::ListUnpack": Case("_, z = y.split(2, 1)"),
    "prim::ListConstruct": Case("[y, y.transpose(2, 3)][x.size(0) - 1]"),
    "add.t": Case("torch.stack(y.chunk(2, 2) + y.chunk(2, 2))"),
    "slice.Tensor": Case("y[:, 1:, ::2]"),
    "select.int": Case("y[:, 2]"),
    "narrow": Case("y.narrow(2, 1, 3)"),
    "t": Case("y.flatten(1).t()"),
    "split.Tensor": Case("y.split(2, 2)[1]"),
    "split_with_sizes": Case("y.split_with_sizes([1, 3], 1)[1]"),
    "split.sizes": Case("y.split([1, 3], 1)[1]"),
    "split": Case("torch.split(y, [1, 3], 1)[1]"),
    "unflatten.int": Case("y.unflatten(3, [2, 3])"),
    "pixel_shuffle": Case("F.pixel_shuffle(y, 2)"),
    "pixel_unshuffle": Case("F.pixel_unshuffle(y, 2)"),
    "pad": Case("F.pad(y, [1, 2, 0, 1])"),
    "constant_pad_nd": Case("torch.constant_pad_nd(y, [1, -2])"),
    "mean": Case("y.relu().mean().reshape(1, 1)"),
    "mean.dim": Case("y.mean([2])"),
    "upsample_nearest2d": Case("torch._C._nn.upsample_nearest2d(y, [9, 12])"),
    "upsample_nearest3d": Case("torch._C._nn.upsample_nearest3d(y, [6, 9, 12])", 3),
    "upsample_bilinear2d": Case("torch._C._nn.upsample_bilinear2d(y, [9, 12], True)"),
    **{f"upsample_nearest{n}d.vec": Case("F.interpolate(y, scale_factor=2.0)", n) for n in (1, 2, 3)},
    "upsample_nearest1d": Case("torch._C._nn.upsample_nearest1d(y, [9])", 1),
    "upsample_linear1d": Case("torch._C._nn.upsample_linear1d(y, [9], False)", 1),
    "upsample_linear1d.vec": Case("torch._C._nn.upsample_linear1d(y, None, False, [2.0])", 1),
    "upsample_bilinear2d.vec": Case("F.interpolate(y, scale_factor=3.0, mode='bilinear')"),
    "clamp": Case("y.clamp(-0.5, 1.0)"),
    "relu6": Case("F.relu6(y.transpose(1, 2))"),
    "hardtanh": Case("F.hardtanh(y)"),
    "leaky_relu": Case("F.leaky_relu(y, 0.2)"),
    **{name: Case(f"F.{name}(y)") for name in ("hardsigmoid", "sigmoid", "tanh")},
    "size": Case("y.reshape(y.size()[-1], -1)"),
    "size.int": Case("y.reshape(y.size(1), -1)"),
    "dim": Case("y.reshape(y.dim(), -1)"),
    "len.Tensor": Case("y.reshape(len(y), -1)"),
    "len.t": Case("y.reshape(len(y.split(1, 1)), -1)"),
    "numel": Case("y.reshape(y.numel() // 8, 8)"),
    **{
        name: Case(f"y + {code}", stays_int8=False)
        for name, code in {
            "empty_like": "torch.empty_like(y).fill_(0.3)",
            "zeros_like": "torch.zeros_like(y).cos()",
            "ones_like": "torch.ones_like(y)",
            "full_like": "torch.full_like(y, 0.3)",
            "rand_like": "torch.rand_like(y).floor()",
            "randn_like": "torch.randn_like(y).sign().abs()",
            "randint_like": "torch.randint_like(y, 1)",
            "randint_like.low_dtype": "torch.randint_like(y, 1, 2)",
            "new_empty": "y.new_empty([6]).fill_(0.3)",
            "new_zeros": "y.new_zeros([6]).cos()",
            "new_ones": "y.new_ones([6])",
            "new_full": "y.new_full([6], 0.3)",
            "prim::dtype": "torch.full([6], 0.3, dtype=y.dtype)",
            "prim::device": "torch.full([6], 0.3, device=y.device)",
        }.items()
    },
}
CASES = {name if "::" in name else f"aten::{name}": case for name, case in CASES.items()}

# The compiler gives these another name.
ALIASES = {"aten::concat": "aten::cat", "aten::concatenate": "aten::cat", "aten::split": "aten::split.sizes"}


def weights():
    """Those that the cases use: k for convs, and i, h and b for layers with one, three or four gates."""
    shapes = {"bias": (4,), "table": (8, 6)} | {f"k{n}": (4, 4, *[3] * n) for n in (1, 2, 3)}
    for gates in (1, 3, 4):
        shapes |= {f"i{gates}": (6 * gates, 6), f"h{gates}": (6 * gates, 6), f"b{gates}": (6 * gates,)}
    return {name: torch.randn(shape) / 3 for name, shape in shapes.items()} | {"gain": torch.rand(4) + 0.5}


def build(case, relu=False):
    """Three stages, so that the op's own weights can have a qconfig of their own."""
    code = case.code if re.search(r"\bz = ", case.code) else f"z = {case.code}"
    source = f"def forward(self, x, y):\n    {code}\n    return {'z.relu()' if relu else 'z'}\n"
    used = {name: tensor for name, tensor in weights().items() if f"self.w.{name}" in code}
    conv = getattr(nn, f"Conv{case.dims}d")
    op = module(function(source.replace("self.w.", "self.")), c=conv(4, 4, 1), **used)
    first, inputs = conv(4, 4, 1), batches(2, 4, *[6] * case.dims)
    with torch.no_grad():
        width = op(inputs[0][0], first(inputs[0][0])).shape[-1]

    def forward(self, x):
        return self.last(self.op(x, self.first(x)))

    return torch.jit.script(module(forward, first=first, op=op, last=nn.Linear(width, 8))), inputs


def schemas(model):
    """The rows that the module's nodes stand for, in-place forms included."""
    found = set()
    for node in nodes(model.inlined_graph):
        name = node.schema().partition("(")[0] if node.kind().startswith("aten::") else node.kind()
        found.add(re.sub(r"(?<!_)_(?=$|\.)", "", name))
    return found


def test_every_row_has_a_case():
    assert CASES.keys() == ROWS.keys()


@pytest.mark.parametrize("schema", CASES)
def test_row(schema):
    case, (rule, kernel, _) = CASES[schema], ROWS[schema]
    model, inputs = build(case)
    assert ALIASES.get(schema, schema) in schemas(model), "the case does not use its op"
    qconfigs = {"": qconfig("static"), "op": qconfig(case.qconfig)}
    quantized = tracks(model, static(model, inputs, qconfigs), inputs)

    assert_accounted_for(quantized)
    rows = jitquant.explain(quantized)
    assert {row.precision for row in rows if row.path in ("first", "last")} == {"static"}
    if kernel:
        own = [row.kernel for row in rows if row.path == "op" and row.kernel.startswith(kernel)]
        assert own and own[0] in kernels(quantized), rows
    elif case.stays_int8 and not schema.startswith(OWN_RANGE):
        has_float_branch = any(name in schema for name in ("pool", "upsample", "unshuffle"))
        ops = ops_run(quantized, *inputs[0]) if has_float_branch else kinds(quantized)
        assert ops["aten::quantize_per_tensor"] == 1, f"a round trip around a {rule} op"

    predicted = static(model, inputs, qconfigs, debug=True)
    assert not any(kind.startswith(("quantized::linear", "quantized::conv")) for kind in kernels(predicted))
    assert_close(run(predicted, inputs), run(quantized, inputs), 30)


@pytest.mark.parametrize("schema", [name for name, row in ROWS.items() if row[2] and "transpose" not in name])
def test_relu_is_fused(schema):
    model, inputs = build(CASES[schema], relu=True)
    quantized = tracks(model, static(model, inputs), inputs)
    assert any(kind.startswith(ROWS[schema][1]) and kind.endswith("_relu") for kind in kernels(quantized))
    assert "aten::relu" not in ops_run(quantized, *inputs[0])


@pytest.mark.parametrize(
    "code",
    [
        "y.add_(self.c(x))",
        "y.mul_(self.c(x))",
        "y.add_(0.75)",
        "y.mul_(1.5)",
        "y.relu_()",
        "y.clamp_(-0.5, 1.0)",
        "y.sigmoid_()",
        "y.tanh_()",
        "y.unsqueeze_(0).squeeze_(0)",
        "y.transpose_(1, 2)",
        *(f"F.{name}(y, inplace=True)" for name in ("hardswish", "elu", "hardtanh", "relu6", "leaky_relu")),
        "F.hardsigmoid(y, inplace=True)",
    ],
)
def test_in_place_form(code):
    model, inputs = build(Case(code))
    quantized = tracks(model, static(model, inputs), inputs)
    assert {row.precision for row in jitquant.explain(quantized)} == {"static"}
