"""Pointwise formulas, reductions and batched products, which run in the runtime wherever they stand."""

import pytest
import torch
from pipeline.tools import compiled, precisions
from support import assert_close, batches, chain, kinds, recipe_of, reloaded, run
from torch import nn

from native.tools import calls, native, torch_ops, traced

pytestmark = pytest.mark.usefixtures("untimed")


def tokens():
    """So large that a call of the runtime pays."""
    return batches(2, 160, 32)


FORMULAS = [
    "y * torch.tanh(F.softplus(y))",
    "F.mish(y) + F.elu(y, 0.3) - F.selu(y) * F.celu(y, 2.0)",
    "y + torch.sin(self.gain * y).pow(2) / (self.gain + 1e-9)",
    "torch.where(y > 0.2, y, y.expm1() * 0.5)",
    "y.masked_fill((y < -1) | (y >= 1), 3.0)",
    "torch.log(((y + 3) / 6).clamp(1e-6, 1.0))",
    "torch.maximum(y, self.gain).rsqrt() - (1 - y.abs()).floor()",
    "torch.addcmul(x, y, self.gain, value=0.5)",
    "F.hardswish(y) * F.leaky_relu(x, 0.3) + y.relu().square()",
    "y.mul(2.0).sub_(x, alpha=3).sigmoid_()",
    "(y.transpose(0, 1) * 0.3).exp().transpose(0, 1)",
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_formula_is_the_epilogue_of_the_layer_before_it(formula):
    parts = {"a": nn.Linear(32, 32), "b": nn.Linear(32, 32), "gain": torch.rand(32) + 0.5}
    model = compiled(f"y = self.a(x)\nreturn {formula}, self.b(x * 2)", **parts)
    result = native(model, tokens(), skip="a")
    assert torch_ops(result) == set()
    assert calls(result)["linear"] == 2
    assert calls(result).get("pointwise", 0) <= 1  # for x * 2
    others = [
        (torch.randn(3, 1, 32) * 9,),
        (torch.randn(2, 0, 32),),
        (torch.randn(32, 5, 3).permute(2, 1, 0),),
    ]
    for (x,) in others:
        assert_close(model(x)[0].detach(), result(x)[0], 80)


def test_a_formula_that_is_nearly_an_activation_keeps_its_floor():
    model = compiled("return ((self.a(x) + 3) / 6).clamp(1e-6, 1.0)")
    assert native(model, batches(16, 8))(torch.randn(64, 8) * 50).min() == pytest.approx(1e-6)


def test_a_gated_mlp_takes_no_pass_in_torch():
    parts = {"gate": nn.Linear(32, 48), "up": nn.Linear(32, 48), "down": nn.Linear(48, 32)}
    result = native(
        compiled("return x + 0.5 * self.down(F.silu(self.gate(x)) * self.up(x))", **parts), tokens()
    )
    assert torch_ops(result) == set()
    assert sum(calls(result).values()) == 3


def test_a_formula_reads_a_tensor_as_it_was_before_a_write():
    body = "y = self.a(x)\nz = x.exp() * 2 + 1\nx.mul_(3)\nreturn (z + y).tanh() * x"
    native(compiled(body, a=nn.Linear(32, 32)), tokens())


def test_integers_and_doubles_stay_with_torch():
    body = "y = self.a(x)\nn = torch.arange(32)\nreturn y * (n // 3 + 1), (y.double() + 1e-12) * n, n * 2 + 1"
    native(compiled(body, a=nn.Linear(32, 32)), tokens())


@pytest.mark.parametrize(
    ("code", "op"),
    [
        ("y.softmax(1)", "softmax"),
        ("y.transpose(1, 2).log_softmax(-1)", "softmax"),
        ("y.mean(1)", "reduce"),
        ("y.sum([0, -1], True)", "reduce"),
        ("y.amax(1), y.amin(1)", "reduce"),
        ("(y.transpose(1, 2) @ y.view(2, -1, 32)).relu()", "matmul"),
        ("torch.bmm(y, y.transpose(1, 2)) * 0.1 + 1", "matmul"),
        ("torch._C._nn.glu(y)", "pointwise"),
    ],
)
def test_float_ops_after_a_linear_layer(code, op):
    result = native(compiled(f"y = self.a(x)\nreturn {code}", a=nn.Linear(32, 32)), tokens())
    assert op in calls(result)
    assert torch_ops(result) == set()


def test_small_tensors_stay_with_torch():
    result = native(compiled("return self.a(x).softmax(-1) + 1"), batches(2, 8))
    assert calls(result) == {"linear": 1}


def test_a_product_with_a_vector_stays_with_torch():
    model = compiled("return self.a(x) @ v", "x, v", a=nn.Linear(32, 32))
    result = native(model, [(x, torch.randn(32, 5)) for (x,) in tokens()])
    vectors = [(torch.randn(4, 32), torch.randn(32)), (torch.randn(32), torch.randn(32, 3))]
    assert_close(run(model, vectors), run(result, vectors), 25)


@pytest.mark.parametrize("precision", ["float", "weight_only"])
def test_layers_that_multiply_floats_run_in_the_runtime(precision):
    model = chain(
        nn.Conv1d(8, 8, 3, groups=8), nn.Conv1d(8, 6, 3, groups=2), nn.Linear(60, 9), nn.Linear(9, 5)
    )
    recipe = recipe_of(dict.fromkeys("012", precision))
    result = native(model, batches(2, 8, 64), 30, recipe=recipe)
    assert [precisions(result)[name] for name in "012"] == [precision] * 3
    assert calls(result) == {"conv": 2, "linear": 2}
    assert torch_ops(result) == set()


def test_a_result_runs_under_autocast():
    body = "y = self.b(x.transpose(-1, -2) @ self.a(x))\nreturn torch.addmm(y[0], y[0], y[1]).exp() * 2 + y"
    model, inputs = compiled(body), batches(2, 3, 8)
    result = native(model, inputs, 20)
    with torch.no_grad(), torch.autocast("cpu"):
        assert_close(model(*inputs[0]).float(), result(*inputs[0]).float(), 15)


def test_a_file_asks_for_the_lowest_format_that_has_its_ops():
    for activation, wanted in ((nn.GELU(), 1), (nn.Mish(), 2)):
        result = native(chain(nn.Linear(8, 8), activation, nn.Linear(8, 8)), batches(16, 8))
        assert f"jitquant::needs_runtime_format_{wanted}" in kinds(result, "_jitquant_runtime_format")


def test_a_traced_number_is_still_one_after_a_save():
    inputs = batches(2, 1)
    native(reloaded(traced("return self.a(x * (torch.arange(8) / -4.0).exp())", inputs[0])), inputs)
