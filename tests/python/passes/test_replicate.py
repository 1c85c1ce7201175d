"""The three replication passes on small graphs: each sets up its invariant and keeps the numbers."""

import pytest
import torch
from support import assert_identical, nodes
from torch.testing import FileCheck

from jitquant import passes
from passes.harness import CHOOSE, DQ, Q


def graph_of(body):
    return torch._C.parse_ir(
        """
        graph(%x : Tensor, %flag : bool):
          %scale : float = prim::Constant[value=0.05]()
          %zero : int = prim::Constant[value=128]()
          %quint8 : int = prim::Constant[value=13]()
          %two : int = prim::Constant[value=2]()
          %true : bool = prim::Constant[value=1]()"""
        + body
    )


def results(graph):
    function = torch._C._create_function_from_graph("test", graph.copy())
    return [function(torch.linspace(-3, 3, 64), flag) for flag in (True, False)]


def apply(replicate, body):
    graph = graph_of(body)
    want = results(graph)
    replicate(graph)
    graph.lint()
    assert_identical(want, results(graph))
    return graph


def order(graph):
    return [node.kind() for node in nodes(graph) if node.kind() != "prim::Constant"]


DEQUANTIZED = """
          %q : Tensor = aten::quantize_per_tensor(%x, %scale, %zero, %quint8)
          %d : Tensor = aten::dequantize(%q)"""
USERS = {
    "one": (
        1,
        """
          %r : Tensor = aten::sin(%d)
          return (%r)""",
    ),
    "two": (
        2,
        """
          %s : Tensor = aten::sin(%d)
          %r : Tensor = aten::mul(%s, %d)
          return (%r)""",
    ),
    "both_sides": (
        2,
        """
          %r : Tensor = aten::mul(%d, %d)
          return (%r)""",
    ),
    "in_branches": (
        3,
        """
          %s : Tensor = prim::If(%flag)
            block0():
              %t : Tensor = aten::sin(%d)
              -> (%t)
            block1():
              -> (%d)
          %r : Tensor = aten::mul(%s, %d)
          return (%r)""",
    ),
    "in_a_loop": (
        2,
        """
          %r : Tensor = prim::Loop(%two, %true, %d)
            block0(%i : int, %h : Tensor):
              %t : Tensor = aten::mul(%h, %d)
              -> (%true, %t)
          return (%r)""",
    ),
}


@pytest.mark.parametrize("name", USERS)
def test_each_use_gets_a_dequantize_in_its_own_block(name):
    count, body = USERS[name]
    graph = apply(passes.replicate_dequantize, DEQUANTIZED + body)
    found = graph.findAllNodes(DQ)
    assert len(found) == count
    for node in found:
        (use,) = node.output().uses()
        assert use.user.owningBlock() == node.owningBlock()
    assert order(graph) == order(apply(torch._C._jit_pass_replicate_dequantize, DEQUANTIZED + body))


def test_a_dequantize_that_is_changed_in_place_stays_shared():
    body = """
          %s : Tensor = aten::neg_(%d)
          %r : Tensor = aten::sin(%d)
          return (%r)"""
    assert len(apply(passes.replicate_dequantize, DEQUANTIZED + body).findAllNodes(DQ)) == 1


QUANTIZED_IF = """
          %y : Tensor = prim::If(%flag)
            block0():
              %s : Tensor = aten::sin(%x)
              -> (%s)
            block1():
              %c : Tensor = aten::cos(%x)
              -> (%c)
          %q : Tensor = aten::quantize_per_tensor(%y, %scale, %zero, %quint8)
          %d : Tensor = aten::dequantize(%q)"""


def test_quantize_moves_to_the_end_of_each_branch():
    graph = apply(passes.replicate_quantize, QUANTIZED_IF + "\n          return (%d)")
    assert order(graph) == ["prim::If", "aten::sin", Q, "aten::cos", Q, DQ]


def test_other_users_of_the_if_still_read_float():
    body = """
          %r : Tensor = aten::mul(%d, %y)
          return (%r)"""
    graph = apply(passes.replicate_quantize, QUANTIZED_IF + body)
    assert graph.findNode("aten::mul").inputsAt(1).node().kind() == "prim::If"


def test_quantize_moves_into_nested_branches_with_several_outputs():
    body = """
          %y : Tensor, %z : Tensor = prim::If(%flag)
            block0():
              %t : Tensor = prim::If(%flag)
                block0():
                  %s : Tensor = aten::sin(%x)
                  -> (%s)
                block1():
                  %n : Tensor = aten::neg(%x)
                  -> (%n)
              -> (%x, %t)
            block1():
              %c : Tensor = aten::cos(%x)
              -> (%x, %c)
          %q : Tensor = aten::quantize_per_tensor(%z, %scale, %zero, %quint8)
          %d : Tensor = aten::dequantize(%q)
          %r : Tensor = aten::mul(%d, %y)
          return (%r)"""
    graph = apply(passes.replicate_quantize, body)
    assert sorted(node.inputsAt(0).node().kind() for node in graph.findAllNodes(Q)) == [
        "aten::cos",
        "aten::neg",
        "aten::sin",
    ]


def test_quantize_stays_if_its_scale_depends_on_the_if():
    body = QUANTIZED_IF.replace(
        "%q : Tensor = aten::quantize_per_tensor(%y, %scale, %zero,",
        """%a : float, %b : int = aten::_choose_qparams_per_tensor(%y, %true)
          %q : Tensor = aten::quantize_per_tensor(%y, %a, %b,""",
    )
    graph = apply(passes.replicate_quantize, body + "\n          return (%d)")
    assert order(graph) == ["prim::If", "aten::sin", "aten::cos", CHOOSE, Q, DQ]


TRIPLE = """
          %a : float, %b : int = aten::_choose_qparams_per_tensor(%x, %true)
          %q : Tensor = aten::quantize_per_tensor(%x, %a, %b, %quint8)
          %d : Tensor = aten::dequantize(%q)"""


@pytest.mark.parametrize("name", ["one", "two", "in_branches"])
def test_each_user_gets_its_own_triple(name):
    count, body = USERS[name]
    graph = apply(passes.replicate_choose_qparams, TRIPLE + body)
    FileCheck().check_count(CHOOSE, count, exactly=True).run(str(graph))
    for kind in (CHOOSE, Q, DQ):
        assert all(len(value.uses()) == 1 for node in graph.findAllNodes(kind) for value in node.outputs())
