"""The examples in the docs and in examples/ run, and the docs agree with the code."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from support import assert_close, chain, conv, fc, images, kernels, rows, run
from torch import nn

import jitquant
import jitquant.runtime

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_python_examples(page, tmp_path, monkeypatch):
    if page.stem == "executorch":
        pytest.importorskip("executorch")
    # From a file, since TorchScript reads the source of a class.
    script = tmp_path / f"{page.stem.replace('-', '_')}_examples.py"
    script.write_text("\n".join(python_blocks(page)))
    monkeypatch.chdir(tmp_path)
    assert "torch" in runpy.run_path(str(script), run_name=script.stem)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def exists(name, anchor):
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not exists(*link)] == []


@pytest.mark.parametrize("name", ["ops", "api"])
def test_a_generated_page_is_current(name):
    page = runpy.run_path(str(ROOT / "docs" / f"{name}.py"))["page"]()
    assert (ROOT / "docs" / f"{name}.md").read_text() == page + "\n"


def test_the_format_page_has_the_schema_of_every_op():
    """A released schema never changes, so this fails only for a new op."""
    text = (ROOT / "docs" / "native-format.md").read_text()
    lines = re.findall(r"^[\w.]+\(.*\) -> .*", text, re.MULTILINE)
    for name, table in re.findall(r"^`([A-Z]+)` stands for.*?\n\n(.*?)\n\n", text, re.MULTILINE | re.DOTALL):
        arguments = ", ".join(re.findall(r"^\| `(.*?)` \|", table, re.MULTILINE))
        lines = [line.replace(name, arguments) for line in lines]
    schemas = {
        str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("jitquant::")
    }
    # The quantizer has ops of its own, which record what calibration sees and are in no result.
    assert {schema for schema in schemas if "(a!)" not in schema} == {f"jitquant::{line}" for line in lines}


def example(name, *arguments, stdin=""):
    program = ROOT / "build" / "examples" / name
    if not program.exists():
        pytest.skip("the C++ examples are built by `make test`")
    return subprocess.run(
        [program, *arguments], input=stdin, check=True, capture_output=True, text=True
    ).stdout


@pytest.mark.parametrize("mode", ["dynamic", "static"])
def test_a_cpp_program_quantizes_on_the_device(mode, tmp_path):
    model = chain(conv(), nn.ReLU(), fc())
    prepared = jitquant.ondevice.prepare(model, mode=mode, example_inputs=images())
    prepared._save_for_lite_interpreter(str(tmp_path / "model.ptl"))
    sqnr = float(example("quantize_on_device", tmp_path / "model.ptl").split()[1])
    assert 25 < sqnr < 70  # higher, and nothing would have been rounded


def test_a_cpp_program_links_the_core(tmp_path):
    model, inputs = chain(fc(), nn.ReLU(), fc()), rows()
    model.save(tmp_path / "float.pt")
    assert "quantized::linear_dynamic" in example(
        "quantize_file", tmp_path / "float.pt", tmp_path / "int8.pt"
    )
    quantized = torch.jit.load(tmp_path / "int8.pt")
    assert_close(run(model, inputs), run(quantized, inputs), 30)
    assert kernels(quantized)["quantized::linear_dynamic"] == 2


def test_a_cpp_program_serves_a_native_file(tmp_path):
    model, x = chain(fc(), nn.ReLU(), fc()), torch.randn(20, 8)
    jitquant.quantize(model, backend="native").module.save(tmp_path / "native.pt")
    requests = "".join(" ".join(map(str, row)) + "\n" for row in [*x.tolist(), [1]])
    replies = example("serve_native", tmp_path / "native.pt", "1", "8", stdin=requests).splitlines()
    answers = dict(line.split(": ", 1) for line in replies)
    assert answers.pop("21").startswith("error")
    got = torch.tensor([[float(word) for word in answers[str(row + 1)].split()] for row in range(20)])
    assert_close(model(x).detach(), got, 30)
