"""cond, while_loop and scan: their bodies are quantized, and hazards are followed through them."""

import copy
import functools

import pytest
import torch
from fx_support import (
    HEALTHY_DB,
    QUANTIZERS,
    Net,
    export,
    input_observers,
    int8_layers,
    nodes,
    output_observer,
    quantize,
    randn,
    sqnr,
)
from torch._higher_order_ops import scan
from torchao.quantization.pt2e import ObserverBase
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from jitquant import fx

X = randn(32, 8) + 0.3
BOTH_WAYS = (X,), (-X,)


def repeat(step, *state):
    def body(i, *state):
        return i + 1, *step(i, *state)

    return torch.while_loop(lambda i, *state: i < 2, body, (torch.tensor(0), *state))[1:]


def branches(net, x):
    return torch.cond(x.sum() > 0, lambda x, y: net.a(x) + y, lambda x, y: net.b(y), (x, x.tanh()))


def loop(net, x):
    return repeat(lambda i, h: [net.a(h) + h], x)[0]


def branch_in_loop(net, x):
    return repeat(lambda i, h: [torch.cond(i > 0, lambda h: net.a(h), lambda h: net.b(h), (h,))], x)[0]


def loop_in_branch(net, x):
    return torch.cond(x.sum() > 0, lambda x: loop(net, x), lambda x: net.b(x), (x,))


def scanned(net, x):
    def step(h, row):
        h = net.a(h + row).tanh()
        return h, h.clone()

    return scan(step, torch.zeros(8, 8), x.view(4, 8, 8))[1]


def write_in_branch(net, x):
    def fill(x):
        out = torch.empty_like(x)
        out[:, :4], out[:, 4:] = x[:, 4:], x[:, :4]
        return net.a(out)

    return torch.cond(x.sum() > 0, fill, lambda x: net.b(x), (x,))


def empty_filled_by_loop(net, x):
    def step(i, out):
        return [out.index_copy(0, i[None], net.a(x * (i + 1))[None])]

    return net.b(repeat(step, x.new_empty(2, 32, 8))[0])


def mask_into_loop(net, x):
    mask = torch.full_like(x, -1e9).triu(3)
    return repeat(lambda i, h: [(net.a(h) + mask).softmax(-1) + h], x)[0]


def mask_out_of_branch(net, x):
    def hide(h):
        return h.masked_fill(torch.arange(8) > 3, -1e9)

    return net.b(torch.cond(x.sum() > 0, hide, lambda h: -h, (net.a(x),)).softmax(-1))


@functools.cache
def case(function):
    return export(Net(function), X)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize(
    "function",
    [
        branches,
        loop,
        branch_in_loop,
        loop_in_branch,
        scanned,
        write_in_branch,
        empty_filled_by_loop,
        mask_into_loop,
        mask_out_of_branch,
    ],
)
def test_bodies_are_quantized(function, quantizer):
    program = case(function)
    converted = quantize(program, QUANTIZERS[quantizer](), *BOTH_WAYS)
    assert int8_layers(converted) and all(int8_layers(converted))
    assert not any(isinstance(module, ObserverBase) for module in converted.modules())
    for (x,) in BOTH_WAYS:
        assert sqnr(program.module()(x), converted(x)) > HEALTHY_DB


def test_operands_share_qparams():
    (cond,) = nodes(fx.prepare(case(branches)), "cond")
    first, second = input_observers(cond)
    assert first is second


def test_a_loop_output_shares_with_its_input():
    (node,) = nodes(fx.prepare(case(loop)), "while_loop")
    (result,) = node.users
    assert [output_observer(result)] == input_observers(node)


@pytest.mark.parametrize("function", [branches, branch_in_loop])
def test_the_result_stores_int8_weights_and_exports_again(function):
    prepared = fx.prepare(case(function))
    for inputs in BOTH_WAYS:
        prepared(*inputs)
    converted = convert_pt2e(copy.deepcopy(prepared))
    program = export(converted, X)
    assert [tensor.dtype for tensor in program.state_dict.values() if tensor.dim() == 2] == [torch.int8] * 2
    assert torch.equal(program.module()(-X), converted(-X))


def test_a_branch_that_calibration_missed_stays_in_float():
    program = case(branches)
    with pytest.warns(UserWarning, match="never ran the body 'false_graph_0'"):
        converted = quantize(program, None, (X,))
    assert int8_layers(converted) == [True, False]
    assert sqnr(program.module()(-X), converted(-X)) > 20


def test_skip_reaches_into_bodies():
    converted = quantize(case(branches), fx.Quantizer(skip=["a"]), *BOTH_WAYS)
    assert int8_layers(converted) == [False, True]


def test_check_names_the_body():
    found = {(hazard.node, hazard.kind) for hazard in fx.check(case(write_in_branch))}
    assert {("true_graph_0.empty_like", "uninitialized"), ("true_graph_0.copy_", "write")} <= found
