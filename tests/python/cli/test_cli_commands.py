"""What each command prints and writes."""

import html
import json
import os
import re
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_support import fails, jitquant, mlp, save
from support import sqnr
from torch import Tensor, nn
from torch.jit.mobile import _export_operator_list, _load_for_lite_interpreter

QUANTIZE = ("quantize", "model.pt", "-o", "out.pt", "--inputs", "images.npy")
COMPARE = ("compare", "model.pt", "out.pt", "--inputs", "images.npy")


def precisions(document):
    return {layer["name"]: layer["precision"] for layer in document["layers"]}


def test_a_fresh_process_prints_no_deprecation_warnings(convnet):
    command = [sys.executable, "-W", "default", "-m", "jitquant", *QUANTIZE]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(word in run.stdout for word in ("Size", "Latency", "SQNR", "Wrote out.pt"))
    assert "float32[1, 3, 16, 16]" in run.stderr
    assert "deprecat" not in run.stderr.lower()


@pytest.mark.parametrize("command", ["quantize", "inspect", "compare", "demo"])
def test_help(command):
    assert command in jitquant("--help").out
    assert "--json" in jitquant(command, "--help").out


def test_version_names_torch():
    assert torch.__version__ in jitquant("--version").out


def test_quantize(convnet):
    model, images = convnet
    report = jitquant(*QUANTIZE, "--json", "--report", "report.json").json
    quantized = torch.jit.load("out.pt")
    assert "quantized::conv2d" in str(quantized.inlined_graph)
    assert sqnr(model(images), quantized(images)) == pytest.approx(report["sqnr"], abs=3)
    assert report["sqnr"] > 20
    assert report["quantized_bytes"] == pytest.approx(os.path.getsize("out.pt"), rel=0.02)
    assert report.pop("output") == "out.pt"
    assert json.loads(Path("report.json").read_text()) == report


def test_without_inputs_and_with_accents():
    model = save(mlp(), "modèle 1.pt")
    report = jitquant("quantize", "modèle 1.pt", "-o", "résultat 1.pt", "--json").json
    assert precisions(report)["0"] == "dynamic"
    assert report["sqnr"] is None
    x = torch.randn(2, 128)
    assert sqnr(model(x), torch.jit.load("résultat 1.pt")(x)) > 20


def test_same_inputs_give_the_same_result(convnet):
    jitquant(*QUANTIZE)
    first = Path("out.pt").read_bytes()
    jitquant(*QUANTIZE, "--force")
    assert Path("out.pt").read_bytes() == first


def test_skip_mode_and_engine(convnet):
    flags = ("--skip", "st*", "--skip", "body", "--mode", "dynamic", "--engine", "qnnpack")
    report = jitquant(*QUANTIZE, *flags, "--json").json
    assert precisions(report).items() >= {"stem": "float", "body": "float", "head": "dynamic"}.items()
    assert report["engine"] == "qnnpack"


def test_min_sqnr_returns_layers_to_float(convnet):
    unchecked = jitquant(*QUANTIZE, "--min-sqnr", "off", "--json").json["sqnr"]
    assert jitquant(*QUANTIZE, "--force", "--min-sqnr", unchecked + 6, "--json").json["sqnr"] >= unchecked + 6


def test_min_sqnr_means_the_same_however_it_is_written(convnet):
    for decibels in ("12", "12.0"):
        assert "needs --inputs" in fails(*QUANTIZE[:4], "--min-sqnr", decibels)
        assert "do not apply" in fails(*QUANTIZE, "--format", "ondevice", "--min-sqnr", decibels)


def test_threads(convnet):
    most = min(os.cpu_count(), 2)
    assert jitquant(*QUANTIZE, "--threads", most, "--json").json["threads"] == most
    assert jitquant(*COMPARE, "--threads", most, "--json").json["threads"] == most


