"""What the saved file holds."""

import os
import subprocess
import sys

import pytest
import torch
from support import assert_identical, batches, chain, kinds, reloaded, script
from torch import nn

import jitquant
from jitquant._files.models import load_model
from pipeline.tools import compiled, dynamic, either, records, static, tensor_bytes, tracks

MODES = pytest.mark.parametrize("mode", ["static", "dynamic"])
WEIGHTS = 128 * 128


def wide():
    return nn.Linear(128, 128)


@MODES
@pytest.mark.parametrize("how", ["scripted", "frozen"])
def test_no_float_copy_of_a_linear_weight(mode, how):
    model = compiled("return self.a(x) @ self.w", a=wide(), w=torch.randn(128, 128), unused=wide())
    model = torch.jit.freeze(model) if how == "frozen" else model
    assert tensor_bytes(either(mode, model, batches(4, 128))) < 2.2 * WEIGHTS


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_no_float_copy_of_a_conv_weight(kind):
    model = chain(kind(64, 64, 3), nn.BatchNorm2d(64))
    assert tensor_bytes(static(model, batches(1, 64, 4, 4), "per_channel")) < 0.28 * tensor_bytes(model)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell])
def test_no_float_copy_of_a_recurrent_weight(kind):
    model = compiled("return self.rnn(x)", rnn=kind(128, 128))
    assert tensor_bytes(dynamic(model)) < 0.28 * tensor_bytes(model)


@MODES
@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_weights_are_stored_once(mode, batch_first):
    """The scripted layer has several paths, which slice one weight in different ways."""
    model = chain(nn.TransformerEncoderLayer(128, 2, 128, batch_first=batch_first))
    assert tensor_bytes(either(mode, model, batches(2, 3, 128))) < 0.3 * tensor_bytes(model)


def test_weight_whose_shape_is_read():
    model = compiled("return self.a(x.view(-1, self.a.weight.size(1)).to(self.a.weight.dtype))", a=wide())
    assert tensor_bytes(dynamic(model)) < 1.1 * WEIGHTS


@MODES
@pytest.mark.parametrize(
    "code",
    [
        "return self.a(self.a(x).relu())",
        "return self.b(self.a(x))",
        "return self.a(x) if x.size(0) > 3 else self.a(-x)",
        "return F.linear(self.a(x), self.a.weight, self.a.bias)",
    ],
)
def test_shared_weight_is_packed_once(mode, code):
    first, tied = wide(), wide()
    tied.weight, tied.bias = first.weight, first.bias
    model, inputs = compiled(code, a=first, b=tied), batches(4, 128) + batches(2, 128)
    quantized = either(mode, model, inputs)
    tracks(model, quantized, inputs)
    assert tensor_bytes(quantized) < 1.1 * WEIGHTS


@MODES
def test_weight_shared_by_methods_is_packed_once(mode):
    @torch.jit.export
    def other(self, x):
        return self.a(x.sin())

    def forward(self, x):
        return self.a(x)

    model, inputs = script(forward, other, a=wide()), batches(4, 128)
    quantized = static(model, inputs, methods=("forward", "other")) if mode == "static" else dynamic(model)
    assert tensor_bytes(quantized) < 1.1 * WEIGHTS


@MODES
def test_nothing_is_packed_or_observed_at_run_time(mode):
    quantized = either(mode, chain(nn.Conv1d(4, 4, 3, padding=1), wide()), batches(2, 4, 128))
    assert not [kind for kind in kinds(quantized) if "prepack" in kind]
    code = b"".join(data for name, data in records(quantized).items() if name.endswith(".py"))
    assert b"Observer" not in code


def test_report_survives_a_save():
    quantized = dynamic(chain(wide(), nn.LayerNorm(128)))
    assert jitquant.explain(reloaded(quantized)) == jitquant.explain(quantized)


def test_explain_reads_a_file(tmp_path):
    quantized = dynamic(chain(wide()))
    quantized.save(tmp_path / "model.pt")
    for path in (tmp_path / "model.pt", str(tmp_path / "model.pt")):
        assert jitquant.explain(path) == jitquant.explain(quantized)


def test_file_that_was_saved_under_a_name_that_is_not_utf8(tmp_path):
    """The name goes into the archive, whose directory Python then cannot read."""
    quantized, path = dynamic(chain(wide())), os.fsencode(tmp_path) + b"/caf\xe9.pt"
    quantized._c.save(path, {"labels": "cat"})
    module, extra_files = load_model(os.fsdecode(path))
    assert jitquant.explain(module) == jitquant.explain(quantized)
    assert extra_files == {"labels": b"cat"}


def test_file_runs_in_torch_alone(tmp_path):
    code = "return self.a(self.rnn(self.conv(self.table(x)))[0])"
    model = compiled(code, table=nn.Embedding(9, 8), conv=nn.Conv1d(4, 4, 1), rnn=nn.LSTM(8, 8))
    ids = torch.arange(8).view(2, 4)
    quantized = jitquant.quantize(model, [ids]).module
    quantized.save(tmp_path / "model.pt")
    program = "import torch; torch.save(torch.jit.load('model.pt')(torch.arange(8).view(2, 4)), 'result.pt')"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_identical(quantized(ids), torch.load(tmp_path / "result.pt"))
