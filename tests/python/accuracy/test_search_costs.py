"""The search keeps the gain, takes little time, and says how it is doing."""

import logging
import math
import re
from types import SimpleNamespace

import pytest
import torch
from pipeline.tools import checked, compiled, tuned, weighted
from support import chain, recipe_of, sqnr
from torch import nn

import jitquant
from jitquant._backend.choice import Backend
from jitquant._base.notes import Notes
from jitquant._quantizing import progress, sensitivity
from jitquant._quantizing.correction import Correction
from jitquant._quantizing.job import Job
from jitquant._quantizing.planner import Candidate, Planner
from jitquant._quantizing.prices import Prices
from jitquant._quantizing.signature import read_samples
from jitquant._quantizing.trial import Rung, Trial, Unit

pytestmark = [pytest.mark.usefixtures("untimed"), pytest.mark.filterwarnings("ignore::UserWarning")]


def convs(count=4, width=32):
    return chain(*(part for _ in range(count) for part in (nn.Conv2d(width, width, 3, padding=1), nn.ReLU())))


def images(channels=32, size=8):
    return list(torch.randn(4, 1, channels, size, size))


def branches(count=8):
    """A sum of linear layers, of which the sine makes only the last sensitive."""
    layers = {f"l{i}": nn.Linear(256, 256) for i in range(count)}
    *plain, last = (f"self.{name}(x)" for name in layers)
    model = compiled(f"return {' + '.join(plain)} + 3 * (500 * {last}).sin()", **layers)
    return model, [torch.randn(1, 256) for _ in range(6)]


def priced(model, inputs, backend):
    job = Job(model, "static", Backend(backend), {}, [], [], True, Notes())
    job.calibrate(read_samples(model._c, inputs, print))
    trial = Trial(job.trial(True), None, {})
    return Prices(trial), {unit.names[0]: unit for unit in trial.units}


def test_a_step_pays_for_the_pool_that_leaves_int8_with_it():
    layers = {name: nn.Conv2d(16, 16, 1) for name in "abcd"}
    model = compiled("return self.d(torch.max_pool2d(self.c(self.b(self.a(x))), 3, 1, 1))", **layers)
    prices, units = priced(model, images(16, 64), "torch")
    assert prices.of_step({}, units["c"], 0, 1) > 1.5 * prices.of_step({}, units["b"], 0, 1)


def test_a_step_beside_a_float_layer_is_cheaper():
    prices, units = priced(chain(*(nn.Conv2d(64, 64, 1) for _ in range(5))), images(64, 32), "torch")
    alone, beside = (prices.of_step(plan, units["2"], 0, 1) for plan in ({}, {units["1"]: 1}))
    assert beside < 0.8 * alone


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_per_row_is_offered_to_convolutions_that_it_makes_faster_than_float(backend):
    model = chain(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 512, 1), nn.Conv2d(512, 512, 1))
    _, units = priced(model, images(8, 16), backend)
    offered = {name: "per_row" in [rung.precision for rung in unit.rungs] for name, unit in units.items()}
    assert not offered["0"] and offered["2"]


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_convolution_that_clips_steps_to_per_row(backend):
    model, inputs = chain(nn.Conv2d(512, 512, 1)), images(512)
    louder = [8 * x for x in images(512)]
    result, report = checked(model, inputs, validation=louder, min_sqnr=25, backend=backend)
    assert weighted(report) == {"0": "per_row"} and sqnr(model(louder[0]), result(louder[0])) > 25


@pytest.mark.parametrize("precision", ["per_row", "weight_only"])
def test_a_native_convolution_that_stepped_down_has_no_mean_error(precision):
    model, inputs = chain(nn.Conv2d(64, 64, 1)), [x + 3 for x in images(64, 32)]
    recipe = recipe_of({"0": precision})
    error = tuned(model, inputs, recipe=recipe, backend="native")(inputs[0]) - model(inputs[0])
    assert error.mean((0, 2, 3)).square().mean() < 0.1 * error.square().mean()


def test_attempts_do_not_convert_the_model(monkeypatch):
    conversions, attempts = [], []
    for owner, name, calls in ((Job, "convert", conversions), (Trial, "load", attempts)):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, f=method, log=calls: log.append(1) or f(*args))
    model, inputs = convs(6), images()
    plain = checked(model, inputs)[1]
    conversions.clear()
    assert checked(model, inputs, min_sqnr=plain.sqnr + 6)[1].target_met
    assert len(conversions) == 2 < len(attempts)


def test_steps_that_a_wrong_ranking_took_are_taken_back(monkeypatch):
    monkeypatch.setattr(sensitivity, "measure_harm", lambda noises, *_: dict.fromkeys(noises, 1.0))
    _, report = checked(*branches(4))
    assert report.target_met
    assert [layer.name for layer in report.layers if layer.stepped_from] == ["l3"]


def test_a_layer_that_spoils_one_input_of_many_is_found():
    layers = {name: nn.Conv2d(32, 32, 1) for name in "abcd"}
    model = compiled("return self.a(x) + self.b(x) + self.c(x) + self.d(y)", "x, y", **layers)
    inputs, validation = ([(x, x.flip(1)) for x in images() + images()] for _ in range(2))
    validation[5] = (validation[5][0], 30 * validation[5][1])
    _, report = checked(model, inputs, validation=validation, min_sqnr=25)
    assert report.target_met and [name for name, kind in weighted(report).items() if kind != "static"] == [
        "d"
    ]


