"""--task, validation of several methods, labels, and what `compare` says of its inputs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from cli_support import fails, jitquant, mlp, save
from torch import nn

QUANTIZE = ("quantize", "model.pt", "-o", "out.pt")
COMPARE = ("compare", "model.pt", "out.pt")


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.head = mlp(), mlp()

    @torch.jit.export
    def embed(self, x):
        return self.text(x)

    @torch.jit.export
    def classify(self, x):
        return x + 1, self.head(x)


@pytest.fixture
def rows():
    x = torch.randn(10, 128)
    np.save("x.npy", x.numpy())
    return x


def test_several_methods_are_validated_by_their_tasks(rows):
    save(Towers())
    np.save("held.npy", torch.randn(40, 128).numpy())
    calls = ("--call", "embed", "x.npy", "--call", "classify", "x.npy")
    held = ("--validation-call", "embed", "held.npy", "--validation-call", "classify", "held.npy")
    tasks = ("--task", "embed=embedding", "--task", "classify[1]=classification,target=80%")
    made = jitquant(*QUANTIZE, *calls, *held, *tasks, "--json").json
    assert [(m["name"], m["calls"]) for m in made["methods"]] == [("embed", 40), ("classify", 40)]
    assert [made["scores"][name]["target"] for name in ("cosine", "agreement")] == [0.99, 0.8]

    run = jitquant(*COMPARE, *calls, "--task", "embed=embedding,target=1", code=1)
    assert "Neighbours kept" in run.out and "cosine similarity of embed" in run.err.splitlines()[-1]
    assert "no output 'encode'" in fails(*COMPARE, *calls, "--task", "encode=embedding")


@pytest.mark.parametrize(
    ("task", "cause"),
    [("detector", "no task"), ("image,psnr=30", "no option"), ("binary,target=x", "number")],
)
def test_a_bad_task(task, cause):
    assert cause in jitquant(*QUANTIZE, "--task", task, code=2).err


def test_labels_are_checked_before_the_search(rows):
    save(mlp())
    Path("y.txt").write_text("0\n" * 11)
    run = jitquant(*QUANTIZE, "--inputs", "x.npy", "--labels", "y.txt", code=2)
    assert "y.txt has 11" in run.err and "Calibrating" not in run.err


def test_the_labels_of_rows_that_fill_no_batch_are_left_out(rows):
    labels = save(mlp())(rows).argmax(1)
    Path("in").mkdir()
    for name, part in enumerate(rows.split([5, 4, 1])):
        np.save(f"in/{name}.npy", part.numpy())
    np.save("y.npy", labels.numpy())
    given = ("--inputs", "in", "--labels", "y.npy", "--batch-size", 4, "--json")
    for report in (jitquant(*QUANTIZE, *given).json, jitquant(*COMPARE, *given).json):
        assert (report["float_top1"], report["labelled"]) == (1, 8)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_compare_names_the_layers_whose_inputs_are_out_of_range(backend):
    save(nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)))
    x = torch.randn(24, 16, 12, 12)
    np.save("x.npy", x[:8].numpy())
    np.save("alike.npy", x[8:].numpy())
    x[-1] *= 10
    np.save("loud.npy", x[8:].numpy())
    jitquant(*QUANTIZE, "--inputs", "x.npy", "--backend", backend)
    assert jitquant(*COMPARE, "--inputs", "alike.npy", "--json").json["out_of_range"] == {}
    run = jitquant(*COMPARE, "--inputs", "loud.npy", "--json")
    assert list(run.json["out_of_range"]) == ["0", "2"] and 6 < run.json["out_of_range"]["0"] < 12
    assert "beyond the calibrated range" in run.err and "Calibrating" not in run.err
