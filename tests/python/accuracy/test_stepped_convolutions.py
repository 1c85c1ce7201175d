"""On the torch backend, convolutions that have stepped down keep the layout of the int8 ones around them."""

import pytest
import torch
from pipeline.tools import compiled, ops_run, precisions, tensor_bytes, tracks, tuned
from support import assert_close, chain, nodes, recipe_of, reloaded
from torch import nn

import jitquant

pytestmark = pytest.mark.usefixtures("untimed")


def stem():
    return chain(
        nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(32, 32, 3, padding=1)
    )


def pictures(*shape):
    return [(torch.randn(*shape),) for _ in range(4)]


@pytest.mark.parametrize("precision", ["float", "weight_only"])
def test_a_float_convolution_writes_channels_last(precision):
    model, inputs = stem(), pictures(2, 3, 16, 16)
    result = tracks(model, tuned(model, inputs, recipe=recipe_of({"0": precision})), inputs, 30)
    x = inputs[0][0]
    graph = result.graph.copy()
    pooled = next(node for node in nodes(graph) if node.kind() == "aten::max_pool2d").inputsAt(0)
    graph.eraseOutput(0)
    graph.registerOutput(pooled)
    seen = torch._C._create_function_from_graph("pooled", graph)(result._c, x)
    assert seen.is_contiguous(memory_format=torch.channels_last)
    assert result(x).is_contiguous()
    assert_close(model(x[0]), result(x[0]), 30)


def test_views_and_results_of_a_float_convolution_are_as_in_float():
    body = "y = self.a(x); return y, y.view(y.size(0), -1), self.b(x)"
    model = compiled(body, a=nn.Conv2d(8, 8, 3), b=nn.Conv2d(8, 8, 3))
    inputs = pictures(2, 8, 6, 6)
    result = tracks(model, tuned(model, inputs, skip="a"), inputs)
    assert all(tensor.is_contiguous() for tensor in result(*inputs[0]))


def test_a_float_weight_that_other_code_reads_is_stored_once():
    layers = {"a": nn.Conv2d(64, 64, 3), "b": nn.Conv2d(64, 8, 1)}
    model = compiled("return self.b(self.a(x)), self.a.weight * x.mean()", **layers)
    result = tuned(model, pictures(1, 64, 6, 6), skip="a")
    assert tensor_bytes(result) < 1.2 * layers["a"].weight.nbytes


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (lambda: nn.Conv2d(16, 24, 1), (7, 6)),
        (lambda: nn.Conv2d(16, 24, 1, stride=2, bias=False), (7, 6)),
        (lambda: nn.Conv2d(16, 24, (3, 2), (2, 1), (1, 2), (2, 3)), (9, 8)),
        (lambda: nn.Conv1d(16, 24, 3, 2, 1), (11,)),
        (lambda: nn.Conv3d(16, 24, 2), (3, 4, 5)),
    ],
    ids=["pointwise", "strided", "dilated", "1d", "3d"],
)
def test_per_row_convolution(layer, size):
    model = compiled("y = self.a(x).relu(); return y, y.view(-1)", a=layer())
    inputs = pictures(2, 16, *size)
    result = jitquant.quantize(model, inputs, recipe=recipe_of({"a": "per_row"}), min_sqnr=None)
    assert precisions(result.module) == {"a": "per_row"}
    loaded = tracks(model, result.module, inputs, 30)
    tracks(model, result.qdq_module(), inputs, 30)
    assert ops_run(loaded, *inputs[0])["quantized::linear_dynamic"] == 1
    # Far outside the calibrated range, at another size, and without a batch
    x = 50 * torch.randn(16, *(length + 3 for length in size))
    assert_close(model(x), loaded(x), 30)
    assert loaded(*inputs[0])[0].is_contiguous()


def test_a_grouped_convolution_cannot_be_per_row():
    with pytest.warns(UserWarning) as caught:
        result = tuned(
            chain(nn.Conv2d(32, 32, 1, groups=2)), pictures(1, 32, 4, 4), recipe=recipe_of({"0": "per_row"})
        )
    assert precisions(reloaded(result)) == {"0": "float"}
    assert any("neither grouped nor transposed" in str(warning.message) for warning in caught)