def test_paths_that_are_not_utf8(convnet):
    folder = Path(os.fsdecode(b"mod\xe8les"))
    folder.mkdir()
    model = Path("model.pt").rename(folder / f"{folder}.pt")
    (folder / "in").mkdir()
    Path("images.npy").rename(folder / "in" / "1.npy")
    torch.save(convnet[1][:1], "2.pt")
    Path("2.pt").rename(folder / "in" / "2.pt")
    for name in ("out.pt", "out.ptl"):
        flags = ("--inputs", folder / "in", "--report", folder / f"{name}.html", "--json")
        assert "2 of 2" in jitquant("quantize", model, "-o", folder / name, *flags).json["measured_on"]
    assert jitquant("inspect", folder / "out.pt", "--json").json["quantized"]


def test_unreachable_min_sqnr_writes_only_the_report(convnet):
    Path("r.json").write_text('{"format": "jitquant-recipe", "version": 1, "layers": {"body": "static"}}')
    flags = ("--recipe", "r.json", "--min-sqnr", 90, "--report", "report.txt", "--json")
    assert jitquant(*QUANTIZE, *flags, code=1).json["output"] is None
    assert not Path("out.pt").exists()
    assert "SQNR" in Path("report.txt").read_text()


def test_recipe_edited_on_windows(convnet):
    before = precisions(jitquant(*QUANTIZE, "--save-recipe", "recipe.json", "--json").json)
    recipe = json.loads(Path("recipe.json").read_text())
    assert recipe["layers"] == before
    assert before["body"] == "static"
    recipe["layers"]["body"] = "float"
    Path("recipe.json").write_text(json.dumps(recipe, indent=2), "utf-8-sig", newline="\r\n")
    assert (
        precisions(jitquant(*QUANTIZE, "--force", "--recipe", "recipe.json", "--json").json)["body"]
        == "float"
    )


def test_extra_files_are_carried_over():
    extra = {"config.pbtxt": "größe: 8".encode(), "djl/vocab.bin": bytes(range(256))}
    save(mlp(), extra_files=extra)
    jitquant("quantize", "model.pt", "-o", "out.pt")
    found = dict.fromkeys(extra, "")
    torch.jit.load("out.pt", _extra_files=found)
    assert found == extra


def test_model_saved_in_training_mode():
    torch.jit.script(nn.Sequential(mlp(), nn.Dropout())).save("model.pt")
    np.save("images.npy", np.random.default_rng(0).normal(size=(4, 128)))
    run = jitquant(*QUANTIZE, "--json")
    assert "training mode" in run.err
    assert run.json["sqnr"] > 20
    assert jitquant(*COMPARE, "--json").json["sqnr"] > 20


def test_what_a_model_prints_stays_off_stdout():
    class Talkative(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x: Tensor) -> Tensor:
            print("chatter")
            return self.net(x)

    save(Talkative())
    np.save("images.npy", np.ones((1, 128)))
    run = jitquant(*QUANTIZE, "--json")
    assert run.json["output"] == "out.pt"
    assert "chatter" in run.err


def test_mobile(convnet):
    model, images = convnet
    jitquant("quantize", "model.pt", "-o", "out.ptl", "--inputs", "images.npy")
    lite = _load_for_lite_interpreter("out.ptl")
    assert sqnr(model(images), lite(images)) > 20
    assert "quantized::conv2d" in str(_export_operator_list(lite))


def test_ondevice():
    model, x = save(mlp()), torch.randn(2, 128)
    run = jitquant("quantize", "model.pt", "-o", "out.ptl", "--format", "ondevice", "--json")
    assert "quantized_forward" in run.json["methods"]
    lite = _load_for_lite_interpreter("out.ptl")
    lite.run_method("reset_observers_forward")
    lite.run_method("observe_forward", x)
    lite.run_method("quantize_forward", x)
    assert 20 < sqnr(model(x), lite.run_method("quantized_forward", x)) < 80


