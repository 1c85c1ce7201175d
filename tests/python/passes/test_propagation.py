"""The ops that get no observer from torch, because quantization is propagated through them."""

import pytest
import torch
from support import assert_close, assert_identical, batches, kinds, run
from torch import nn

from passes.harness import (
    CAPTURES,
    DQ,
    OURS,
    SEVEN_BIT_WEIGHTS,
    TORCHS,
    Q,
    assert_like_torch,
    assert_right,
    capture,
    convert,
    net,
    prepare,
)

# Each entry computes z from y, the output of a layer. The first word is the rank of y.
SHAPE_OPS = {
    "max_pool1d": "3 z = F.max_pool1d(y, 2)",
    "max_pool2d": "4 z = F.max_pool2d(y, 2)",
    "max_pool3d": "5 z = F.max_pool3d(y, 2)",
    "max": "3 z = torch.max(y).reshape(1, 1)",
    "min": "3 z = torch.min(y).reshape(1, 1)",
    "max_dim": "3 z, _ = torch.max(y, 1)",
    "min_dim": "3 z, _ = torch.min(y, 1)",
    "sort": "3 z, _ = torch.sort(y)",
    "relu": "3 z = torch.relu(y.flatten(1))",
    "relu_": "3 z = y.flatten(1).relu_()",
    "functional_relu": "3 z = F.relu(y.flatten(1))",
    "dropout": "3 z = F.dropout(y, 0.5, False)",
    "flatten": "4 z = torch.flatten(y, 1)",
    "reshape": "4 z = y.reshape([-1, 16])",
    "resize_": "3 z = y.resize_(4, 16)",
    "view": "4 z = y.view(-1, 16)",
    "view_by_size": "4 z = y.view(y.size(0), -1)",
    "transpose": "4 z = y.transpose(1, 3)",
    "permute": "4 z = y.permute(0, 2, 3, 1)",
    "contiguous": "4 z = y.transpose(1, 2).contiguous()",
    "squeeze": "3 z = y.unsqueeze(0).squeeze()",
    "squeeze_dim": "3 z = y.unsqueeze(1).squeeze(1)",
    "squeeze_": "3 z = y.unsqueeze(1).squeeze_(1)",
    "unsqueeze": "3 z = y.unsqueeze(1)",
    "unsqueeze_": "3 z = y.unsqueeze_(1)",
    "detach": "3 z = y.detach()",
    "detach_": "2 z = y.detach_()",
    "chunk_unpack": "3 z, _ = torch.chunk(y, 2, 1)",
    "chunk_index": "3 z = torch.chunk(y, 2, 1)[1]",
    "repeat": "3 z = y.repeat(1, 2, 1)",
    "repeat_interleave": "3 z = torch.repeat_interleave(y, 2, 1)",
    "stack_same": "3 z = torch.stack([y, y])",
    "stack_chunks": "3 p, q = y.chunk(2, 1); z = torch.stack([q, p])",
    "list_index": "3 parts = [y, y.transpose(0, 1)]; z = parts[1]",
    "list_unpack": "3 _, z = [y, y.transpose(0, 1)]",
    "list_append": "3 parts = [y]; parts.append(y); z = torch.stack(parts)",
    "tuple_unpack": "3 pair = (y, y.transpose(0, 1)); _, z = pair",
    "tuple_index": "3 pair = (y, y.transpose(0, 1)); z = pair[1]",
}
VALUE_OPS = {
    **{f"avg_pool{n}d": f"{n + 2} z = F.avg_pool{n}d(y, 2)" for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": f"{n + 2} z = F.adaptive_avg_pool{n}d(y, {[2] * n})" for n in (1, 2, 3)},
    "mean": "3 z = torch.mean(y.relu()).reshape(1, 1)",
    "mean_dim": "3 z = y.mean(1)",
    "mean_keepdim": "4 z = torch.mean(y, [1, 2], True)",
    "nearest1d": "3 z = F.interpolate(y, 12, mode='nearest')",
    "nearest2d": "4 z = F.interpolate(y, 12, mode='nearest')",
    "nearest3d": "5 z = F.interpolate(y, 6, mode='nearest')",
    "linear": "3 z = F.interpolate(y, 12, mode='linear')",
    "bilinear": "4 z = F.interpolate(y, scale_factor=2.0, mode='bilinear')",
    "trilinear": "5 z = F.interpolate(y, 6, mode='trilinear')",
    "bicubic": "4 z = F.interpolate(y, 12, mode='bicubic')",
    "upsample": "4 z = F.upsample(y, (12, 12))",
    "upsample_nearest": "4 z = F.upsample_nearest(y, (12, 12))",
    "upsample_bilinear": "4 z = F.upsample_bilinear(y, (12, 12))",
    "clamp": "3 z = torch.clamp(y, -0.5, 0.7)",
    "clamp_ints": "3 z = y.clamp(-1, 1)",
    "clamp_": "3 z = y.clamp_(-0.5, 0.7)",
    "clamp_twice": "3 z = y.clamp(-0.5, 0.7).flatten(1).clamp(-0.5, 0.7)",
    "hardtanh": "3 z = F.hardtanh(y, -0.5, 0.7)",
    "hardtanh_": "3 z = F.hardtanh_(y, -0.5, 0.7)",
    "hardtanh_inplace": "3 z = F.hardtanh(y, -0.5, 0.7, True)",
    "relu6": "3 z = F.relu6(y)",
    "leaky_relu": "3 z = F.leaky_relu(y, 0.2)",
    "leaky_relu_": "3 z = F.leaky_relu_(y, 0.2)",
    "leaky_relu_inplace": "3 z = F.leaky_relu(y, 0.2, True)",
}
FIXED_RANGE_OPS = {
    "sigmoid": "3 z = torch.sigmoid(y)",
    "functional_sigmoid": "3 z = F.sigmoid(y)",
    "sigmoid_": "3 z = y.sigmoid_()",
    "hardsigmoid": "3 z = F.hardsigmoid(y)",
    "hardsigmoid_inplace": "3 z = F.hardsigmoid(y, True)",
    "tanh": "3 z = torch.tanh(y)",
    "tanh_": "3 z = y.tanh_()",
}
STATEMENTS = {
    f"{call.split('(')[0]}statement": f"3 z = y.flatten(1); z.{call}"
    for call in ("relu_()", "unsqueeze_(0)", "clamp_(-0.5, 0.7)", "sigmoid_()", "tanh_()")
}
OPS = SHAPE_OPS | VALUE_OPS | FIXED_RANGE_OPS | STATEMENTS

# torch's pass calls kernels that do not exist, loses a change in place, or (bicubic) clips an overshoot.
# Float is the only oracle for these.
TORCH_FAILS = {
    "nearest1d",
    "linear",
    "trilinear",
    "bicubic",
    "sigmoid_",
    "tanh_",
    "sigmoid_statement",
    "tanh_statement",
}
TORCH_FAILS |= {
    (name, "scripted")
    for name in ("nearest2d", "nearest3d", "upsample", "upsample_nearest", "clamp_statement")
}
# Readers are pointed at the result of a bare statement, so the wiring differs where the numbers do not.
TORCH_FAILS |= {(name, "scripted") for name in ("relu_statement", "unsqueeze_statement")}


# With 8-bit weights, the sums of the layer after these saturate on a CPU without VNNI.
FILL_ALL_BITS = {*FIXED_RANGE_OPS, "sigmoid_statement", "tanh_statement"}


def build(name, tail):
    rank, code = OPS[name].split(" ", 1)
    inputs = batches(*[4] * (int(rank) - 1), 8)
    body = "\n".join(["y = self.a(x)", *code.split("; ")])
    model = net(f"{body}\nreturn z")
    if tail:
        with torch.no_grad():
            width = model(*inputs[0]).size(-1)
        model = net(f"{body}\nreturn self.b(z)", b=nn.Linear(width, 8))
    return model, inputs


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("how", "tail"), [(how, True) for how in CAPTURES] + [("scripted", False)], ids=[*CAPTURES, "last"]
)
@pytest.mark.parametrize("name", OPS)
def test_op(name, how, tail):
    model, inputs = build(name, tail)
    model = capture(model, how, inputs)
    qconfig = SEVEN_BIT_WEIGHTS if name in FILL_ALL_BITS else None
    if name in TORCH_FAILS or (name, how) in TORCH_FAILS:
        assert_right(model, inputs, {"linear": 1}, qconfig, min_sqnr=15)
    else:
        assert_like_torch(model, inputs, {}, qconfig, min_sqnr=15)


