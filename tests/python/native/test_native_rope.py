"""The spellings of rotary position embeddings."""

import pytest
import torch
from pipeline.tools import compiled
from torch import nn

from native.tools import calls, native, torch_ops

HALVES, NEIGHBOURS = "a, b = y[..., :10], y[..., 10:]", "a, b = y[..., ::2], y[..., 1::2]"
ROTATED = "[a * c - b * s, b * c + a * s]"


def rotating(split, formula):
    body = f"""
y = self.q(x).view(x.size(0), x.size(1), 3, 20)
table, wide = self.table[: x.size(1)], self.wide[: x.size(1)]
c, s, cos, sin = table[..., 0], table[..., 1], wide[:, 0:1], wide[:, 1:2]
{split}
return {formula}"""
    tables = {"table": torch.randn(9, 1, 10, 2), "wide": torch.randn(9, 2, 20)}
    model = compiled(body.strip(), q=nn.Linear(8, 60), **tables)
    return native(model, [(torch.randn(2, 7, 8),), (torch.randn(1, 1, 8),)], 35)


@pytest.mark.parametrize(
    ("split", "formula"),
    [
        (HALVES, "sin * torch.cat([-b, a], 3) + cos * y"),
        ("a, b = y.chunk(2, -1)", "y * cos - torch.cat([-b, a], -1) * sin"),
        ("a, b = y.split(10, 3)", "y * cos + torch.cat([b, -a], -1) * sin"),
        ("a, b = y.narrow(3, 0, 10), y[..., -10:]", f"torch.cat({ROTATED}, -1)"),
        (HALVES, "torch.cat([a * c + b * s, a * (-s) + b * c], 3)"),
        (NEIGHBOURS, "y * cos + torch.stack([-b, a], -1).flatten(-2) * sin"),
        (NEIGHBOURS, f"torch.stack({ROTATED}, -1).flatten(3)"),
        (NEIGHBOURS, f"torch.stack({ROTATED}, -1)"),
        (
            "a, b = y.unflatten(-1, (10, 2)).unbind(-1)",
            "y * cos + torch.stack([-b, a], -1).flatten(-2) * sin",
        ),
        (
            "p = y.reshape(x.size(0), x.size(1), 3, 10, 2)",
            "torch.stack([table[..., 0] * p[..., 0] - p[..., 1] * table[..., 1], "
            "p[..., 1] * table[..., 0] + p[..., 0] * table[..., 1]], -1).flatten(3)",
        ),
    ],
)
def test_each_spelling_is_one_call(split, formula):
    result = rotating(split, formula)
    assert calls(result) == {"linear": 1, "rotate": 1} and torch_ops(result) <= {"neg"}


@pytest.mark.parametrize(
    ("split", "formula"),
    [
        (HALVES, "y * cos + torch.cat([b, a], -1) * sin"),
        (HALVES, "y * cos + torch.cat([-a, b], -1) * sin"),
        (HALVES, "torch.cat([-b, a], -1) * sin - y * cos"),
        ("a, b = y[..., :12], y[..., 12:]", "y * cos + torch.cat([-b, a], -1) * sin"),
        (HALVES, f"torch.stack({ROTATED}, -1).flatten(3)"),
        (NEIGHBOURS, f"torch.cat({ROTATED}, -1)"),
        (HALVES, "torch.cat([a * c - b * s, b * s + a * c], -1)"),
        (HALVES, "torch.cat([a * c + b * s, b * c + a * s], -1)"),
        (HALVES, f"torch.cat({ROTATED}, -2)"),
    ],
)
def test_a_formula_that_only_looks_like_it_keeps_its_values(split, formula):
    assert "rotate" not in calls(rotating(split, formula))
