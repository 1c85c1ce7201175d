"""Linear layers, tables, attention and recurrent layers on the native backend."""

import pytest
import torch
from pipeline.tools import compiled, precisions, tensor_bytes, tracks, tuned
from support import (
    assert_close,
    assert_identical,
    bag_inputs,
    batches,
    chain,
    fc,
    kinds,
    recipe_of,
    rows,
    run,
)
from torch import nn

import jitquant
from native.tools import calls, native

pytestmark = pytest.mark.usefixtures("untimed")


@pytest.mark.parametrize("mode", ["auto", "static", "dynamic"])
def test_linear_layers_take_any_input_that_float_takes(mode):
    model = chain(nn.Linear(8, 37), nn.GELU(), nn.Linear(37, 5, bias=False))
    result = native(model, batches(200, 8), mode=mode)
    assert calls(result) == {"linear": 2}
    others = [(torch.randn(shape),) for shape in ([8], [0, 8], [2, 0, 8], [2, 3, 4, 8])]
    others += [(torch.randn(8, 9).t(),), (torch.randn(8).expand(5, 8),)]
    assert_close(run(model, others), run(result, others), 22)
    for bad in (torch.randn(3, 7), torch.tensor(1.0), torch.ones(3, 8, dtype=torch.int64)):
        with pytest.raises(RuntimeError):
            result(bad)


def test_nan_stays_in_its_row():
    result, x = native(chain(fc(), nn.ReLU(), nn.LayerNorm(8), fc()), rows()), torch.randn(5, 8)
    clean = result(x)
    x[1, 3], x[2] = torch.nan, 1e6
    assert result(x)[1].isnan().all()
    assert_identical(clean[3:], result(x)[3:])


@pytest.mark.parametrize(
    "norm",
    ["self.norm(x)", "F.rms_norm(x, [8])", "x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5) * self.gain"],
)
def test_a_norm_hands_int8_to_its_layer(norm):
    model = compiled(
        f"x = self.a(x)\nreturn x + self.b({norm})", norm=nn.LayerNorm(8), gain=torch.rand(8) + 1
    )
    result = native(model, rows())
    assert calls(result) == {"linear": 2}
    assert not [kind for kind in kinds(result) if kind.startswith("aten::")]


def test_four_bits():
    model, inputs = chain(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 70)), batches(4, 256)
    result = native(model, inputs, 18, weight_bits=4)
    assert precisions(result)["0"] == precisions(result)["2"] == "int4"
    assert tensor_bytes(result) < 0.7 * tensor_bytes(native(model, inputs))


def test_the_search_steps_four_bits_up_to_eight():
    model = chain(nn.Linear(64, 64), nn.Linear(64, 64))
    report = jitquant.quantize(model, batches(32, 64), backend="native", weight_bits=4, min_sqnr=32).report
    assert report.target_met
    assert {(layer.stepped_from, layer.precision) for layer in report.layers} == {("int4", "per_row")}


def test_a_recipe_can_name_four_bits():
    recipe = recipe_of({"1": "int4"})
    model = chain(nn.Linear(64, 64), nn.Linear(64, 64))
    assert precisions(native(model, batches(4, 64), 18, recipe=recipe)) == {"0": "per_row", "1": "int4"}
    with pytest.warns(UserWarning, match="not int4 as the recipe asks"):
        tuned(model, recipe=recipe)


def test_a_tied_table_and_head_are_stored_once():
    table, head = nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False)
    head.weight = table.weight
    result = native(chain(table, nn.LayerNorm(64), head), [(torch.randint(1000, (2, 30)),) for _ in range(3)])
    assert calls(result) == {"tied_embedding": 1, "linear": 1}
    assert tensor_bytes(result) < 1.4 * 1000 * 64
    with pytest.raises((RuntimeError, IndexError), match="out of range"):
        result(torch.tensor([1000]))


@pytest.mark.parametrize(("precision", "min_sqnr"), [("table8", 35), ("table4", 15)])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode, precision, min_sqnr):
    bag = nn.EmbeddingBag(10, 18, mode=mode, padding_idx=3)
    model = compiled("return self.bag(x, offsets)", "x, offsets", bag=bag)
    recipe = recipe_of({"bag": precision})
    result = native(model, bag_inputs((0, 4, 4, 9)), min_sqnr, recipe=recipe)
    assert calls(result) == {"embedding_bag": 1}
    for indices, offsets in (([10], [0]), ([-1], [0]), ([1, 2], [1]), ([1, 2], [0, 3])):
        with pytest.raises(RuntimeError):
            result(torch.tensor(indices), torch.tensor(offsets))


HEADS = """
b, n = x.size(0), x.size(1)
q = self.q(x).view(b, n, 4, 8).transpose(1, 2)
k = self.k(x).view(b, n, -1, 8).transpose(1, 2)
v = self.v(x).view(b, n, -1, 8).transpose(1, 2)
hidden = torch.arange(n) % 3 == 1
""".lstrip()


