"""Modules that torch's pass gets wrong, refuses or crashes on. Float is the oracle.

The faults with embedding bags are in test_embedding_bags.py, and time is measured by benchmarks/scaling.py.
"""

import pytest
import torch
from support import (
    assert_close,
    batches,
    chain,
    conv,
    fc,
    images,
    kinds,
    reloaded,
    rows,
    run,
    script,
    with_each,
)
from torch import nn
from torch.jit._recursive import wrap_cpp_module

from passes.harness import (
    CAPTURES,
    DQ,
    DYNAMIC,
    OURS,
    STATIC,
    assert_right,
    capture,
    convert,
    net,
    objects,
    observers,
    prepare,
    qparams,
    scripted_qconfigs,
    type_groups,
)

both_modes = pytest.mark.parametrize("quant_type", [STATIC, DYNAMIC], ids=["static", "dynamic"])


def test_the_named_method_is_inlined_and_propagated():
    @torch.jit.export
    def encode(self, x):
        return self.a(x).flatten()

    def forward(self, x):
        return self.b(x)

    model, inputs = script(forward, encode, b=nn.Softsign()), rows()
    result = convert(OURS, prepare(model, inputs, method="encode"), debug=True, method="encode")
    graph = result._c._get_method("encode").graph
    assert graph.findNode("prim::CallMethod") is None
    assert graph.findNode("aten::flatten").inputsAt(0).node().kind() != DQ
    assert result.graph.findNode("prim::CallMethod") is not None
    methods = ["forward", "encode"]
    assert_close(run(model, inputs, methods), run(reloaded(result), inputs, methods))


BRANCHES = {
    "if_result_has_a_float_user": (
        """
        y = x.sin() if flag else x.cos()
        return [self.a(y), y.exp()]
        """,
        1,
    ),
    "if_with_two_outputs": (
        """
        p, q = self.a(x), self.b(x)
        if flag:
            u, v = p.flatten().view(-1, 8), q
        else:
            u, v = q.flatten().view(-1, 8), p
        return [u, v.sin()]
        """,
        2,
    ),
    "if_with_two_float_outputs": (
        """
        if flag:
            u, v = x.sin(), x.cos()
        else:
            u, v = x.cos(), x.sin()
        return [self.a(u), self.b(v)]
        """,
        2,
    ),
    "loop_reads_a_quantized_value": (
        """
        y, total = self.a(x), torch.zeros(128)
        for _ in range(3 if flag else 1):
            total = total - y.flatten()
        return total
        """,
        1,
    ),
    "loop_carries_a_quantized_value": (
        """
        y = self.a(x)
        for _ in range(3 if flag else 0):
            y = y.sin()
        return self.b(y)
        """,
        2,
    ),
}


@both_modes
@pytest.mark.parametrize("name", BRANCHES)
def test_control_flow(quant_type, name):
    body, layers = BRANCHES[name]
    model = torch.jit.script(net(body, "x, flag: bool"))
    assert_right(model, with_each(rows(), True, False), {"linear": layers}, None, quant_type)


CHANGES = {
    "add_as_a_statement": "y = self.a(x); y.add_(self.b(x)); return y",
    "neg_as_a_statement": "y = self.a(x); y.neg_(); return y",
    "through_a_view": "y = self.a(x); y.view(-1).neg_(); return y",
    "seen_by_an_earlier_view": "y = self.a(x); v = y.flatten(); y.neg_(); return v",
    "slice_assignment": "y = self.a(x); y[:, :4] = 0.0; return self.b(y)",
    "argument": "y = self.a(x); x.zero_(); return y",
    "between_two_layers": "h = x.sin(); y = self.a(h); h.neg_(); return y - self.b(h)",
}


@both_modes
@pytest.mark.parametrize("name", CHANGES)
def test_changes_in_place_are_kept(quant_type, name):
    model = torch.jit.script(net(CHANGES[name].replace("; ", "\n")))
    assert_right(model, rows(), {"linear": 1} if quant_type == DYNAMIC else {}, None, quant_type)


def test_a_large_scalar_added_in_place():
    # torch's finalize would make add_scalar_out of this, which is wrong if the zero point leaves 0..255.
    model, inputs = torch.jit.script(net("y = self.a(x)\ny += 3\nreturn y")), rows()
    assert_close(run(model, inputs), run(reloaded(convert(OURS, prepare(model, inputs))), inputs))


@pytest.mark.parametrize("how", CAPTURES)
def test_a_tuple_of_quantized_outputs_can_be_loaded_again(how):
    assert_right(capture(net("return self.a(x), self.b(x)"), how, rows()), rows(), {"linear": 2})


