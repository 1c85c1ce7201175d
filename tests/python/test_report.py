"""Reports, recipes, and the measurements that go into them."""

import io
import json
import math
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor, nn

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError
from jitquant._files.models import load_model, save_model
from jitquant._judging import measure
from jitquant._judging.comparison import Comparison
from jitquant._judging.measure import latencies, saved_size
from jitquant._judging.reference import Reference
from jitquant._reports.recipe import read_recipe
from jitquant._reports.report import Layer, Report

CONV = Layer("tête", "tête", "forward", "aten::conv2d", "static", "quantized::conv2d", "", 4000, 31.25)
HEAD = Layer("head", "head", "forward", "aten::linear", "float", "", "it was skipped", 2000)
REPORT = Report([CONV, HEAD], "x86", 8_000_000, 2_000_000, 10.0, 20.0, 25.0, ["slower than float"])
DECISIONS = {"tête": "static", "head": "float"}


def test_table():
    lines = [" ".join(line.split()) for line in str(REPORT).splitlines()]
    assert "tête conv2d static 4.0 kB 31.2 dB quantized::conv2d" in lines
    assert "head linear float 2.0 kB - it was skipped" in lines
    assert "Size 8.0 MB 2.0 MB 4.00x smaller" in lines
    assert "Latency 10.0 ms 20.0 ms 2.00x slower" in lines
    assert "Warning: slower than float" in lines


def test_table_escapes_control_characters():
    assert r"a\x1b[2J\nb" in str(replace(REPORT, layers=[replace(CONV, name="a\x1b[2J\nb")]))


@pytest.mark.parametrize("value", [25.0, None, math.inf, -math.inf])
def test_json_round_trip(value):
    report = replace(REPORT, sqnr=value, layers=[replace(CONV, sqnr=value)])
    assert "Infinity" not in report.to_json()
    assert Report.from_json(report.to_json()) == report


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": "jitquant-report", "version": 1}', json.dumps(REPORT.recipe)]
)
def test_malformed_report(text):
    with pytest.raises(QuantizationError, match="the report"):
        Report.from_json(text)


def test_recipe_as_dict_and_text():
    assert read_recipe(REPORT.recipe) == read_recipe("\ufeff " + json.dumps(REPORT.recipe)) == DECISIONS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_recipe_file(tmp_path, encoding):
    path = tmp_path / "recipe.json"
    path.write_text(json.dumps(REPORT.recipe, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert read_recipe(path) == read_recipe(str(path)) == DECISIONS


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({**REPORT.recipe, "version": 2}, "upgrade jitquant"),
        ({**REPORT.recipe, "version": "1"}, 'needs "version": 1'),
        ({**REPORT.recipe, "layers": ["head"]}, 'needs "layers"'),
        ({**REPORT.recipe, "layers": {"head": "int8"}}, "'head' the unknown precision 'int8'"),
        (DECISIONS, '"format": "jitquant-recipe"'),
        (REPORT.to_json(), "the format 'jitquant-report'"),
        ('{"layers": {"a": "float", "a": "static"}}', "'a' twice"),
        ('{"layers":\n}', "line 2"),
        ("missing.json", "No such file"),
    ],
)
def test_bad_recipe(recipe, message):
    with pytest.raises(QuantizationError, match=message):
        read_recipe(recipe)


ONES = torch.ones(4)
MASKED = torch.tensor([1.0, -math.inf])