@pytest.mark.parametrize("how", CAPTURES)
@pytest.mark.parametrize("name", ["tanh", "sigmoid", "hardsigmoid"])
def test_a_full_grid_before_8_bit_weights_matches_torch_and_is_warned_of(name, how):
    model, inputs = build(name, tail=True)
    prepared = prepare(capture(model, how, inputs), inputs)
    with pytest.warns(UserWarning, match=f"aten::{name} fills all 8 bits.*without VNNI"):
        ours, debug = convert(OURS, prepared), convert(OURS, prepared, debug=True)
    assert_identical(run(convert(TORCHS, prepared), inputs), run(ours, inputs))
    assert_close(run(model, inputs), run(debug, inputs), 20)  # its float sums cannot saturate


@pytest.mark.parametrize("name", ["tanh_statement", "sigmoid_"])
def test_the_warning_follows_an_op_in_place(name):
    model, inputs = build(name, tail=True)
    with pytest.warns(UserWarning, match="fills all 8 bits"):
        convert(OURS, prepare(torch.jit.script(model), inputs))


@pytest.mark.filterwarnings("error:.*fills all 8 bits")
@pytest.mark.parametrize(("name", "qconfig"), [("tanh", SEVEN_BIT_WEIGHTS), ("hardtanh", None)])
def test_sums_that_cannot_saturate_are_not_warned_of(name, qconfig):
    model, inputs = build(name, tail=True)
    assert_like_torch(torch.jit.script(model), inputs, {"linear": 2}, qconfig)


