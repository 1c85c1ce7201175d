"""Recurrent layers and cells, in each of their forms."""

import pytest
import torch
from support import batches, kernels, kinds, module, reloaded
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from pipeline.tools import assert_accounted_for, compiled, dynamic, layers, precisions, static, tracks

LEAST_SQNR = {"dynamic": 25, "dynamic_per_channel": 25, "float16": 55}
FORMS = {
    "bidirectional": {"bidirectional": True},
    "layers": {"num_layers": 3, "dropout": 0.5},
    "no bias": {"bias": False},
    "batch first": {"batch_first": True},
    "all": {"bidirectional": True, "num_layers": 2, "bias": False, "batch_first": True},
}


def precision(qconfig):
    return qconfig.partition("_")[0]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_layer(kind, form):
    model = compiled("return self.rnn(x)", rnn=kind(8, 12, **FORMS[form]))
    inputs = [(torch.randn(5, 3, 8),), (torch.randn(1, 7, 8),), (torch.randn(5, 8),)]
    for qconfig, least in LEAST_SQNR.items():
        quantized = tracks(model, dynamic(model, qconfig), inputs, least)
        assert precisions(quantized) == {"rnn": precision(qconfig)}
        assert set(kernels(quantized)) == {f"aten::quantized_{kind.__name__.lower()}"}


@pytest.mark.parametrize("origin", ["traced", "frozen", "reloaded"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_layer_from(kind, origin):
    def forward(self, x):
        return self.rnn(x)

    eager, inputs = module(forward, rnn=kind(8, 12, 2, bidirectional=True)), batches(5, 3, 8)
    model = torch.jit.trace(eager, inputs[0]) if origin == "traced" else torch.jit.script(eager)
    model = torch.jit.freeze(model) if origin == "frozen" else reloaded(model)
    assert list(precisions(tracks(model, dynamic(model), inputs, 25)).values()) == ["dynamic"]


def test_state_is_passed_in_and_out():
    model = compiled("return self.rnn(x, (h, c))", "x, h, c", rnn=nn.LSTM(8, 12, 2))
    inputs = [(torch.randn(5, 3, 8), torch.randn(2, 3, 12), torch.randn(2, 3, 12))]
    assert precisions(tracks(model, dynamic(model), inputs, 25)) == {"rnn": "dynamic"}


@pytest.mark.parametrize("qconfig", ["dynamic", "float16"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequence(kind, qconfig):
    def forward(self, x, lengths):
        output, state = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(output), state

    model = torch.jit.script(module(forward, rnn=kind(8, 12, 2, bidirectional=True)))
    inputs = [(torch.randn(5, 3, 8), torch.tensor([2, 5, 1]))]
    quantized = tracks(model, dynamic(model, qconfig), inputs, LEAST_SQNR[qconfig])
    assert precisions(quantized) == {"rnn": qconfig}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"num_layers": 2, "bidirectional": True}], ids=str)
def test_projection_stays_in_float(options):
    rnn = nn.LSTM(8, 12, proj_size=4, **options)
    model = compiled("return self.a(self.rnn(x)[0][..., :4].repeat(1, 1, 2))", rnn=rnn)
    quantized = tracks(model, dynamic(model), batches(5, 3, 8), 25)
    assert "proj_size" in layers(quantized)["rnn"].reason


CELLS = {
    "lstm": nn.LSTMCell,
    "gru": nn.GRUCell,
    "rnn_tanh": nn.RNNCell,
    "rnn_relu": lambda *sizes: nn.RNNCell(*sizes, nonlinearity="relu"),
}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", CELLS)
def test_cell_in_a_loop(kind, bias):
    code = "h = self.cell(x[0])\nfor t in range(1, x.size(0)):\n    h = self.cell(x[t], h)\nreturn h"
    model = compiled(code, cell=CELLS[kind](8, 12, bias))
    inputs = [(torch.randn(4, 3, 8),), (torch.randn(4, 8),)]
    for qconfig, least in LEAST_SQNR.items():
        quantized = tracks(model, dynamic(model, qconfig), inputs, least)
        assert set(precisions(quantized).values()) == {precision(qconfig)}
        assert f"aten::{kind}_cell" not in kinds(quantized)


def test_dynamic_layer_in_a_static_model():
    model, inputs = compiled("return self.b(self.rnn(self.a(x))[0])", rnn=nn.GRU(8, 8)), batches(5, 3, 8)
    quantized = tracks(model, static(model, inputs, {"": "static", "rnn": "dynamic"}), inputs)
    assert precisions(quantized) == {"a": "static", "rnn": "dynamic", "b": "static"}
    assert_accounted_for(static(model, inputs))


@pytest.mark.parametrize("qconfig", ["dynamic", "float16"])
def test_debug_predicts_the_rounding_of_weights(qconfig):
    model = compiled("return self.rnn(x)[0], self.cell(x[0])", rnn=nn.LSTM(8, 12), cell=nn.GRUCell(8, 12))
    least = 100 if qconfig == "float16" else 30
    tracks(dynamic(model, qconfig, debug=True), dynamic(model, qconfig), batches(5, 3, 8), least)
