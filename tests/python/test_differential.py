"""Each row of the op table against float, under each engine. `python -m fuzz --ops` draws more of them."""

import pytest
import torch
from fuzz import differential
from fuzz.flows import in_onnx_runtime, quantized
from support import assert_close, chain, conv
from torch import nn

import jitquant

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_every_row_can_be_drawn():
    assert set(differential.ROWS) == {row[0] for row in jitquant._C.op_table()}


@pytest.mark.parametrize("seed", range(len(differential.ROWS)), ids=differential.row_of)
def test_row(seed):
    case = differential.case(seed)
    print(case)  # pytest shows it if the test fails
    for flow in differential.flows_for(seed):
        differential.check(case, flow)


def test_pools_in_onnx_runtime():
    pools = (
        nn.AvgPool2d(2, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AdaptiveAvgPool2d((2, 3)),
    )
    model = chain(*(layer for pool in pools for layer in (conv(1, 0, bias=False), pool)))
    inputs = [(torch.rand(2, 4, *size),) for size in ((11, 15), (19, 7))]
    call = in_onnx_runtime(quantized(model, inputs).qdq_module(), inputs[0])
    with torch.no_grad():
        assert_close([model(*args) for args in inputs], [call(*args)[0] for args in inputs], 28)