@pytest.mark.parametrize("length", [1, 7, 150])
@pytest.mark.parametrize(
    "mix",
    [
        "F.scaled_dot_product_attention(q, k, v)",
        "F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.5)",
        "F.scaled_dot_product_attention(q, k, v, ~hidden.expand(n, n))",
        "F.scaled_dot_product_attention(q, k, v, enable_gqa=True)",
        "(q @ k.transpose(-1, -2) / 3.0).masked_fill(hidden, -1e9).softmax(-1) @ v",
        "(q @ k.transpose(2, 3) * 0.3 + hidden * -5.0).softmax(-1) @ v",
        "(q @ k.transpose(2, 3) + hidden.double() * -1e9).softmax(-1).to(torch.float32) @ v",
        "(q @ k.transpose(2, 3) + hidden.double() * -1e9).softmax(-1, torch.float32) @ v",
    ],
)
def test_attention(mix, length):
    shared = 16 if "gqa" in mix else 32
    parts = {
        "q": nn.Linear(32, 32),
        "k": nn.Linear(32, shared),
        "v": nn.Linear(32, shared),
        "o": nn.Linear(32, 32),
    }
    model = compiled(f"{HEADS}return self.o(({mix}).transpose(1, 2).reshape(b, n, 32))", **parts)
    assert calls(native(model, batches(2, length, 32))) == {"linear": 2, "attention": 1}


@pytest.mark.parametrize("is_traced", [False, True])
@torch.no_grad()
def test_torchs_own_encoder_layer(is_traced):
    layer, inputs = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), batches(2, 9, 32)
    model = torch.jit.trace(layer, inputs[0]) if is_traced else torch.jit.script(layer)
    assert calls(native(model, inputs))["attention"] == 1


def test_rotary_embeddings():
    turned = "torch.cat([-y[..., 4:], y[..., :4]], -1)"
    model = compiled(
        f"y = self.a(x).view(-1, 2, 8)\nreturn y * self.c + {turned} * self.s",
        c=torch.rand(2, 8),
        s=torch.rand(8),
    )
    assert calls(native(model, rows())) == {"linear": 1, "rotate": 1}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False}], ids=str
)
def test_recurrent_layers(kind, options):
    model = compiled("y, state = self.rnn(x)\nreturn y, self.rnn(x, state)", rnn=kind(9, 21, **options))
    result = native(model, batches(5, 3, 9) + batches(4, 9))
    assert set(calls(result)) == {"recurrent"}
    with pytest.raises((RuntimeError, torch.jit.Error)):
        result(torch.randn(5, 3, 8))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences(kind):
    model = compiled(
        "y, state = self.rnn(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))\n"
        "return y.data, state",
        "x, lengths",
        rnn=kind(9, 12, 2, bidirectional=True),
    )
    inputs = [(torch.randn(6, 4, 9), torch.tensor([3, 6, 1, 3]))]
    assert calls(native(model, inputs)) == {"recurrent": 1}


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind):
    model = compiled("return self.cell(x, self.cell(x))", cell=kind(8, 19))
    assert calls(tracks(model, tuned(model, backend="native"), rows(), 28)) == {"cell": 2}


def test_weight_only_needs_no_quantized_tensor():
    model = chain(nn.Conv1d(4, 64, 3), nn.Linear(62, 64))
    recipe = recipe_of({"0": "weight_only", "1": "weight_only"})
    with torch.profiler.profile() as profile:
        result = native(model, batches(2, 4, 64), 35, recipe=recipe)
    assert precisions(result) == {"0": "weight_only", "1": "weight_only"}
    assert tensor_bytes(result) < 0.5 * tensor_bytes(model)
    ran = {event.key for event in profile.key_averages()}
    assert calls(result) == {"conv": 1, "linear": 1}
    assert not [op for op in ran if "quantize" in op.removeprefix("jitquant::") or "int_repr" in op]


def test_reading_strides_stops_only_the_fusion_that_it_would_see():
    model = compiled("x = self.b(x + self.a(x))\ny = x + self.c(x)\nreturn y * y.stride(0)", c=fc())
    layers = {layer.name: layer for layer in jitquant.explain(native(model, rows()))}
    assert (layers[":add"].kernel, layers[":add"].not_fused) == ("jitquant::linear", "")
    assert "epilogue: later code depends on the strides of its result" in layers[":add#2"].not_fused
    assert "epilogue: later code depends" in str(jitquant.quantize(model, rows(), backend="native").report)


def test_what_has_no_kernel_stays_in_float_with_its_reason():
    result = tuned(
        compiled("return self.a(self.rnn(x)[0])", rnn=nn.LSTM(8, 16, proj_size=8)), backend="native"
    )
    assert calls(result) == {"linear": 1}
    assert "projection" in jitquant.explain(result)[0].reason
