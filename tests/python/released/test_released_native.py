"""Native files that a release wrote give the results that they gave then. `write_native.py` writes them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_close, assert_identical, kinds, nodes

import jitquant.runtime

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/native_calls.pt"))

# The values that each enumerated argument has in format 1.
CODES = {
    "activation": range(10),
    "combine": range(4),
    "linear.norm": range(3),
    "norm.norm": (1, 2),
    "pool.kind": range(3),
    "resize.kind": range(3, 7),
    "attention.masking": range(3),
    "recurrent.cell": range(2),
    "cell.cell": range(4),
    "embedding.bits": (4, 8),
    "embedding_bag.bits": (4, 8),
    "embedding_bag.mode": range(3),
    "pack_weight.bits": (4, 8, 32),
}

every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def modules(release):
    return {name: torch.jit.load(release / f"native_{name}.pt") for name in calls(release)}


def calls(release):
    return torch.load(release / "native_calls.pt")


@torch.no_grad()
def assert_same_results(release):
    for name, module in modules(release).items():
        arguments, results = calls(release)[name]
        if name == "packing":
            assert_identical(results, module(*arguments))
        else:  # Float steps differ between ISAs in their last bits, which can move a quantized value by one.
            assert_close({name: results}, {name: module(*arguments)}, 50)


@every_release
def test_the_results_are_the_same(release):
    assert_same_results(release)


@pytest.mark.parametrize("isa", ["portable", "avx2"])
def test_the_results_are_the_same_on_a_lesser_cpu(isa):
    if isa == "avx2" and not jitquant.runtime.isa().startswith(("avx", "amx")):
        pytest.skip(f"this CPU has no {isa}")
    code = f"import {Path(__file__).stem} as t; [t.assert_same_results(release) for release in t.RELEASES]"
    path = os.pathsep.join([str(HERE), str(HERE.parent), str(Path(jitquant.__file__).parents[1])])
    environment = os.environ | {"JITQUANT_ISA": isa, "PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@every_release
@torch.no_grad()
def test_a_module_for_a_device_packs_its_weights(release):
    module, inputs = torch.jit.load(release / "ondevice_native.pt"), torch.load(release / "inputs.pt")
    for args in inputs:
        module.observe_forward(*args)
    module.quantize_forward(*inputs[0])
    assert_close(torch.jit.load(release / "float.pt")(*inputs[0]), module(*inputs[0]), 30)
    assert kinds(module, "quantized_forward")["jitquant::conv"] == 3


@every_release
def test_no_schema_has_changed(release):
    schemas = {str(schema) for schema in torch._C._jit_get_all_schemas()}
    assert set(json.loads((release / "native_schemas.json").read_text())) - schemas == set()


def stored_calls():
    for release in RELEASES:
        for module in modules(release).values():
            for method in module._c._method_names():
                graph = module._c._get_method(method).inlined_graph
                yield from (node for node in nodes(graph) if node.kind().startswith("jitquant::"))


def test_the_files_call_every_op_of_format_1():
    released = json.loads((RELEASES[0] / "native_schemas.json").read_text())
    names = {re.match(r"jitquant::(\w+)", schema)[1] for schema in released}
    page = (HERE.parents[2] / "docs" / "native-format.md").read_text()
    assert names <= set(re.findall(r"^(\w+)\(.*\) -> ", page, re.MULTILINE))
    # No file calls isa().
    assert names - {node.kind().removeprefix("jitquant::") for node in stored_calls()} == {"isa"}


def test_the_files_have_every_value_of_each_enumerated_argument():
    found = set()
    for node in stored_calls():
        op = node.kind().removeprefix("jitquant::")
        for argument, value in zip(
            torch._C.parse_schema(node.schema()).arguments, node.inputs(), strict=True
        ):
            if isinstance(code := value.toIValue(), int):
                found |= {(argument.name, code), (f"{op}.{argument.name}", code)}
    assert {(name, code) for name, codes in CODES.items() for code in codes} - found == set()