def test_html_report(convnet):
    report = jitquant(*QUANTIZE, "--skip", "head", "--report", "report.html", "--json").json
    page = Path("report.html").read_text("utf-8")
    assert page.count("<tr id=") == len(report["layers"])
    assert "<code>stem</code>" in page and "&lt;code" not in page
    assert page.count("<rect") == sum(layer["sqnr"] is not None for layer in report["layers"]) > 0
    assert next(layer["reason"] for layer in report["layers"] if layer["name"] == "head") in html.unescape(
        page
    )
    assert not re.search(r'<script|<link|src=|href="[^#]|url\(', page)


def test_names_from_the_model_stay_text():
    name = "<img src=x>[bold]\x1b[31m"
    save(nn.Sequential(OrderedDict({name: nn.Linear(128, 256), "b": nn.Linear(256, 128)})), "<b>.pt")
    inspected = jitquant("inspect", "<b>.pt")
    quantized = jitquant("quantize", "<b>.pt", "-o", "out.pt", "--skip", "<img*", "--report", "report.html")
    for run in (inspected, quantized):
        assert r"<img src=x>[bold]\x1b[31m" in run.out
        assert "\x1b" not in run.out + run.err
    page = Path("report.html").read_text("utf-8")
    assert "&lt;img src=x&gt;" in page
    assert not re.search("<img|<b>|\x1b", page)


def test_inspect(convnet):
    found = jitquant("inspect", "model.pt", "--json").json
    assert found["methods"] == {"forward": "forward(image: Tensor) -> Tensor"}
    assert found["traced_with"] == "float32[1, 3, 16, 16]"
    assert sum(found["bytes_by_part"].values()) == found["bytes"] == os.path.getsize("model.pt")
    assert next(iter(found["bytes_by_module"].items())) == ("body", 4 * (64 * 32 * 9 + 64))
    assert precisions(found)["body"] == "static"
    assert not found["quantized"]


def test_inspect_says_why_a_layer_stays_in_float():
    save(nn.Sequential(nn.Conv2d(16, 16, 3, groups=2, dilation=2)))
    layers = jitquant("inspect", "model.pt", "--json").json["layers"]
    assert layers[0]["precision"] == "float"
    assert layers[0]["reason"] in jitquant("inspect", "model.pt").out != ""


def test_inspect_a_quantized_model(convnet):
    report = jitquant(*QUANTIZE, "--skip", "stem", "--json").json
    found = jitquant("inspect", "out.pt", "--json").json
    assert found["quantized"]
    assert precisions(found) == precisions(report)


def test_inspect_a_model_that_another_tool_quantized():
    save(torch.ao.quantization.quantize_dynamic(mlp()))
    found = jitquant("inspect", "model.pt", "--json").json
    assert "forward" in found["methods"]
    assert "already quantized" in found["refusal"]


def test_compare_can_fail_a_job(convnet):
    report = jitquant(*QUANTIZE, "--json").json
    found = jitquant(*COMPARE, "--min-sqnr", 20, "--json").json
    assert found["passed"]
    assert found["calls"] == 6
    assert found["sqnr"] == pytest.approx(report["sqnr"], abs=1)
    assert found["quantized_bytes"] == os.path.getsize("out.pt")
    run = jitquant(*COMPARE, "--min-sqnr", 90, code=1)
    assert "Latency" in run.out
    assert "below --min-sqnr 90" in run.err


def test_compare_does_not_pass_what_it_cannot_measure():
    class Argmax(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x.argmax(1)

    save(Argmax())
    save(Argmax(), "out.pt")
    np.save("images.npy", np.eye(3))
    assert "no floating-point output" in fails(*COMPARE, "--min-sqnr", 20)


def test_compare_names_the_model_that_rejects_an_input(convnet):
    save(mlp(), "out.pt")
    assert "out.pt rejects float32[1, 3, 16, 16]" in fails(*COMPARE)


def test_demo():
    run = jitquant("demo", "--json")
    assert "random" in run.err
    assert run.json["float_bytes"] > 3.5 * run.json["quantized_bytes"] > 35e6
    assert run.json["sqnr"] > 20
    assert os.listdir() == []
