"""jitquant.quantize: attention runs in fewer and faster calls, with the same result."""

import pytest
import torch
from support import (
    assert_close,
    assert_identical,
    batches,
    engine,
    fc,
    kernels,
    kinds,
    reloaded,
    run,
)
from torch import nn

from pipeline.tools import (
    ENGINES,
    compiled,
    layers,
    ops_run,
    tensor_bytes,
    tracks,
    tuned,
)

pytestmark = pytest.mark.usefixtures("untimed", "toy_layers_as_large")


# Projections

HEADS = """
b, n = x.size(0), x.size(1)
q = self.q(x).view(b, n, 2, -1).transpose(1, 2)
k = self.k(x).view(b, n, 2, -1).transpose(1, 2)
v = self.v(x).view(b, n, 2, -1).transpose(1, 2)
""".lstrip()
MIX = "F.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous()"


def projections(width=16):
    return {
        "q": nn.Linear(width, width),
        "k": nn.Linear(width, width, bias=False),
        "v": nn.Linear(width, 2 * width),
    }


@pytest.mark.parametrize("name", [name for name in ENGINES if name != "onednn"])
def test_projections_of_one_input_share_a_kernel_call(name):
    parts, inputs = projections(), batches(2, 5, 16) + batches(1, 1, 16)
    model = compiled(f"{HEADS}return {MIX}", **parts)
    apart = compiled(f"{HEADS}return {MIX}".replace("(x)", "(x.clone())"), **parts)
    with engine(name):
        merged = tracks(model, tuned(model), inputs, 30)
        assert_close(run(tuned(apart), inputs), run(merged, inputs), 110)
    assert kernels(merged) == {"quantized::linear_dynamic": 1}
    assert {layer.kernel for layer in layers(merged).values()} == {"quantized::linear_dynamic"}


@pytest.mark.parametrize(
    ("code", "calls"),
    [
        (f"return {MIX}, k", 2),
        (f"return {MIX}, v.stride(2), k.is_contiguous()", 3),
        (f"k.abs_(); return {MIX}", 2),
        (f"return {MIX}, (k.transpose(1, 2).view(-1, 16) @ x[0].t())", 1),
        (f"return {MIX}, self.k(-x)", 4),
    ],
)
def test_a_projection_whose_layout_or_weight_is_needed_stays_apart(code, calls):
    model = compiled(HEADS + code, **projections())
    assert kernels(tracks(model, tuned(model), batches(2, 5, 16), 30)) == {"quantized::linear_dynamic": calls}


def test_projections_see_a_change_of_their_input():
    model = compiled(f"{HEADS}return {MIX}".replace("v = ", "x[0].zero_(); v = "), **projections())
    tracks(model, tuned(model), batches(2, 5, 16), 30)


def test_a_skipped_projection_stays_in_float():
    model = compiled(f"{HEADS}return {MIX}", **projections())
    quantized = tracks(model, tuned(model, skip="k"), batches(2, 5, 16), 30)
    assert (kinds(quantized)["aten::linear"], kinds(quantized)["quantized::linear_dynamic"]) == (1, 1)


def test_a_block_that_runs_twice_keeps_one_copy_of_its_weights():
    block = compiled(f"{HEADS}return {MIX}.flatten(2)[..., :128]", **projections(128))
    once, twice = (tuned(compiled(f"return {code}", a=block)) for code in ("self.a(x)", "self.a(self.a(x))"))
    assert kernels(twice) == {"quantized::linear_dynamic": 2}
    assert tensor_bytes(twice) == tensor_bytes(once)


# Attention. The int8 layer stands aside, so that the rest can be compared closely.


def attention(code, arguments="q, k, v, mask"):
    return compiled(f"{code}\nreturn y, self.a(torch.zeros(1, 8) * q.dim())", arguments, a=fc())


def operands(*batch, queries=70, keys=64, width=8):
    return tuple(torch.randn(*batch, length, width) for length in (queries, keys, keys))


def assert_same_attention(model, quantized, args):
    want, got = model(*args)[0], quantized(*args)[0]
    torch.testing.assert_close(got, want, equal_nan=True, atol=1e-5, rtol=1e-4)


FUSED = "aten::scaled_dot_product_attention"
SCORES = "q @ k.transpose(-2, -1)"
SPELLINGS = [
    f"y = ({SCORES}).softmax(-1) @ v",
    f"y = F.dropout(F.softmax({SCORES} * -0.3 + mask, -1), 0.1, self.training) @ v",
    f"y = F.softmax({SCORES} / q.size(-1) ** 0.5 / 2 + mask, -1, dtype=torch.float32).to(torch.float32) @ v",
    f"s = {SCORES}; s *= 0.2; s += mask; y = s.softmax(-1) @ v",
    f"y = ({SCORES}).masked_fill(mask < -1, float('-inf')).softmax(-1) @ v",
    f"y = ({SCORES} / 3).masked_fill_(mask < -1, -1e9).softmax(-1) @ v",
    f"y = (({SCORES} + mask).softmax(-1) @ v).view(-1)",
    f"y = (({SCORES} + mask).softmax(-1) @ v).transpose(-3, -2).contiguous()",
]


