"""What a release offered still works, and what it wrote still opens. Each folder here is one release.

`api.json` lists each public callable's parameters (`0:name` by position, `name=` if optional), each class's
members and each command's flags. The other files were written by that release, from `float.pt`.
"""

import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_close, kernels, kinds

import jitquant

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/api.json"))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    with torch.no_grad():
        yield request.param


def offered(name):
    if name.startswith("jitquant "):
        command = [sys.executable, "-m", *name.split(), "--help"]
        text = subprocess.check_output(command, env=os.environ | {"COLUMNS": "200"}, text=True)
        return set(re.findall(r"--[a-z][a-z-]+", text))
    module, _, member = name.removesuffix(".*").rpartition(".")
    value = getattr(importlib.import_module(module), member)
    if name.endswith(".*"):
        return {*dir(value), *getattr(value, "__dataclass_fields__", ())}
    parameters = [p for p in inspect.signature(value).parameters.values() if not p.name.startswith("_")]
    by_position = {f"{i}:{p.name}" for i, p in enumerate(parameters) if p.kind == p.POSITIONAL_OR_KEYWORD}
    return by_position | {f"{p.name}=" for p in parameters if p.default is not p.empty}


def assert_right(release, module):
    args = torch.load(release / "inputs.pt")[0]
    assert_close(torch.jit.load(release / "float.pt")(*args), module(*args), 20)
    assert kernels(module)


def assert_same_decisions(release, layers):
    then = json.loads((release / "recipe.json").read_text())["layers"]
    assert then.items() <= {layer.name: layer.precision for layer in layers}.items()


def test_the_api_has_lost_nothing(release):
    api = json.loads((release / "api.json").read_text())
    assert {name: lost for name, had in api.items() if (lost := set(had) - offered(name))} == {}


def test_a_prepared_module_converts(release):
    assert_right(release, jitquant.convert_jit(torch.jit.load(release / "prepared.pt")))


def test_a_module_for_a_device_quantizes_itself(release):
    module, inputs = torch.jit.load(release / "ondevice.pt"), torch.load(release / "inputs.pt")
    for args in inputs:
        module.observe_forward(*args)
    module.quantize_forward(*inputs[0])
    assert_right(release, module)


def test_a_result_runs_and_explains_itself(release):
    module = torch.jit.load(release / "result.pt")
    assert_right(release, module)
    assert_same_decisions(release, jitquant.explain(module))


def test_a_report_opens(release):
    assert_same_decisions(release, jitquant.Report.from_json((release / "report.json").read_text()).layers)


def test_a_recipe_means_the_same_layers(release):
    inputs = torch.load(release / "inputs.pt")
    result = jitquant.quantize(release / "float.pt", inputs, recipe=release / "recipe.json")
    assert_right(release, result.module)
    assert_same_decisions(release, result.report.layers)
    assert not [kind for kind in kinds(result.module) if kind.startswith("jitquant::")]


def test_a_new_kind_of_layer_is_numbered_after_the_released_kinds(release):
    released = json.loads((release / "layer_ops.json").read_text())
    newest = max(released.values())
    rows = jitquant._C.op_table()
    assert {row[0]: row[4] for row in rows if row[2] and row[4] <= newest} == released
