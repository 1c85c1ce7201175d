"""Branches that torch's pass handles."""

import pytest
import torch
from support import conv, fc, images, kinds, module, rows, with_each
from torch import nn

from passes.harness import DQ, SEVEN_BIT_WEIGHTS, Q, assert_like_torch, net

BODIES = {
    "layer_in_each_arm": ("return self.a(x) if flag else self.b(x)", {"linear": 2}),
    "layer_after": ("return self.c(self.a(x) if flag else self.b(x))", {"linear": 3}),
    "fused_in_each_arm": (
        "return self.c(self.a(x).relu() if flag else self.b(x).relu())",
        {"linear_relu": 2, "linear": 1},
    ),
    "shape_ops_in_each_arm": (
        """
        y = self.a(x)
        z = y.reshape([2, 8, 8]) if flag else y.view(4, 4, 8).transpose(0, 1)
        return self.b(z)
        """,
        {"linear": 2},
    ),
    "value_ops_in_each_arm": (
        """
        y = self.a(x)
        return self.b(y.tanh() if flag else F.leaky_relu(y, 0.5))
        """,
        {"linear": 2},
    ),
    "one_arm_passes_through": (
        """
        y = self.a(x)
        if flag:
            y = self.b(y)
        return self.c(y)
        """,
        {"linear": 3},
    ),
    "float_in_each_arm": ("return self.a(x.sin() if flag else x.cos())", {"linear": 1}),
    "nested": (
        """
        if flag:
            y = self.a(x) if x.size(0) > 8 else self.b(x)
        else:
            y = self.c(x)
        return y
        """,
        {"linear": 3},
    ),
    "early_return": (
        """
        if flag:
            return self.a(x)
        return self.c(self.b(x))
        """,
        {"linear": 3},
    ),
    "raise_in_one_arm": (
        """
        y = self.a(x)
        if y.dim() != 2:
            raise ValueError("not a matrix")
        return self.b(y)
        """,
        {"linear": 2},
    ),
    "add_in_each_arm": (
        """
        p, q = self.a(x), self.b(x)
        return self.c(p + q if flag else p * q)
        """,
        {"linear": 3, "add": 1, "mul": 1},
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_branch(name):
    body, expected = BODIES[name]
    inputs = with_each(rows(), True, False)
    if name == "nested":
        inputs.append((torch.randn(8, 8), True))
    layers = {"c": fc()} if "self.c" in body else {}
    model = torch.jit.script(net(body, "x, flag: bool", **layers))
    assert_like_torch(model, inputs, expected, SEVEN_BIT_WEIGHTS if "tanh" in body else None, min_sqnr=15)


@pytest.mark.filterwarnings("ignore::UserWarning")  # each instance has an arm that never runs
@pytest.mark.parametrize("skip", [True, False])
def test_branch_on_an_attribute_in_two_instances_of_a_block(skip):
    class Block(nn.Module):
        def __init__(self, skip):
            super().__init__()
            self.skip, self.conv = skip, conv()

        def forward(self, x):
            return self.conv(x) + x if self.skip else self.conv(x)

    model = torch.jit.script(nn.Sequential(Block(skip), Block(not skip)).eval())
    final, _ = assert_like_torch(model, images(), {"conv2d": 2, "add": 1})
    assert (kinds(final)[Q], kinds(final)[DQ]) == (1, 1)


def test_functional_linear_fuses_in_both_arms():
    def forward(self, x, flag: bool):
        return torch.nn.functional.linear(x, self.v) if flag else torch.nn.functional.linear(x, self.w)

    model = torch.jit.script(module(forward, v=torch.randn(8, 8), w=torch.randn(8, 8)))
    assert_like_torch(model, with_each(rows(), True, False), {"linear": 2})