def test_a_layer_that_harms_only_the_inputs_with_the_larger_errors_ranks_first():
    layers = {name: nn.Linear(256, 256, bias=False) for name in "abcd"}
    body = "return self.a(x) + self.b(x) + self.c(x) + 0.06 * (100 * self.d(y)).sin()"
    inputs = [(torch.randn(1, 256), number % 2 * torch.randn(1, 256)) for number in range(8)]
    model = compiled(body, "x, y", **layers)
    plain = checked(model, inputs, validation=inputs)[1]
    _, report = checked(model, inputs, validation=inputs, min_sqnr=plain.sqnr + 2)
    harms = {layer.name: layer.harm for layer in report.layers if layer.stepped_from}
    assert report.target_met and list(harms) == ["d"] and harms["d"] > 0.8


@pytest.mark.parametrize(
    ("errors", "picks"),
    [
        ([10, 11, 12, 13, 14, 15, 16, 17], [2, 6]),
        ([8, 7, 6, 5, 4, 3, 2, 1], [0, 2, 4, 6]),
        ([1, 99, 1, 1, 1, 1, 50, 1], [1, 6]),
        ([1, 2, 9], [0, 1, 2]),
    ],
    ids=["alike", "widely spread", "outliers", "few"],
)
def test_the_samples_to_rank_on_stand_for_all(errors, picks):
    samples = [SimpleNamespace(method="forward") for _ in errors]
    judge = SimpleNamespace(samples=samples, reference=SimpleNamespace(has_state=False))
    assert sensitivity.samples_to_rank_on(judge, 2, lambda some: errors[some[0]]) == picks


@pytest.mark.parametrize(
    ("plan", "load", "factor"),
    [
        ({"a": 2}, 0.5, 1.8),
        ({"b": 1}, 1.5, 1.8),  # other steps may well be worse
        ({"a": 2}, math.inf, 1.8),
        ({"a": 2}, 1.5, 1.2),
        ({}, 0.5, 1),
    ],
)
def test_a_mismatch_with_the_trial_counts_as_far_as_chance_does_not_explain_it(plan, load, factor):
    correction = Correction()
    correction.add_trial({"a": 1}, 1)
    correction.add_trial(plan, load)
    correction.add_conversion(1, 1.8)
    assert correction.factor == pytest.approx(factor)


def test_few_steps_follow_a_plan_that_narrowly_missed_when_converted():
    units = [Unit("conv", [str(i)], [i], [Rung("static", 1, 1), Rung("float", 3, 4)]) for i in range(100)]
    rungs = [unit.rungs for unit in units]
    trial = SimpleNamespace(units=units, rungs=rungs, links=[], work_of_load=1)
    trial.load = lambda plan: 1.1 if len(plan) <= 2 else 0.79
    ranking = SimpleNamespace(runs=0, harms={unit: [0.01, 0] for unit in units}, measure=lambda *_: None)
    planner = Planner(trial, ranking, Prices(trial), progress.Progress(math.inf))
    planner.take_back = lambda best, floor: best
    found = planner.descend(Candidate(dict.fromkeys(units[:2], 1), 1.1), least=1)
    assert found.load < 1 and len(found.plan) < 10


def test_losing_most_of_the_gain_is_said():
    assert not any("most of the gain" in text for text in checked(*branches(8))[1].warnings)
    warning = next(text for text in checked(*branches(2))[1].warnings if "most of the gain" in text)
    assert "1.6x smaller than float in place of 4.0x" in warning and "l1 stepped down" in warning


@pytest.mark.parametrize(
    ("backend", "speedup", "suggests"),
    [("torch", 1.2, True), ("torch", 0.5, True), ("torch", 3, False), ("native", 0.5, False)],
)
def test_a_small_gain_suggests_the_native_backend(untimed, backend, speedup, suggests):
    untimed[:] = [10.0, 10.0 / speedup]
    report = jitquant.quantize(convs(2), images(), backend=backend).report
    assert any("--backend native" in text for text in report.warnings) == suggests


def test_a_search_prints_few_lines_without_a_terminal(capfd, monkeypatch):
    monkeypatch.setattr(logging.getLogger("jitquant"), "level", logging.NOTSET)
    monkeypatch.setattr(progress, "_SECONDS_ON_TERMINAL", 0)
    monkeypatch.setattr(progress, "_SECONDS_IN_LOG", float("inf"))
    checked(*branches())
    assert 3 <= len(capfd.readouterr().err.splitlines()) <= 5


def test_the_time_left_follows_the_work_that_was_timed(monkeypatch, caplog):
    clock = [0.0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": staticmethod(lambda: clock[0])}))
    bar = progress.Progress(float("inf"))
    bar.expect(run=13, conversion=2)

    def work(kind, seconds):
        with bar.timing(kind):
            clock[0] += seconds

    work("conversion", 20)
    assert bar.seconds_left() is None
    for seconds in (9, 1, 1):  # the first run also compiles
        work("run", seconds)
    with caplog.at_level(logging.INFO, "jitquant"):
        bar.show("Ranking")
    assert re.search(r"51%, about 30 s left: Ranking", caplog.text)
