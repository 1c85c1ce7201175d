"""A result with many branches calls them as functions, so that it loads in linear time."""

import re

import pytest
import torch
from support import assert_close, batches, kernels, reloaded, run, with_each
from torch import nn
from torch.jit.mobile import _load_for_lite_interpreter

from pipeline.tools import compiled, dynamic, records, tracks

# Branches with several results, an optional, a list that grows, and an error.
BLOCK = """parts: list[Tensor] = []
if x.size(0) > 100:
    raise ValueError('too many rows')
if n > 0:
    y = self.a(x).tanh()
    parts.append(y * y)
    y, skip = y.sin() + y, None if n > 1 else y
else:
    y, skip = x.cos().sin(), x
return x + 0.1 * (y if skip is None else y * skip) + 0.01 * len(parts)"""
DEEP = """if n == 3:
    return x
for block in self.blocks:
    x = block(x, n)
    if n == 2:
        self.calls += 1
        x = (x * 2).div(2)
return x"""


def stack(count, code=DEEP):
    return compiled(
        code, "x, n: int", blocks=nn.ModuleList(compiled(BLOCK, "x, n: int") for _ in range(count)), calls=0
    )


def branch_sources(module):
    return [name for name in records(module) if re.search(r"branch_\d+\.py$", name)]


@pytest.fixture(scope="module")
def large():
    torch.manual_seed(0)
    model = stack(40)
    return model, dynamic(model), with_each(batches(4, 8), 0, 1, 2, 3)


def test_it_computes_the_same_and_keeps_its_state_and_errors(large):
    model, quantized, inputs = large
    loaded = tracks(model, quantized, inputs, 25)
    assert branch_sources(loaded) and kernels(loaded) == {"quantized::linear_dynamic": 40}
    assert loaded.calls == 2 * 40
    with pytest.raises(torch.jit.Error, match="too many rows"):
        loaded(torch.zeros(101, 8), 0)


def test_equal_branches_are_stored_once_and_none_is_left_in_the_long_method():
    quantized = dynamic(stack(40, "for block in self.blocks:\n    x = block(x, n)\nreturn x"))
    assert 0 < len(branch_sources(quantized)) < 10
    arms = [arm for node in quantized.graph.findAllNodes("prim::If") for arm in node.blocks()]
    assert all(sum(node.kind() != "prim::Constant" for node in arm.nodes()) <= 1 for arm in arms)


def test_a_small_result_stays_flat():
    assert branch_sources(dynamic(stack(2))) == []


def test_two_results_can_be_saved_in_one_module(large):
    _, quantized, inputs = large
    other = dynamic(stack(40, DEEP.replace("div(2)", "div(3)")))
    both = compiled("return self.a(x, n), self.b(x, n)", "x, n: int", a=reloaded(quantized), b=other)
    with torch.jit.optimized_execution(False):
        assert_close(run(both, inputs), run(reloaded(both), inputs), 100)


def test_it_runs_in_the_lite_interpreter(large, tmp_path):
    model, quantized, inputs = large
    quantized._save_for_lite_interpreter(str(tmp_path / "model.ptl"))
    lite = _load_for_lite_interpreter(str(tmp_path / "model.ptl"))
    assert_close(run(model, inputs), run(lite, inputs), 25)
