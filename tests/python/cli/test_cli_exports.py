"""ONNX and .pt2 files are checked and measured themselves."""

import logging
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_support import ConvNet, Run, fails, jitquant, mlp, save
from support import sqnr
from torch import Tensor, nn

from jitquant import cli

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("torchao")


@pytest.fixture
def quantize(monkeypatch, capfd):
    """Runs the command in this process, since a new one takes seconds to import the exporters."""

    def run(*flags, code=0):
        monkeypatch.setattr(sys, "argv", ["jitquant", "quantize", "model.pt", "--json", *flags])
        with pytest.raises(SystemExit) as done:
            cli.main()
        result = Run(done.value.code, *capfd.readouterr())
        assert result.code == code, result.err
        return result

    log = logging.getLogger("jitquant")
    level, handler = log.level, signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(log, "propagate", log.propagate)
    yield run
    log.setLevel(level)
    signal.signal(signal.SIGTERM, handler)


def test_exported_program(convnet):
    _, images = convnet
    model = save(ConvNet(), extra_files={"labels": "cat"})
    run = jitquant("quantize", "model.pt", "-o", "out.pt2", "--inputs", "images.npy", "--json")
    extra = {"labels": ""}
    program = torch.export.load("out.pt2", extra_files=extra)
    assert "dequantize" in str(program.graph)
    assert sqnr(model(images[:1]), program.module()(images[:1])) > 20
    assert extra == {"labels": "cat"}
    assert run.json["quantized_bytes"] == os.path.getsize(run.json["output"])
    assert run.json["quantized_latency_ms"] is None and "torch.export" in run.json["measured_on"]
    assert "torchao" not in run.err and "deprecated" not in run.err


def test_onnx(convnet, quantize):
    _, images = convnet
    model = save(ConvNet(), extra_files={"labels": "cat", "blob": b"\xff"})
    np.save("y.npy", model(images).argmax(1))
    run = quantize("-o", "out.onnx", "--inputs", "images.npy", "--labels", "y.npy")
    assert "blob is left out" in run.err
    session = onnxruntime.InferenceSession("out.onnx")
    got = torch.cat([torch.tensor(session.run(["output"], {"image": x[None].numpy()})[0]) for x in images])
    assert sqnr(model(images), got) > 20
    assert session.get_modelmeta().custom_metadata_map["labels"] == "cat"
    want, got = (scores.double().log_softmax(1) for scores in (model(images), got))
    assert run.json["divergence"] == pytest.approx((want.exp() * (want - got)).sum().item() / 6, rel=0.01)
    assert run.json["quantized_top1"] == (want.argmax(1) == got.argmax(1)).sum().item() / 6
    assert run.json["quantized_bytes"] == os.path.getsize("out.onnx")
    assert run.json["quantized_latency_ms"] > 0 and "ONNX Runtime" in run.json["measured_on"]
    assert "needs --inputs" in fails("quantize", "model.pt", "-o", "other.onnx")


def test_a_file_that_misses_the_target_is_not_written(quantize, monkeypatch, untimed):
    save(mlp())
    np.save("x.npy", torch.randn(4, 128))
    faithful = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *args: [-y for y in faithful(*args)])
    run = quantize("-o", "out.onnx", "--inputs", "x.npy", code=1)
    assert run.json["sqnr"] < 0 and "though not in TorchScript" in run.err
    assert not Path("out.onnx").exists()


class Scaled(nn.Module):
    def forward(self, x: Tensor, gain: int) -> Tensor:
        return x * gain


@pytest.mark.parametrize("output", ["out.onnx", "out.pt2"])
def test_a_file_that_cannot_take_one_of_the_inputs_is_not_written(output, quantize, untimed):
    save(Scaled())
    torch.save([(torch.randn(2, 4), gain) for gain in (2, 3)], "x.pt")
    message = quantize("-o", output, "--inputs", "x.pt", code=2).json["error"]
    assert "the export rejects float32[2, 4], 3 from item 1 of x.pt" in message
    assert not Path(output).exists()
