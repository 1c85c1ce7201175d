"""`jitquant profile`, `inspect --backend`, and the times and advice of the HTML page."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
from cli_support import fails, jitquant, mlp, save
from torch import nn


def test_profile_of_a_result_and_its_page(convnet):
    inputs = ("--inputs", "images.npy")
    flags = ("--backend", "native", "--report", "report.html", "--task", "classification,target=0.1")
    jitquant("quantize", "model.pt", "-o", "out.pt", *inputs, *flags)
    found = jitquant("profile", "out.pt", *inputs, "--json").json
    assert (found["format"], found["backend"]) == ("jitquant-profile", "native")
    layers = {layer["name"]: layer for layer in found["layers"]}
    assert [op["op"] for op in layers["body"]["ops"]] == ["jitquant::conv"]
    assert 0 < found["share_outside_kernels"] < 1

    page = Path("report.html").read_text("utf-8")
    assert "Time in a call" in page and "<title>body: " in page and "jitquant::conv" in page
    assert "classification" in page and "95% interval" in page
    assert page.rpartition("<h2")[2].startswith(' id="next">What to try next')


def test_profile_as_text():
    save(nn.Sequential(OrderedDict({"[bold]\x1b[31m": nn.Linear(8, 8), "act": nn.ReLU()})))
    np.save("x.npy", np.ones((2, 8)))
    out = jitquant("profile", "model.pt", "--inputs", "x.npy", "--top", 0).out
    assert r"[bold]\x1b[31m" in out and "\x1b" not in out
    assert "aten::relu" in out and "Float model" in out
    assert "needs --inputs" in fails("profile", "model.pt")


def test_inspect_plans_for_a_backend():
    save(mlp())
    for backend, precision in (("torch", "dynamic"), ("native", "per_row")):
        found = jitquant("inspect", "model.pt", "--backend", backend, "--json").json
        assert found["planned_for"] == backend
        assert {layer["precision"] for layer in found["layers"]} == {precision}
