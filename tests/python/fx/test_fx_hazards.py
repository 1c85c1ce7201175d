"""Writes, uninitialized tensors, masks, keywords and batch norms, under any quantizer."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from fx_support import (
    AFFINE,
    HEALTHY_DB,
    KEY,
    QUANTIZERS,
    AnnotateEverything,
    Net,
    calibrate,
    config,
    export,
    input_observers,
    int8_layers,
    nodes,
    output_observer,
    quantize,
    randn,
    sqnr,
)
from torch import nn
from torchao.quantization.pt2e import quantizer as pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from jitquant import fx

X = randn(32, 8)
each_quantizer = pytest.mark.parametrize("quantizer", QUANTIZERS)


def by_slices(out, h):
    out[:, :4] = h[:, 4:]
    out[:, 4:] = h[:, :4].relu()
    return out


def through_views(out, h):
    left, right = out.t().chunk(2)
    left.copy_(h.t()[4:])
    right.fill_(0.25).mul_(2)
    return out


def by_index(out, h):
    out[:, torch.arange(0, 8, 2)] = h[:, :4]
    out.index_copy_(1, torch.arange(1, 8, 2), h[:, 4:])
    return out


def by_recurrence(out, h):
    out[:, :4] = h[:, :4]
    out[:, 4:] = out[:, :4].tanh() + h[:, 4:]
    return out


def by_out_keyword(out, h):
    torch.add(h, h.relu(), out=out)
    return out


def half_only(out, h):
    out[:, :4] = h[:, :4]
    return (out * 2)[:, :4].repeat(1, 2)


def by_where(out, h):
    first = torch.arange(8) < 4
    return torch.where(first, h, torch.where(~first, -h, out))


FILLS = [by_slices, through_views, by_index, by_recurrence, by_out_keyword, half_only, by_where]
MAKERS = {
    "zeros_like": torch.zeros_like,
    "empty_like": torch.empty_like,
    "empty": lambda h: torch.empty(h.shape),
    "clone": torch.clone,
}


@functools.cache
def filled(fill, maker):
    model = Net(lambda net, x: net.b(fill(MAKERS[maker](h := net.a(x)), h)))
    return model, export(model, X).run_decompositions({})


@each_quantizer
@pytest.mark.parametrize(
    ("fill", "maker"), [(fill, "empty_like") for fill in FILLS] + [(by_slices, maker) for maker in MAKERS]
)
def test_a_filled_tensor_is_quantized_after_its_writes(fill, maker, quantizer):
    model, program = filled(fill, maker)
    converted = quantize(program, QUANTIZERS[quantizer](), (X,))
    assert int8_layers(converted) == [True, True]
    assert sqnr(model(X), converted(X)) > HEALTHY_DB


@pytest.mark.parametrize(("quantizer", "is_safe"), [("x86", False), ("ours", True)])
def test_stock_prepare_loses_the_writes_unless_the_quantizer_is_ours(quantizer, is_safe):
    model, _ = filled(by_slices, "zeros_like")
    prepared = prepare_pt2e(export(model, X).module(), QUANTIZERS[quantizer]())
    prepared(X)
    assert (sqnr(model(X), convert_pt2e(prepared)(X)) > HEALTHY_DB) == is_safe


@each_quantizer
@pytest.mark.parametrize("fill", [by_slices, by_out_keyword])
def test_prepare_functionalizes_by_itself(fill, quantizer):
    model, _ = filled(fill, "zeros_like")
    converted = quantize(export(model, X), QUANTIZERS[quantizer](), (X,))
    assert int8_layers(converted) == [True, True]
    assert sqnr(model(X), converted(X)) > HEALTHY_DB


def test_only_the_last_write_is_observed():
    prepared = fx.prepare(filled(by_slices, "empty_like")[1], AnnotateEverything())
    writes = nodes(prepared, "slice_scatter")
    assert [output_observer(write) is not None for write in writes] == [False] * (len(writes) - 1) + [True]


@each_quantizer
def test_garbage_that_is_never_overwritten_reaches_no_observer(quantizer):
    model = Net(lambda net, x: (net.b(torch.empty_like(h := net.a(x)) + h), h))
    converted = quantize(export(model, X), QUANTIZERS[quantizer](), (X,))
    assert nodes(converted, "empty_like")
    assert sqnr(model(X)[1], converted(X)[1]) > HEALTHY_DB


@each_quantizer
def test_writes_to_buffers_and_inputs_last(quantizer):
    def function(net, x, out):
        net.total[:4] += 0.25
        out[:, :4] = net.a(x)[:, :4]
        return net.b(x + torch.stack([net.total, net.total]).mean(0))

    model = Net(function, total=torch.zeros(8))
    converted = quantize(model, QUANTIZERS[quantizer](), *[(X, torch.zeros(32, 8)) for _ in range(3)])
    assert model.total.eq(0).all()
    converted.total.zero_()
    for _ in range(3):
        expected, actual = torch.zeros(32, 8), torch.zeros(32, 8)
        assert sqnr(model(X, expected), converted(X, actual)) > HEALTHY_DB
        assert sqnr(expected, actual) > HEALTHY_DB


TOKENS = randn(4, 6, 8)
KEEP = torch.ones(6, 6).tril()


def additive(value):
    return torch.zeros(6, 6).masked_fill(KEEP == 0, value)


def written_mask(net, s, keep):
    mask = torch.zeros_like(s)
    mask[..., 3:] = -1e9
    return s + mask


def written_scores(net, s, keep):
    s[:, keep == 0] = -math.inf
    return s


MASKINGS = {
    "full_like -inf": lambda net, s, keep: s + torch.full_like(s, -math.inf).triu(1),
    "full_like -1e9": lambda net, s, keep: s + torch.full_like(s, -1e9).triu(1),
    "full_like -1e4": lambda net, s, keep: s + torch.full_like(s, -1e4).triu(1),
    "masked_fill": lambda net, s, keep: s.masked_fill(keep != 1, -1e4),
    "where": lambda net, s, keep: torch.where(keep > 0, s, torch.finfo(s.dtype).min),
    "where tensor": lambda net, s, keep: torch.where(keep > 0, s, torch.tensor(-1e9)),
    "mul": lambda net, s, keep: s + (1 - keep) * -1e9,
    "mul ints": lambda net, s, keep: s + (1 - keep.long()) * -10000,
    "mul and sub": lambda net, s, keep: s * keep - 1e4 * (1 - keep),
    "alpha": lambda net, s, keep: torch.add(s, 1 - keep, alpha=-1e9),
    "log": lambda net, s, keep: s + (keep > 0).float().log(),
    "pad": lambda net, s, keep: F.pad(s[..., :4], (0, 2), value=-1e9),
    "buffer": lambda net, s, keep: s + net.mask[None, :6],
    "modest buffer": lambda net, s, keep: s + net.modest,
    "scaled later": lambda net, s, keep: ((s + net.mask) / 2).view(4, -1).view(4, 6, 6),
    "baddbmm": lambda net, s, keep: torch.baddbmm(net.mask, s, s, alpha=0.1),
    "written mask": written_mask,
    "written scores": written_scores,
}


def attention(masking, weigh=lambda s: s.softmax(-1)):
    def function(net, x, mask):
        h = net.a(x)
        return net.b(weigh(masking(net, h @ h.transpose(1, 2) / 4, mask)) @ h)

    return Net(function, mask=additive(-math.inf), modest=additive(-100.0))


@functools.cache
def masked(name):
    model = attention(MASKINGS[name])
    return model, export(model, TOKENS, KEEP)


def assert_healthy(model, program, quantizer, *inputs):
    converted = quantize(program, QUANTIZERS[quantizer](), inputs)
    assert int8_layers(converted) == [True, True]
    assert sqnr(model(*inputs), converted(*inputs)) > HEALTHY_DB


@pytest.mark.parametrize("quantizer", ["ours", "everything"])
@pytest.mark.parametrize("name", MASKINGS)
def test_a_mask_stays_in_float_up_to_the_softmax(name, quantizer):
    assert_healthy(*masked(name), quantizer, TOKENS, KEEP)


@each_quantizer
def test_a_mask_input_is_known_even_if_its_example_masks_nothing(quantizer):
    model = attention(lambda net, s, mask: s + mask[None])
    program = export(model, TOKENS, torch.zeros(6, 6))
    assert_healthy(model, program, quantizer, TOKENS, additive(-1e9))


@pytest.mark.parametrize(
    "weigh",
    [
        lambda s: (e := (s - s.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True),
        lambda s: s.log_softmax(-1).exp(),
        torch.sigmoid,
        torch.relu,
        lambda s: s.amax(-1, keepdim=True).expand(-1, -1, 6),
    ],
    ids=["spelled out", "log_softmax", "sigmoid", "relu", "amax"],
)
@pytest.mark.parametrize("quantizer", ["ours", "everything"])
def test_masks_for_other_ops_than_softmax(weigh, quantizer):
    model = attention(MASKINGS["masked_fill"], weigh)
    assert_healthy(model, export(model, TOKENS, KEEP), quantizer, TOKENS, KEEP)


def test_the_mask_of_fused_attention():
    model = Net(lambda net, x, mask: net.b(F.scaled_dot_product_attention(h := net.a(x), h, h, mask)))
    assert_healthy(model, export(model, TOKENS, torch.zeros(6, 6)), "everything", TOKENS, additive(-1e9))


def test_masked_logits_are_returned_unharmed():
    model = Net(lambda net, x: net.a(x).masked_fill(torch.arange(8) > 3, -1e9))
    converted = quantize(export(model, X), AnnotateEverything(), (X,))
    assert sqnr(model(X)[:, :4], converted(X)[:, :4]) > HEALTHY_DB
    assert converted(X)[:, 4:].eq(-1e9).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: (net.a(x) + net.b.bias).softmax(-1),
        lambda net, x: (net.a(x) + x).softmax(-1),
        lambda net, x: net.a(x * 32768 + x),
    ],
    ids=["bias", "residual", "scaled input"],
)
def test_what_is_no_mask_is_quantized(function):
    (add,) = nodes(fx.prepare(export(Net(function), X)), "add")
    assert len(input_observers(add)) == 2 and output_observer(add)


def test_specs_that_hang_on_a_removed_one_are_repaired():
    def bias(layer):
        edges = [(source, layer) for source in layer.args[:2]]
        return pt2e.DerivedQuantizationSpec(edges, derive, torch.int32, -(2**31), 2**31 - 1, AFFINE.qscheme)

    def derive(observers):
        scales = [observer.calculate_qparams()[0] for observer in observers]
        return scales[0] * scales[1], torch.zeros(1, dtype=torch.int32)

    def function(net, x):
        h = net.a(x)
        return h.masked_fill(x > 1, -1e9).relu() + net.b(torch.ones_like(h))

    model = Net(function)
    prepared = fx.prepare(export(model, X), fx.Quantizer(config(weight=AFFINE, bias=bias)))
    assert [len(layer.meta[KEY].input_qspec_map) for layer in nodes(prepared, "linear")] == [3, 1]
    calibrate(prepared, (X,))
    assert sqnr(model(X), convert_pt2e(prepared)(X)) > HEALTHY_DB


@each_quantizer
def test_keywords_that_are_nodes(quantizer):
    def function(net, x):
        h = net.a(x)
        steps = torch.searchsorted(net.edges, x.new_ones(8), sorter=net.edges.argsort())
        return net.b(torch.add(h, h.tanh() / 16, alpha=x.shape[0])), steps

    model = Net(function, edges=torch.tensor([2.0, -1.0, 0.0]))
    converted = quantize(export(model, X, dynamic_batch=True), QUANTIZERS[quantizer](), (X,))
    assert int8_layers(converted) == [True, True]
    assert sqnr(model(X[:20])[0], converted(X[:20])[0]) > HEALTHY_DB
    assert torch.equal(model(X)[1], converted(X)[1])


def trained_norm(kind, channels, **options):
    norm = kind(channels, **options)
    for seed, tensor in enumerate([*norm.parameters(), norm.running_mean, norm.running_var]):
        tensor.data = randn(channels, seed=seed).abs() + 0.5
    return norm


BATCH_NORMS = {
    "plain": (lambda net, x: net.norm(net.conv(x)), 0),
    "in place": (lambda net, x: net.norm(net.conv(x)).relu_(), 0),
    "shared conv": (lambda net, x: net.norm(net.conv(x)) + net.bare(net.conv(-x)) + net.conv(x * x), 0),
    "computed weight": (lambda net, x: net.norm(F.conv2d(x, net.conv.weight * 2)), 0),
    "grouped transposed": (lambda net, x: net.norm(net.up(x)), 0),
    "linear": (lambda net, x: net.flat(net.a(x.flatten(0, 2))), 0),
    "linear on tokens": (lambda net, x: net.flat(net.a(x.flatten(0, 1))), 1),
    "conv with two users": (lambda net, x: net.norm(h := net.conv(x)) + h, 1),
}


@pytest.mark.parametrize("name", BATCH_NORMS)
def test_batch_norm_is_folded_only_where_that_is_exact(name):
    function, norms_left = BATCH_NORMS[name]
    model = Net(
        function,
        conv=nn.Conv2d(4, 4, 3),
        up=nn.ConvTranspose2d(4, 4, 2, groups=2, bias=False),
        norm=trained_norm(nn.BatchNorm2d, 4),
        bare=trained_norm(nn.BatchNorm2d, 4, affine=False),
        flat=trained_norm(nn.BatchNorm1d, 8),
    )
    x = randn(2, 4, 8, 8)
    prepared = fx.prepare(export(model, x))
    assert len(nodes(prepared, "batch_norm", "_native_batch_norm_legit_no_training")) == norms_left
    torch.testing.assert_close(prepared(x), model(x), rtol=1e-4, atol=1e-4)
