"""Freezing leaves no submodules, so the layers are named by what the module or its file still has."""

import inspect

import pytest
import torch
from support import recipe_of, reloaded
from torch import nn

import jitquant
from pipeline.tools import precisions

pytestmark = pytest.mark.usefixtures("untimed")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
        self.head = nn.Linear(64, 96)

    def forward(self, x):
        x = x + self.body(x)
        return self.head(x)


SUM, HEAD = (f"test_frozen_names.py:{inspect.getsourcelines(Net.forward)[1] + line}" for line in (1, 2))
OLD = [":linear", ":linear#2", ":add", ":linear#3"]
NAMES = {
    "in memory": ["body.0", "body.2", f"{SUM}:add", "head"],
    "scripted": [":linear:64x64", ":linear:64x64#2", f"{SUM}:add", ":linear:96x64"],
    "traced": [f"{SUM}:linear:64x64", f"{SUM}:linear:64x64#2", f"{SUM}:add", f"{HEAD}:linear:96x64"],
}


def frozen(form):
    eager = Net().eval()
    model = torch.jit.trace(eager, torch.randn(1, 64)) if form == "traced" else torch.jit.script(eager)
    return torch.jit.freeze(model) if form == "in memory" else reloaded(torch.jit.freeze(model))


@pytest.mark.parametrize("form", NAMES)
def test_new_and_old_names_select_the_same_layers(form):
    model, names = frozen(form), NAMES[form]
    want = dict(zip(names, ["dynamic", "float", "float", "dynamic"], strict=True))
    saved = NAMES["scripted"] if form == "in memory" else names
    for name in {names[1], saved[1], OLD[1]}:
        assert precisions(jitquant.quantize(model, skip=name).module) == want
        assert precisions(jitquant.quantize(model, recipe=recipe_of({name: "float"})).module) == want
    old_recipe = recipe_of(dict(zip(OLD, want.values(), strict=True)))
    assert precisions(jitquant.quantize(model, recipe=old_recipe).module) == want
    assert list(precisions(jitquant.quantize(model, skip=":linear#*").module).values()).count("float") == 3

    inputs = [torch.randn(1, 64)]
    assert names[3] in {layer.name for layer in jitquant.profile(model, inputs).layers}
    result = reloaded(jitquant.quantize(model).module)
    assert {names[1], names[3]} <= {layer.name for layer in jitquant.profile(result, inputs).layers}


def test_a_path_covers_the_layers_below_it():
    found = precisions(jitquant.quantize(frozen("in memory"), skip="body").module)
    assert [name for name, precision in found.items() if precision != "float"] == ["head"]


def test_two_names_of_one_layer_must_agree():
    with pytest.raises(jitquant.QuantizationError, match="'head' and ':linear#3', which are one layer"):
        jitquant.quantize(frozen("in memory"), recipe=recipe_of({"head": "dynamic", ":linear#3": "float"}))
