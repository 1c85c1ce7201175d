"""The eleven like-ops through prepare, calibrate, convert and run, and through lowering."""

import functools
import io

import pytest
import torch
from fx_support import (
    HEALTHY_DB,
    QUANTIZERS,
    STOCK_QUANTIZERS,
    AnnotateEverything,
    Net,
    export,
    input_observers,
    int8_layers,
    name_of,
    nodes,
    quantize,
    randn,
    sqnr,
)

from jitquant import fx

LIKE_OPS = {
    "empty_like": lambda x, **options: torch.empty_like(x, **options),
    "zeros_like": lambda x, **options: torch.zeros_like(x, **options),
    "ones_like": lambda x, **options: torch.ones_like(x, **options),
    "full_like": lambda x, **options: torch.full_like(x, 1.3, **options),
    "rand_like": lambda x, **options: torch.rand_like(x, **options),
    "randn_like": lambda x, **options: torch.randn_like(x, **options),
    "randint_like": lambda x, **options: torch.randint_like(x, 1, 4, **options),
    "new_empty": lambda x, **options: x.new_empty(x.shape, **options),
    "new_zeros": lambda x, **options: x.new_zeros(x.shape, **options),
    "new_ones": lambda x, **options: x.new_ones(x.shape, **options),
    "new_full": lambda x, **options: x.new_full(x.shape, 1.3, **options),
}
CALIBRATION, OTHER_BATCH = randn(16, 2, 3, 8), randn(16, 2, 3, 8)[:5]


def keywords_for(op):
    layout = {} if op.startswith("new_") else {"memory_format": torch.channels_last}
    return {"dtype": torch.float32, "device": "cpu"} | layout


@functools.cache
def case(op, with_keywords, between_layers):
    like = functools.partial(LIKE_OPS[op], **keywords_for(op) if with_keywords else {})

    def between(net, x):
        h = net.a(x)
        made = like(h)
        if "empty" in op:
            made[..., :4] = h[..., 4:]
            made[..., 4:] = 0.5
        return net.b(h + made)

    model = Net(between if between_layers else lambda _, x: like(x))
    return model, export(model, CALIBRATION, dynamic_batch=True)


def seeded(model, x):
    torch.manual_seed(1)
    return model(x)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("with_keywords", [False, True], ids=["plain", "keywords"])
@pytest.mark.parametrize("op", LIKE_OPS)
class TestEachLikeOp:
    def test_alone(self, op, with_keywords, quantizer):
        model, program = case(op, with_keywords, between_layers=False)
        converted = quantize(program, STOCK_QUANTIZERS[quantizer](), (CALIBRATION,))
        expected, actual = seeded(model, OTHER_BATCH), seeded(converted, OTHER_BATCH)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.stride() == expected.stride()
        assert nodes(converted, op)[0].args[0].op == "placeholder"
        if "rand" in op:
            assert sqnr(expected, actual) > HEALTHY_DB
            assert not torch.equal(converted(OTHER_BATCH), converted(OTHER_BATCH))
        elif "empty" not in op:
            assert torch.equal(actual, expected)

    def test_between_layers(self, op, with_keywords, quantizer):
        model, program = case(op, with_keywords, between_layers=True)
        torch.manual_seed(0)
        converted = quantize(program, QUANTIZERS[quantizer](), *[(CALIBRATION,)] * 8)
        assert int8_layers(converted) == [True, True]
        assert sqnr(seeded(model, OTHER_BATCH), seeded(converted, OTHER_BATCH)) > HEALTHY_DB
        assert torch.equal(converted(OTHER_BATCH), converted(OTHER_BATCH)) == ("rand" not in op)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("dtype", [torch.long, torch.bool, torch.float64, torch.float16])
def test_other_dtypes_are_not_observed(dtype, quantizer):
    def function(net, x):
        h = net.a(x)
        made = torch.ones_like(h, dtype=dtype)
        return net.b(h * made.float()), made, h.new_zeros(3, dtype=dtype)

    model, x = Net(function), randn(32, 8)
    converted = quantize(export(model, x), QUANTIZERS[quantizer](), (x,))
    assert sqnr(model(x)[0], converted(x)[0]) > HEALTHY_DB
    torch.testing.assert_close(converted(x)[1:], model(x)[1:], rtol=0, atol=0)


