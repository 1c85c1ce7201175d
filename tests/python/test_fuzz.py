"""Random programs load, run and track float after quantization. `python -m fuzz` runs more of them."""

import random

import pytest
import torch
from fuzz import networks
from fuzz.flows import check, flows_for
from fuzz.oracle import thresholds
from fuzz.program import program
from support import function, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning")


@pytest.mark.parametrize("seed", range(300))
def test_program(seed):
    generated = program(seed)
    print(generated)  # pytest shows it if the test fails
    for flow in flows_for(seed):
        print(f"flow: {flow}")
        check(generated, flow)


@pytest.mark.parametrize("seed", range(100))
def test_network(seed):
    generated = networks.network(seed)
    print(generated)
    for flow in networks.flows_for(seed):
        print(f"flow: {flow}")
        networks.check(generated, flow)


def test_a_seed_always_gives_the_same_program():
    first, second = program(3), program(3)
    assert (first.source, first.thresholds) == (second.source, second.thresholds)


def limits(expression):
    model = function(
        f"class Net(torch.nn.Module):\n    def forward(self, x):\n        return {expression}\n"
    )()
    inputs = [(torch.randn(16, 8),)]
    return thresholds(model, inputs, run(model, inputs), random.Random(0))


def test_the_oracle_is_strict_where_rounding_does_little():
    assert limits("x.tanh()")["forward#0"] > 20


def test_the_oracle_rejects_a_program_that_magnifies_rounding():
    assert limits("(x * 100.0).sin()") is None