@pytest.mark.parametrize("how", CAPTURES)
def test_a_chain_of_shape_ops_is_never_dequantized(how):
    body = """
        y = F.max_pool2d(self.a(x), 2).flatten(1).reshape([4, 4, 8]).transpose(0, 1).contiguous()
        p, q = F.dropout(y.view(2, 8, 8), 0.1, False).unsqueeze(0).squeeze(0).chunk(2)
        return self.b(torch.stack([p, q]).permute(0, 2, 1, 3).repeat(1, 1, 2, 1).relu().detach())
    """
    inputs = batches(2, 4, 8, 8)
    final, debug = assert_like_torch(capture(net(body), how, inputs), inputs, {"linear": 2})
    assert (kinds(final)[Q], kinds(final)[DQ]) == (1, 1)
    assert kinds(debug)[Q] == 5  # the input, and each layer's weight and output


@pytest.mark.parametrize("how", CAPTURES)
@pytest.mark.may_warn("fills all 8 bits")
def test_a_chain_of_value_ops_is_never_dequantized(how):
    body = """
        y = F.adaptive_avg_pool2d(F.avg_pool2d(self.a(x), 1), [8, 8])
        y = F.hardtanh(F.leaky_relu(y, 0.5).clamp(-1.0, 1.0), -0.8, 0.8)
        return self.b(torch.mean(F.hardsigmoid(y.tanh()).sigmoid(), 1))
    """
    inputs = batches(2, 4, 8, 8)
    final, debug = assert_like_torch(capture(net(body), how, inputs), inputs, {"linear": 2})
    assert (kinds(final)[Q], kinds(final)[DQ]) == (1, 1)
    assert kinds(debug)["aten::q_scale"] == kinds(debug)["aten::q_zero_point"] >= 6


@pytest.mark.parametrize("query", ["y.size(0)", "y.size()[1]", "y.dim()", "len(y)", "y.numel()"])
def test_metadata_is_read_from_the_quantized_tensor(query):
    inputs = batches(4, 8)
    model = torch.jit.script(net(f"y = self.a(x)\nreturn self.b(y).sin(), {query}"))
    final, _ = assert_like_torch(model, inputs, {"linear": 2})
    assert kinds(final)[DQ] == 1


@pytest.mark.parametrize(
    "call", ["F.max_pool2d(x, 2)", "F.avg_pool2d(x, 2)", "x.sigmoid()", "x.clamp(-1, 1)"]
)
def test_nothing_is_propagated_from_a_float_input(call):
    inputs = batches(2, 4, 16, 16)
    model = net(f"return self.a({call}.flatten(1).view(-1, 8))")
    assert_like_torch(torch.jit.script(model), inputs, {"linear": 1})


@pytest.mark.may_warn("fills all 8 bits")
def test_bare_statements_add_no_pairs():
    body = "y = self.a(x); F.leaky_relu_(y); y.tanh_(); F.hardtanh_(y); y.sigmoid_(); return self.b(y)"
    model, inputs = torch.jit.script(net(body)), batches(4, 8)
    assert_right(model, inputs, {"linear": 2})
    assert kinds(convert(OURS, prepare(model, inputs), debug=True))[Q] == 5
