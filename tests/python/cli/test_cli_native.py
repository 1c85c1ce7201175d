"""The commands with the native backend."""

import numpy as np
import pytest
import torch
from cli_support import fails, jitquant, save
from pipeline.tools import compiled
from support import kernels
from torch import nn

from jitquant import runtime

QUANTIZE = ("quantize", "model.pt", "--inputs", "images.npy", "--backend", "native")


def test_quantize_inspect_and_compare(convnet):
    report = jitquant(*QUANTIZE, "-o", "out.pt", "--json").json
    assert (report["backend"], report["isa"]) == ("native", runtime.isa())
    assert kernels(torch.jit.load("out.pt"))["jitquant::conv"]

    inspection = jitquant("inspect", "out.pt", "--json").json
    assert (inspection["backend"], list(inspection["methods"])) == ("native", ["forward"])
    assert "Needs the native runtime" in jitquant("inspect", "out.pt").out
    compared = jitquant("compare", "model.pt", "out.pt", "--inputs", "images.npy", "--min-sqnr", "20")
    assert f"Backend: native, on {runtime.isa()}" in compared.out


def test_four_bits():
    save(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)))
    np.save("images.npy", np.random.default_rng(0).normal(size=(64, 64)))
    report = jitquant(*QUANTIZE, "--weight-bits", "4", "-o", "out.pt", "--json").json
    assert [layer["precision"] for layer in report["layers"]] == ["int4", "int4"]


def test_a_cache_in_place():
    body = "k = torch.cat([past, self.a(x)], 1)\nreturn F.scaled_dot_product_attention(self.b(x), k, k), k"
    compiled(body, "x, past").save("model.pt")
    arguments = "quantize", "model.pt", "-o", "out.pt", "--backend", "native", "--cache-in-place", "--json"
    assert jitquant(*arguments).json["cache_in_place"]


@pytest.mark.parametrize("form", ["mobile", "ondevice"])
def test_files_for_the_lite_interpreter(convnet, form):
    jitquant(*QUANTIZE, "-o", "out.ptl", "--format", form)
    assert "Needs the native runtime" in jitquant("inspect", "out.ptl").out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((*QUANTIZE, "-o", "out.onnx"), "leave out --backend native"),
        ((*QUANTIZE, "-o", "out.pt", "--engine", "x86"), "engine"),
        ((*QUANTIZE, "-o", "out.ptl", "--format", "ondevice", "--weight-bits", "4"), "only 8-bit"),
        (("quantize", "model.pt", "-o", "out.pt", "--weight-bits", "4"), "--backend native"),
        (("quantize", "model.pt", "-o", "out.pt", "--cache-in-place"), "--backend native"),
        ((*QUANTIZE, "-o", "out.ptl", "--format", "ondevice", "--cache-in-place"), "does not apply"),
    ],
)
def test_options_that_do_not_fit(convnet, arguments, words):
    assert words in fails(*arguments)
