"""Layers compute only the rows that a selection after them keeps. On both backends."""

import math
import random
import re

import pytest
import torch
from support import batches, fc, kinds, module, recipe_of
from torch import nn

import jitquant
from pipeline.tools import compiled, tracks, tuned

pytestmark = [
    pytest.mark.usefixtures("untimed", "toy_layers_as_large"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning"),
    pytest.mark.parametrize("backend", ["torch", "native"]),
]

BATCH, TOKENS = 3, 10
ALL = BATCH * TOKENS
# The view proves the rank, as that after attention does.
RANKED = "x = x.view(x.size(0), x.size(1), 8)\n"


def sequences():
    return batches(BATCH, TOKENS, 8)


def rows_multiplied(model, *args):
    """The rows that each int8 linear layer is given, in order."""
    with torch.profiler.profile(record_shapes=True) as recording:
        model(*args)
    names = ("jitquant::linear", "quantized::linear", "quantized::linear_relu", "quantized::linear_dynamic")
    shapes = [next(filter(None, event.input_shapes)) for event in recording.events() if event.name in names]
    return [math.prod(shape[:-1]) for shape in shapes]


def rows_after_quantizing(model, backend, others=(), **options):
    inputs = sequences()
    result = tracks(model, tuned(model, inputs, backend=backend, **options), [*inputs, *others])
    return rows_multiplied(result, *inputs[0])


@pytest.mark.parametrize(
    ("selection", "rows"),
    [
        ("[:, 0]", BATCH),
        ("[:, -1, :]", BATCH),
        ("[..., 4, :]", BATCH),
        ("[:, -1:]", BATCH),
        ("[:, :2, :3]", 2 * BATCH),
        ("[:, ::5]", 2 * BATCH),
        ("[:, x.size(1) - 2]", BATCH),
        ("[:, -(x.size(1) // 5):]", 2 * BATCH),
        (".narrow(1, 2, 4)", 4 * BATCH),
        ("[1]", TOKENS),
        ("[0, -1]", 1),
        ("[torch.arange(x.size(0)), x[:, :, 0].argmax(-1)]", BATCH),
        # These keep most rows, may repeat some, or select channels.
        ("[:, 1:]", ALL),
        ("[:, :-1]", ALL),
        ("[:, x[0, :, 0].argsort()]", ALL),
        ("[:, :, 0]", ALL),
        ("[..., :2]", ALL),
    ],
)
def test_ways_to_select(backend, selection, rows):
    model = compiled(f"{RANKED}return (self.b(F.gelu(self.a(x))) + x){selection}")
    assert rows_after_quantizing(model, backend, others=batches(2, 7, 8)) == [rows, rows]


ROW_WISE = [
    "F.layer_norm(y + x, [8], self.v, self.v)",
    "F.rms_norm(y, [8])",
    "self.v * (y * torch.rsqrt(y.pow(2).mean(2, keepdim=True) + 1e-6))",
    "(y.float() / y.norm(2, [-1], True)).type_as(y)",
    "(y.double() - y.amax([2], True)).to(y.dtype)",
    "0.5 * y * (1 + torch.tanh(0.8 * (y + 0.04 * y**3)))",
    "y.softmax(2) * 8",
    "y.log_softmax(-1)",
    "y.add_(x).relu_()",
    "F.dropout(y, 0.5, False).contiguous().exp()",
    "torch.where(x > 0, y, -y).clamp(min=-0.5)",
    "y.masked_fill(x[:, :, :1] > 1, 0)",
]
OTHER_STEPS = [
    "y.softmax(1) * 8",
    "y - y.mean([1], True)",
    "y.cumsum(1)",
    "y.roll([1], [1])",
    "F.layer_norm(y, [10, 8])",
    "y / y.abs().max()",
    "y * y.numel()",
    "y.flip([1]) + y",
    "F.prelu(y, self.table[:, 0].clone())",  # its slopes lie along dimension 1
    "y * x.mean([1], True).sigmoid()",  # one row for each sample
    "y + self.table",  # one row for each position
]


def with_parts(body):
    return compiled(body, v=torch.rand(8) + 0.5, table=torch.randn(TOKENS, 8))


def with_step(step):
    return with_parts(f"{RANKED}y = self.a(x)\nreturn self.b({step})[:, -1]")


@pytest.mark.parametrize("step", ROW_WISE)
def test_row_wise_ops_are_passed(backend, step):
    assert rows_after_quantizing(with_step(step), backend, others=batches(2, 7, 8)) == [BATCH, BATCH]


@pytest.mark.parametrize(
    "gate", ["F.glu(y, 2)", "y[..., :8] * y[:, :, 8:]", "u * v.sigmoid()", "p * F.silu(q)"]
)
def test_gated_mlps_are_passed(backend, gate):
    parts = "u, v = y.chunk(2, -1)\np, q = y.split([8, 8], 2)\n"
    model = compiled(f"{RANKED}y = self.a(x)\n{parts}return self.b({gate})[:, 0]", a=nn.Linear(8, 16))
    assert rows_after_quantizing(model, backend) == [BATCH, BATCH]


@pytest.mark.parametrize("step", OTHER_STEPS)
def test_ops_that_see_other_rows_are_not_passed(backend, step):
    assert rows_after_quantizing(with_step(step), backend) == [ALL, BATCH]


def test_a_tensor_that_other_code_reads_keeps_its_rows(backend):
    model = compiled(f"{RANKED}y = self.a(x)\nreturn self.b(y)[:, -1], y")
    assert rows_after_quantizing(model, backend) == [ALL, BATCH]


@pytest.mark.parametrize(
    "body",
    [
        "y = self.b(self.a(x))\nx.mul_(2)\nreturn y[:, 0], x",
        "z = x * 2\ny = self.b(z)\nz = z.add_(1)\nreturn y[:, 0], self.a(z)",
        "z = x * 2\ny = self.b(z[:, 1:])\nz = z.add_(1)\nreturn y[:, 0], self.a(z)",
        "return self.b(x.add_(self.a(x)))[:, 0]",
        "y = self.b(self.a(x))\nfirst = y[:, 0]\ny.mul_(2)\nreturn first",
        "y = self.b(self.a(x))\ny[:, 0] = 1.0\nreturn y",
        "return self.b(self.a(x))[:, 0].relu_()",
    ],
)
def test_writes_keep_their_effect(backend, body):
    rows_after_quantizing(compiled(RANKED + body), backend)


def test_code_that_reads_strides_sees_those_of_float(backend):
    model = compiled(f"{RANKED}y = self.a(x)[:, 0]\nreturn y, y.stride(0)")
    assert rows_after_quantizing(model, backend) == [ALL]


def test_views_of_the_result_still_work(backend):
    model = compiled(f"{RANKED}t = x.transpose(0, 1)\nreturn (self.a(t) + t)[:4].view(-1)")
    assert rows_after_quantizing(model, backend) == [4 * BATCH]


@pytest.mark.parametrize(("selection", "rows_of_matrix"), [("[:, 0]", 5), ("[..., 0, :]", 1)])
def test_an_unknown_rank_is_checked_at_each_call(backend, selection, rows_of_matrix):
    model = compiled(f"return self.b(self.a(x)){selection}")
    inputs = [*sequences(), *batches(5, 8), *batches(2, 3, 4, 8)]
    result = tracks(model, tuned(model, sequences(), backend=backend), inputs)
    assert rows_multiplied(result, *inputs[0]) == [BATCH] * 2
    assert rows_multiplied(result, torch.randn(5, 8)) == [rows_of_matrix] * 2


def test_operands_of_unknown_rank_broadcast_or_raise_as_in_float(backend):
    model = compiled(f"{RANKED}return (self.a(x) + self.b(z))[:, 1]", "x, z")
    x = torch.randn(BATCH, TOKENS, 8)
    shapes = [(BATCH, TOKENS, 8), (8,), (TOKENS, 8), (BATCH, 1, 8), (2, 1, 1, 8)]
    inputs = [(x, torch.randn(shape)) for shape in shapes]
    result = tracks(model, tuned(model, inputs[:1], backend=backend), inputs)
    assert rows_multiplied(result, *inputs[0]) == [BATCH, BATCH]
    for wrong in [(x, torch.randn(BATCH, TOKENS - 1, 8)), (x[:, :1].clone(), torch.randn(8))]:
        for either in (model, result):
            with pytest.raises(RuntimeError, match=r"must match|out of range"):
                either(*wrong)


def test_an_operand_that_may_have_no_dimensions(backend):
    model = compiled(f"{RANKED}return (self.a(x) * z)[:, 0]", "x, z")
    x = torch.randn(BATCH, TOKENS, 8)
    inputs = [(x, torch.randn(BATCH, TOKENS, 1)), (x, torch.tensor(2.0, dtype=torch.float64))]
    tracks(model, tuned(model, inputs[:1], backend=backend), inputs)


def test_a_selection_in_a_loop_leaves_the_layers_before_it_there(backend):
    loop = "total = x[:, 0]\nfor i in range(4):\n    total = total + self.b(y)[:, i]\nreturn total"
    model = compiled(f"{RANKED}y = self.a(x)\n{loop}")
    assert rows_after_quantizing(model, backend) == [ALL] + [BATCH] * 4


def test_static_layers(backend):
    model = compiled(f"{RANKED}y = self.c(x)\nreturn (self.b(self.a(y).relu()) + y)[:, 0]", c=fc())
    assert rows_after_quantizing(model, backend, mode="static") == [BATCH] * 3


@pytest.mark.parametrize("form", ["scripted", "traced", "traced on the fast path"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_classifier_on_its_first_token(backend, form, norm_first):
    def forward(self, x):
        return self.a(self.encoder(x)[:, 0])

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first)
    eager = module(forward, encoder=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    if form == "scripted":
        model = torch.jit.script(eager)
    else:
        with torch.set_grad_enabled(form == "traced"):
            model = torch.jit.trace(eager, sequences()[0], check_trace=False)
        assert ("aten::_transformer_encoder_layer_fwd" in kinds(model)) == (form != "traced")
    rows = rows_after_quantizing(model, backend, others=batches(2, 7, 8))
    assert rows[:5] == [ALL] * 5
    assert rows[-3:] == [BATCH] * 3


def random_program(rng):
    """Each statement reads the one before it, and any other."""
    lines = [rng.choice([RANKED, ""]), "t0 = x\n"]
    steps = [step for step in ROW_WISE * 2 + OTHER_STEPS if not re.search(r"exp|numel|[,(] ?2|\[2\]", step)]
    for count in range(1, rng.randint(3, 9)):
        step = rng.choice(["self.a(y)", "self.b(y) + x"] if count % 2 else steps)
        lines.append(f"y, x = t{count - 1}, t{rng.randrange(count)}\nt{count} = {step}\n")
    selection = rng.choice(["[:, 0]", "[:, -2:]", "[1]", "[0, -1]", "[..., ::3, :]"])
    other = f", t{rng.randrange(count)}" if rng.random() < 0.3 else ""
    return f"{''.join(lines)}return t{count}{selection}{other}"


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(backend, seed):
    model = with_parts(random_program(random.Random(seed)))
    # With weights that int8 holds exactly and float activations, no rounding can hide a fault.
    for layer in model.children():
        layer.weight.data.copy_(torch.randint(-1, 2, (8, 8)).fill_diagonal_(1) / 2)
    planned = jitquant.explain(tuned(model, mode="dynamic", backend=backend))
    names = [layer.name for layer in planned if layer.weight_bytes]
    recipe = recipe_of(dict.fromkeys(names, "weight_only"))
    tracks(model, tuned(model, mode="dynamic", backend=backend, recipe=recipe), sequences(), 80)