def test_a_layer_output_that_only_gives_a_shape_is_not_observed():
    model = Net(lambda net, x: torch.rand_like(net.a(x)))
    prepared = fx.prepare(export(model, randn(4, 8)), AnnotateEverything())
    assert input_observers(nodes(prepared, "rand_like")[0]) == []


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_constants_stay_exact_through_other_ops(quantizer):
    def function(_, x):
        ones = torch.ones_like(x)
        chosen = torch.where(x > 0, ones, torch.full_like(x, -0.3)).abs().amax()
        return ones.t().tril() * 0.7, chosen, torch.ones(3), torch.full((3,), -0.37)

    model, x = Net(function), randn(4, 8)
    converted = quantize(export(model, x), QUANTIZERS[quantizer](), (x,))
    torch.testing.assert_close(converted(x), model(x), rtol=0, atol=0)


def test_random_like_a_weight_is_not_frozen():
    model = Net(lambda net, x: torch.nn.functional.linear(x, net.a.weight + torch.randn_like(net.a.weight)))
    x = randn(4, 8)
    converted = quantize(export(model, x), None, (x,))
    assert not torch.equal(converted(x), converted(x))


@pytest.mark.parametrize("with_keywords", [False, True], ids=["plain", "keywords"])
@pytest.mark.parametrize("op", LIKE_OPS)
def test_lowering_a_model_that_is_one_like_op(op, with_keywords):
    model, program = case(op, with_keywords, between_layers=False)
    lowered = fx.lower_like_ops(program)
    assert nodes(program.graph_module, op) and not nodes(lowered.graph_module, *LIKE_OPS)
    assert not lowered.constants
    run = lowered.module()
    expected, actual = model(OTHER_BATCH), run(OTHER_BATCH)
    assert (actual.shape, actual.dtype, actual.stride()) == (
        expected.shape,
        expected.dtype,
        expected.stride(),
    )
    if "rand" in op:
        assert not torch.equal(actual, run(OTHER_BATCH))
        assert abs(actual.mean() - expected.mean()) < 0.4 and abs(actual.std() - expected.std()) < 0.3
    elif "empty" not in op:
        assert torch.equal(actual, expected)


def test_lowering_keeps_the_layout_dtype_and_source_line():
    def function(_, x):
        turned = x.permute(2, 0, 1)
        return torch.empty_like(turned), torch.ones_like(turned, dtype=torch.long), x.long().new_full((2,), 3)

    model, x = Net(function), randn(4, 3, 8)
    lowered = fx.lower_like_ops(export(model, x, dynamic_batch=True))
    for expected, actual in zip(model(x[:2]), lowered.module()(x[:2]), strict=True):
        assert (actual.stride(), actual.dtype) == (expected.stride(), expected.dtype)
    (empty,) = nodes(lowered.graph_module, "empty_permuted")
    assert "in forward" in empty.meta["stack_trace"]


def test_lowering_reaches_into_bodies():
    model = Net(
        lambda _, x: torch.cond(
            x.sum() > 0, lambda x: torch.ones_like(x), lambda x: x.new_zeros(x.shape), (x,)
        )
    )
    x = randn(4, 8).abs()
    lowered = fx.lower_like_ops(export(model, x))
    assert not nodes(lowered.graph_module, *LIKE_OPS)
    assert lowered.module()(x).eq(1).all() and lowered.module()(-x).eq(0).all()


def test_a_quantized_model_is_lowered_saved_and_loaded():
    model, program = case("ones_like", with_keywords=False, between_layers=True)
    converted = quantize(program, None, (CALIBRATION,))
    file = io.BytesIO()
    torch.export.save(fx.lower_like_ops(export(converted, CALIBRATION, dynamic_batch=True)), file)
    loaded = torch.export.load(file).module()
    assert "ones" in map(name_of, loaded.graph.nodes) and int8_layers(loaded) == [True, True]
    assert sqnr(model(OTHER_BATCH), loaded(OTHER_BATCH)) > HEALTHY_DB


def test_lowering_refuses_a_module():
    with pytest.raises(TypeError, match="ExportedProgram"):
        fx.lower_like_ops(torch.nn.ReLU())
