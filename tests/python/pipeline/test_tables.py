"""Embedding and EmbeddingBag: 8 and 4 bits, under both kinds of qconfig, in both modes."""

import pytest
import torch
from support import bag_inputs, chain, reloaded
from torch import nn

from pipeline.tools import compiled, dynamic, either, precisions, static, tensor_bytes, tracks

QCONFIGS = pytest.mark.parametrize(
    "qconfig", ["weight_only8", "weight_only4", "placeholder8", "placeholder4"]
)
MODES = pytest.mark.parametrize("mode", ["static", "dynamic"])
LEAST_SQNR = {"8": 38, "4": 16}


def check(model, inputs, qconfig, mode="dynamic"):
    bits = qconfig[-1]
    quantized = tracks(model, either(mode, model, inputs, qconfigs=qconfig), inputs, LEAST_SQNR[bits])
    assert set(precisions(quantized).values()) == {f"table{bits}"}
    return quantized


@QCONFIGS
@MODES
def test_embedding_takes_any_indices(mode, qconfig):
    ids = torch.randint(200, (4, 6))
    inputs = [(ids,), (ids.int(),), (ids.t(),), (ids[0, 0],), (ids[:0],), (ids.view(2, 2, 6)[..., ::2],)]
    model = chain(nn.Embedding(200, 64, padding_idx=0))
    quantized = check(model, inputs, qconfig, mode)
    assert tensor_bytes(quantized) < 0.33 * tensor_bytes(model)


@QCONFIGS
@MODES
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_bag(reduction, mode, qconfig):
    model = compiled(
        "return self.bag(ids, starts)", "ids, starts", bag=nn.EmbeddingBag(10, 16, mode=reduction)
    )
    ids = torch.randint(10, (24,))
    inputs = [
        *bag_inputs(),
        *bag_inputs(dtype=torch.int32),
        *bag_inputs((0, 0, 5, 12)),  # the first and the last bag are empty
        (ids.int(), torch.tensor([0, 7])),
        (ids[::2], torch.tensor([0, 9, 3, 9])[::2]),
        (ids[:0], torch.tensor([0, 0])),
    ]
    check(model, inputs, qconfig, mode)


@QCONFIGS
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_bag_with_the_last_offset(reduction, qconfig):
    bag = nn.EmbeddingBag(10, 16, mode=reduction, include_last_offset=True)
    model = compiled("return self.bag(ids, starts), self.bag(ids.view(3, 4))", "ids, starts", bag=bag)
    check(model, bag_inputs((0, 4, 4, 12)) + bag_inputs((0, 12), torch.int32), qconfig)


@QCONFIGS
def test_traced_and_frozen(qconfig):
    inputs = [(torch.randint(10, (3, 4)),), (torch.randint(10, (3, 4)),)]
    for layer in (nn.Embedding(10, 16), nn.EmbeddingBag(10, 16)):
        traced = torch.jit.trace(nn.Sequential(layer).eval(), inputs[0])
        check(traced, inputs, qconfig)
        check(torch.jit.freeze(traced), inputs, qconfig)


@QCONFIGS
def test_per_sample_weights(qconfig):
    bag = nn.EmbeddingBag(10, 16, mode="sum")
    model = compiled("return self.bag(ids, None, weights)", "ids, weights", bag=bag)
    check(model, [(torch.randint(10, (3, 4)), torch.randn(4, 3).t())], qconfig)


@QCONFIGS
def test_rows_of_very_different_sizes(qconfig):
    table = torch.randn(4, 16) * torch.tensor([[1e-3], [1], [1e3], [0]])
    check(chain(nn.Embedding.from_pretrained(table)), [(torch.tensor([row]),) for row in range(4)], qconfig)


@QCONFIGS
def test_index_out_of_range_is_an_error(qconfig):
    for layer in (nn.Embedding(10, 16), nn.EmbeddingBag(10, 16)):
        quantized = reloaded(dynamic(chain(layer), qconfig))
        for index in (10, -1):
            with pytest.raises((RuntimeError, IndexError)):
                quantized(torch.tensor([[1, index]]))


@pytest.mark.filterwarnings("ignore:nothing was quantized")
def test_max_norm_still_rescales():
    model = chain(nn.Embedding(10, 16, max_norm=1.0).requires_grad_(False))
    tracks(model, dynamic(model, "weight_only8"), [(torch.arange(10),)], 35)


@QCONFIGS
def test_debug_predicts_the_final_numbers(qconfig):
    inputs = [(torch.randint(10, (3, 4)),)]
    for layer in (nn.Embedding(10, 16), nn.EmbeddingBag(10, 16)):
        model = chain(layer)
        tracks(static(model, inputs, qconfig, debug=True), static(model, inputs, qconfig), inputs, 50)