def test_a_buffer_changed_in_place_keeps_its_state():
    model = torch.jit.script(
        net("self.total.add_(self.a(x))\nreturn self.total.sin()", total=torch.zeros(16, 8))
    )
    inputs = rows()
    prepared = prepare(reloaded(model), inputs)
    prepared.total.zero_()
    assert_close(run(model, inputs), run(reloaded(convert(OURS, prepared, debug=True)), inputs), 15)


RANGES = {
    "stack": lambda: (net("return torch.stack([self.a(x), self.b(x.sin() * 30.0)])"), rows()),
    "steep_leaky_relu": lambda: (net("return F.leaky_relu(self.a(x), 5.0)"), rows()),
    "negative_leaky_relu": lambda: (net("return F.leaky_relu(self.a(x), -5.0)"), rows()),
    "divisor_override": lambda: (
        nn.Sequential(conv(), nn.ReLU(), nn.AvgPool2d(4, divisor_override=1)).eval(),
        images(),
    ),
    "clamp_outside_the_range": lambda: (net("return self.a(x).clamp(10.0, 20.0)"), batches(4, 8)),
}


@pytest.mark.parametrize("how", CAPTURES)
@pytest.mark.parametrize("name", RANGES)
def test_an_output_that_can_leave_the_range_does_not_inherit_it(how, name):
    model, inputs = RANGES[name]()
    assert_right(capture(model, how, inputs), inputs, {"": 1})


def assert_same_slots(model, first, second):
    assert any({first, second} <= set(group) for group in type_groups(model))
    names = [name.split("/") for name in qparams(model)]
    slots = [[name for path, name in names if path == wanted] for wanted in (first, second)]
    assert slots[0] == slots[1] != []


@both_modes
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_uncalled_instance_gets_the_slots_of_its_type(quant_type):
    model, inputs = torch.jit.script(net("return self.a(x)", spare=fc())), rows()
    # torch's prepare adds the observer to the shared type, but not to the spare object. Whatever reads
    # that slot crashes, so the prepared module must not be wrapped for Python, printed or saved.
    qconfigs = scripted_qconfigs(None, quant_type)
    prepared = torch._C._jit_pass_insert_observers(model._c, "forward", qconfigs, False, quant_type)
    for args in inputs:
        prepared._get_method("forward")(*args)

    result = wrap_cpp_module(OURS(prepared, "forward", False, False, quant_type))
    assert not observers(result)
    assert torch.equal(objects(result)["spare"].getattr("weight"), model.spare.weight)
    assert_same_slots(result, "a", "spare")
    assert_close(run(model, inputs), run(reloaded(result), inputs))


@both_modes
def test_an_instance_that_only_another_method_calls_gets_its_own_values(quant_type):
    @torch.jit.export
    def encode(self, x):
        return self.a(x)

    def forward(self, x):
        return self.b(self.encode(x))

    model, inputs = script(forward, encode), rows()
    model.b.weight.data *= 10
    result = convert(OURS, prepare(model, inputs, None, quant_type), quant_type, debug=True, method="encode")
    assert_same_slots(result, "a", "b")
    methods = ["forward", "encode"]
    assert_close(run(model, inputs, methods), run(reloaded(result), inputs, methods))


def test_a_dynamic_weight_that_depends_on_the_input_stays_in_float():
    model = torch.jit.script(net("return F.linear(self.a(x), x.sin())"))
    assert (
        kinds(assert_right(model, rows(), {"linear_dynamic": 1}, None, DYNAMIC))["quantized::linear_dynamic"]
        == 1
    )


def test_a_long_chain_does_not_exhaust_the_stack():
    model = chain(fc(), *[nn.Flatten() for _ in range(300)], fc())
    assert_right(model, rows(), {"linear": 2})


def test_a_change_through_a_view_of_an_observed_argument():
    body = "z = self.a(x); v = x[:, :8]; w = v.t().t(); v.neg_(); return [z, self.b(w)]"
    inputs = rows()
    assert_right(torch.jit.script(net(body)), inputs, {"linear": 1})


@pytest.mark.parametrize("statement", ["y.mul_(-2.0)", "F.leaky_relu_(y, 0.1)"])
def test_a_kernel_that_works_in_place_does_not_overtake_a_reader(statement):
    model, inputs = torch.jit.script(net(f"y = self.a(x); z = y.sin(); {statement}; return [z, y]")), rows()
    prepared = prepare(model, inputs)
    assert_close(run(model, inputs), run(reloaded(convert(OURS, prepared)), inputs))