@pytest.mark.parametrize(
    ("want", "got", "expected"),
    [
        ([ONES], [ONES * 1.1], 20),
        ([ONES], [ONES], math.inf),
        ([1.0], [1.1], 20),
        ([{"a": [ONES * 1000, ONES]}], [{"a": [ONES * 1000, ONES * 1.1]}], 20),  # the worst position
        ([ONES, ONES * -1], [ONES, ONES * -1.1], 10 * math.log10(200)),  # pooled over the samples
        ([MASKED], [MASKED * 1.1], 20),
        ([MASKED], [torch.ones(2)], -math.inf),
        ([ONES], [ONES * math.nan], -math.inf),
        ([ONES], [ONES[None]], -math.inf),
        ([[ONES, ONES]], [[ONES]], -math.inf),
        ([ONES * 0], [ONES], -math.inf),
        ([(ONES.long(), "text", None)], [(ONES.long(), "text", None)], None),
    ],
)
def test_sqnr(want, got, expected):
    comparison = Comparison()
    for pair in zip(want, got, strict=True):
        comparison.add("forward", *pair)
    ratios = [output.sqnr for output in comparison.figures()[0].outputs if output.sqnr is not None]
    assert min(ratios, default=None) == pytest.approx(expected, abs=1e-4)


def outputs(module, samples):
    return Reference(module).results(samples)


@torch.jit.script
class Tally:
    def __init__(self):
        self.count = 0


class Stateful(nn.Module):
    seen: list[Tensor]
    last: Tensor | None

    def __init__(self):
        super().__init__()
        self.seen, self.last, self.calls = [], None, 0
        self.total = nn.Buffer(torch.zeros(4))
        self.grown = nn.Buffer(torch.zeros(1))
        self.weight = nn.Parameter(torch.zeros(4))

    def forward(self, x: Tensor):
        was_fresh = self.last is None
        self.seen.append(x.add_(1))
        self.last = x
        self.calls += 1
        self.weight[:2].add_(1)
        self.grown.resize_([self.grown.numel() + 1])
        counts = [len(self.seen), self.calls, self.grown.numel(), int(was_fresh), int(self.weight[0])]
        return self.total.add_(x), counts, torch.rand(1)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.tally = Tally()

    def forward(self, x: Tensor) -> int:
        self.tally.count += 1
        return self.tally.count


def test_measuring_changes_neither_the_module_nor_the_samples():
    module = torch.jit.script(nn.Sequential(Stateful()))
    samples = [Sample((torch.zeros(4),))] * 2
    first = outputs(module, samples)
    assert [total[0].item() for total, _, _ in first] == [1, 2]
    assert [counts for _, counts, _ in first] == [[1, 1, 2, 1, 1], [2, 2, 3, 0, 2]]
    assert all(time > 0 for time in latencies([module, module], samples)["forward"])
    torch.testing.assert_close(outputs(module, samples), first, rtol=0, atol=0)
    assert not samples[0].args[0].any()


def test_state_in_a_script_class():
    module = torch.jit.script(Counting())
    samples = [Sample((), {"x": ONES})] * 2
    assert outputs(module, samples) == outputs(module, samples) == [1, 2]


def test_state_in_a_script_class_that_python_does_not_know(tmp_path):
    with zipfile.ZipFile(io.BytesIO(torch.jit.script(Counting()).save_to_buffer())) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        for name, content in records.items():
            archive.writestr(name, content.replace(b"Tally", b"Other"))
    module, _ = load_model(tmp_path / "model.pt")
    samples = [Sample((ONES,))] * 2
    assert outputs(module, samples) == outputs(module, samples) == [1, 2]


def test_saved_size_is_the_size_of_the_file(tmp_path):
    layer = nn.Linear(8, 8)
    layer.empty = nn.Buffer(torch.zeros(0))  # makes torch's writer seek
    module = torch.jit.script(layer)
    save_model(module, tmp_path / "model.pt")
    assert saved_size(module) == (tmp_path / "model.pt").stat().st_size


def test_a_short_stall_does_not_decide_the_latency_of_a_slow_model(monkeypatch):
    clock, stalls = [0.0], iter([0, 0, 0.4, 0.4])  # after the two calls that warm up

    def slow(x):
        clock[0] += 0.2 + next(stalls, 0)

    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(measure, "bound_method", lambda *_: slow)
    (latency,) = latencies([torch.jit.script(nn.ReLU())], [Sample((ONES,))])["forward"]
    assert latency == pytest.approx(200)
