"""Files with several methods or no forward, and the flags that judge a result."""

from pathlib import Path

import numpy as np
import pytest
import torch
from cli_support import fails, jitquant, save
from support import assert_close
from torch import nn


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(64, 128), nn.Linear(128, 10)
        self.total = nn.Buffer(torch.zeros(1, 128))

    @torch.jit.export
    def reset(self):
        self.total.zero_()

    @torch.jit.export
    def step(self, x):
        self.total += self.encoder(x)
        return self.head(self.total)


class Labeller(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(x).argmax(-1)


@pytest.fixture
def rows():
    x = torch.randn(40, 64)
    np.save("x.npy", x.numpy())
    return x


@pytest.fixture
def classifier(rows):
    """Writes model.pt, and returns labels of which float gets three quarters right."""
    labels = save(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))(rows).argmax(1)
    labels[:10] = (labels[:10] + 1) % 10
    return labels


def test_calls_in_quantize_and_compare(rows):
    model = save(Stream())
    calls = ("--call", "reset", "-", "--call", "step", "x.npy", "--call", "encoder", "x.npy")
    made = jitquant("quantize", "model.pt", "-o", "out.pt", *calls, "--json").json
    compared = jitquant("compare", "model.pt", "out.pt", *calls, "--json").json
    for report in (made, compared):
        assert [method["name"] for method in report["methods"]] == ["reset", "step", "encoder.forward"]
        assert report["sqnr"] > 20 and report["cpu"] and report["threads"] == 1
    assert_close(model.step(rows[:1]), torch.jit.load("out.pt").step(rows[:1]))


def test_a_file_without_forward(rows):
    save(Stream())
    assert "step/encoder" in jitquant("inspect", "model.pt").out
    assert "--call" in fails("quantize", "model.pt", "-o", "out.pt", "--inputs", "x.npy")
    assert "did you mean 'step'" in fails("quantize", "model.pt", "-o", "out.pt", "--call", "stop", "x.npy")
    assert "--call" in fails("quantize", "model.pt", "-o", "out.pt", "--call", "step")


def test_a_file_without_forward_for_a_device():
    save(Stream())
    made = jitquant("quantize", "model.pt", "-o", "out.ptl", "--format", "ondevice", "--json").json
    assert "quantized_step" in made["methods"]


def test_an_output_cannot_replace_the_inputs_of_a_call(rows):
    save(Stream())
    assert "also read" in fails("quantize", "model.pt", "-o", "x.npy", "--force", "--call", "step", "x.npy")


def test_keep(rows):
    model = save(Labeller())
    jitquant("quantize", "model.pt", "-o", "out.pt", "--keep", "head")
    assert_close(model.head(rows), torch.jit.load("out.pt").head(rows))


def test_a_target_that_cannot_be_measured_writes_nothing(rows):
    save(Labeller())
    command = ("quantize", "model.pt", "-o", "out.pt", "--inputs", "x.npy")
    assert jitquant(*command, "--min-sqnr", 40, code=1) and not Path("out.pt").exists()
    assert jitquant(*command, "--min-agreement", 1, "--max-seconds", 100, "--json").json["agreement"] == 1


@pytest.mark.parametrize(
    ("name", "encoding", "separator"),
    [
        ("y.npy", None, None),
        ("y.txt", "utf-8", "\n"),
        ("y.txt", "utf-8-sig", "\r\n"),
        ("y.csv", "ascii", "\r"),
    ],
)
def test_labels(classifier, name, encoding, separator):
    if encoding:
        Path(name).write_text(
            "".join(f"{label}{separator}" for label in classifier.tolist()), encoding, newline=""
        )
    else:
        np.save(name, classifier.numpy())
    given = ("--inputs", "x.npy", "--labels", name, "--json")
    made = jitquant("quantize", "model.pt", "-o", "out.pt", *given).json
    for report in (made, jitquant("compare", "model.pt", "out.pt", *given).json):
        assert report["float_top1"] == 0.75 and report["quantized_top1"] > 0.65


def test_too_few_labels(classifier):
    np.save("y.npy", classifier[:30].numpy())
    assert "30" in fails("quantize", "model.pt", "-o", "out.pt", "--inputs", "x.npy", "--labels", "y.npy")


def test_a_label_that_is_no_number_is_named(classifier):
    Path("y.csv").write_text("label\n3\nn/a\n")
    message = fails("quantize", "model.pt", "-o", "out.pt", "--inputs", "x.npy", "--labels", "y.csv")
    assert "line 3 of y.csv has 'n/a'" in message


def test_validation_and_the_page(classifier, rows):
    np.save("held.npy", rows[:7].numpy())
    given = (
        "--inputs",
        "x.npy",
        "--validation",
        "held.npy",
        "--task",
        "classification",
        "--report",
        "report.html",
    )
    printed = jitquant("quantize", "model.pt", "-o", "out.pt", *given).out
    for shown in (printed, Path("report.html").read_text()):
        assert "7 validation inputs" in shown and "Agreement" in shown and "Divergence" in shown