@pytest.mark.parametrize("code", SPELLINGS)
def test_attention_by_hand_uses_the_fused_kernel_on_long_sequences(code):
    model = attention(code)
    quantized = reloaded(tuned(model))
    hidden_row = torch.randn(70, 64).index_fill_(0, torch.tensor(3), -torch.inf)
    interleaved = tuple(t.transpose(1, 2).contiguous().transpose(1, 2) for t in operands(2, 3))
    long = [
        (*operands(2, 3), torch.randn(70, 64)),
        (*operands(2, 3), torch.randn(2, 1, 1, 64)),
        (*operands(2, 3), torch.randn(3, 64, 70).transpose(1, 2)),
        (*operands(2, 3), torch.randn(64).expand(2, 1, 70, 64)),
        (*operands(3), torch.randn(3, 1, 64)),
        (*interleaved, torch.randn(64).index_fill_(0, torch.arange(40), -torch.inf)),
    ]
    others = [
        (*operands(2, 3, queries=5, keys=4), torch.randn(5, 4)),
        (*operands(2, 3), hidden_row),
        (*operands(2, 3), torch.randn(70, 1)),
        (*operands(2, 2, 3), torch.randn(70, 64)),
        (*operands(0, 3), torch.randn(70, 64)),
        (*operands(2, 3)[:2], torch.randn(2, 1, 64, 5), torch.randn(70, 64)),
        (operands(2, 3)[0], *operands(2, 1)[1:], torch.randn(70, 64)),
    ]
    if "masked_fill_" not in code and "+=" not in code:  # which cannot broadcast the scores
        others.append((*operands(1, 3), torch.randn(2, 1, 70, 64)))
    if "float32" not in code:
        others.append((*(t.double() for t in operands(2, 3)), torch.randn(70, 64)))
    for args in long + others:
        assert_same_attention(model, quantized, args)
    assert all(FUSED in ops_run(quantized, *args) for args in long)
    assert FUSED not in ops_run(quantized, *others[0])


@pytest.mark.parametrize(
    "code",
    [
        f"y = ({SCORES}).softmax(-2) @ v",
        f"y = ({SCORES}).softmax(2) @ v",
        f"y = (({SCORES} + mask) * 0.3).softmax(-1) @ v",
        f"y = torch.add({SCORES}, mask, alpha=2).softmax(-1) @ v",
        f"y = ({SCORES}).masked_fill(mask < 0, -1.0).softmax(-1) @ v",
        f"y = ({SCORES} * mask).softmax(-1) @ v",
        f"p = ({SCORES}).softmax(-1); y = (p @ v, p)",
        f"s = {SCORES}; k.zero_(); y = s.softmax(-1) @ v",
    ],
)
def test_what_only_looks_like_attention_is_left_alone(code):
    model, args = attention(code), (*operands(2, 3), torch.randn(70, 64))
    quantized = reloaded(tuned(model))
    assert_identical(run(model, [args])["forward#0"][0], run(quantized, [args])["forward#0"][0])


def test_attention_whose_result_is_the_next_scores():
    model = attention(f"y = (({SCORES}).softmax(-1) @ v).softmax(-1) @ k")
    assert_same_attention(model, reloaded(tuned(model)), (*operands(2, 3, width=64), torch.zeros(1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_shared_mask_keeps_its_meaning(dtype):
    call = "F.scaled_dot_product_attention({}, k, v, mask)"
    model = attention(f"y = {call.format(call.format('q'))}", "q, k, v, mask: Tensor | None")
    quantized = reloaded(tuned(model))
    assert kinds(quantized)["aten::all"] == 1
    keeps = torch.rand(2, 1, 5, 4) > 0.5
    for mask in [
        None,
        keeps,
        keeps | True,
        keeps & False,
        keeps.to(dtype) * -9,
        torch.zeros(5, 4, dtype=dtype),
    ]:
        assert_same_attention(
            model, quantized, (*(t.to(dtype) for t in operands(2, 3, queries=5, keys=4)), mask)
        )


def test_a_mask_that_changes_between_layers_is_read_again():
    call = "F.scaled_dot_product_attention({}, k, v, mask)"
    model = attention(f"z = {call.format('q')}; mask[:, 0] = -9; y = {call.format('z')}")
    args = operands(2, 3, queries=5, keys=4)
    torch.testing.assert_close(tuned(model)(*args, torch.zeros(5, 4))[0], model(*args, torch.zeros(5, 4))[0])
