"""jitquant.quantize: what it takes, and what it chooses for each layer."""

import copy
import json
import warnings

import pytest
import torch
from support import (
    assert_close,
    assert_identical,
    batches,
    bn,
    chain,
    conv,
    fc,
    images,
    kernels,
    rows,
    run,
    unchanged,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import jitquant
from jitquant import QuantizationError, quantize
from pipeline.tools import assert_accounted_for, compiled, layers, precisions, records, tracks

pytestmark = pytest.mark.usefixtures("untimed", "toy_layers_as_large")


def mixed():
    code = "return self.head(self.rnn(self.conv(self.table(x).transpose(1, 2)).transpose(1, 2))[0])"
    parts = {"table": nn.Embedding(50, 16), "conv": nn.Conv1d(16, 16, 3), "rnn": nn.LSTM(16, 16)}
    model = compiled(code, **parts, head=nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)))
    return model, [(torch.randint(50, (2, 9)),) for _ in range(3)]


AUTO = {"table": "table8", "conv": "static", "rnn": "dynamic", "head.0": "dynamic", "head.2": "dynamic"}


def test_each_layer_gets_the_precision_that_suits_it():
    model, inputs = mixed()
    with unchanged(model):
        result = quantize(model, inputs)
    assert precisions(tracks(model, result.module, inputs)) == AUTO


@pytest.mark.parametrize(
    ("options", "differences"),
    [
        ({"inputs": None}, {"conv": "float"}),
        ({"mode": "dynamic"}, {"conv": "float"}),
        ({"mode": "dynamic", "inputs": None}, {"conv": "float"}),
        ({"mode": "static"}, {"rnn": "float", "head.0": "static", "head.2": "static"}),
        ({"skip": "rnn"}, {"rnn": "float"}),
        ({"skip": ["head"]}, {"head.0": "float", "head.2": "float"}),
        ({"skip": ("*.2", "t?ble")}, {"head.2": "float", "table": "float"}),
        ({"skip": iter(["conv", "head.1"])}, {"conv": "float"}),
    ],
)
def test_mode_and_skip(options, differences):
    model, inputs = mixed()
    quantized = tracks(model, quantize(model, **{"inputs": inputs, **options}).module, inputs)
    assert precisions(quantized) == AUTO | differences
    assert_accounted_for(quantized)


def test_skipping_everything_changes_no_number():
    model, inputs = mixed()
    with pytest.warns(UserWarning, match="nothing was quantized"):
        tracks(model, quantize(model, inputs, skip="*").module, inputs, 100)


def reusing_one_buffer(tensors):
    buffer = torch.empty_like(tensors[0])
    for tensor in tensors:
        yield buffer.copy_(tensor)


FORMS = {
    "tuple of tensors": tuple,
    "tuples": lambda xs: [(x,) for x in xs],
    "lists": lambda xs: [[x] for x in xs],
    "keywords": lambda xs: [{"x": x} for x in xs],
    "iterator": iter,
    "one buffer": reusing_one_buffer,
    "gradients": lambda xs: [x.clone().requires_grad_() for x in xs],
    "loader": lambda xs: DataLoader(torch.cat(xs), batch_size=2),
    "loader with labels": lambda xs: DataLoader(TensorDataset(torch.cat(xs), torch.arange(6)), batch_size=2),
    "loader of dicts": lambda xs: DataLoader([{"x": x, "label": 1} for x in torch.cat(xs)], batch_size=2),
}


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_inputs_gives_the_same_result(form):
    model, inputs = compiled("return self.a(x)", a=conv()), images()
    tensors = [x for (x,) in inputs]
    want, got = quantize(model, tensors), quantize(model, FORMS[form](tensors))
    assert_identical(run(want.module, inputs), run(got.module, inputs))
    assert got.report.sqnr == want.report.sqnr


@pytest.mark.parametrize(
    ("arguments", "value", "item"),
    [
        ("x, gain: float = 2.0", "x * gain", lambda x: x),
        ("x, gain: float = 2.0", "x * gain", lambda x: {"gain": 0.5, "x": x}),
        ("x, y", "x - y", lambda x: (x, x.flip(0))),
        ("x: list[Tensor]", "x[0] - x[1]", lambda x: [x, x.flip(0)]),
        ("x: list[Tensor]", "x[0] - x[1]", lambda x: ([x, x.flip(0)],)),
        ("x: tuple[Tensor, Tensor]", "x[0] - x[1]", lambda x: (x, x.flip(0))),
        ("x: dict[str, Tensor]", "x['image']", lambda x: {"image": x}),
        ("x: dict[str, Tensor]", "x['x']", lambda x: {"x": x}),
        ("x: Tensor | None, y", "y if x is None else x", lambda x: (None, x)),
    ],
)
def test_signatures(arguments, value, item):
    model = compiled(f"return self.a({value})", arguments, a=conv())
    result = quantize(model, [item(x) for (x,) in images()])
    assert precisions(result.module)["a"] == "static" and result.report.sqnr > 30


@pytest.mark.parametrize("spell", [str, lambda path: path])
def test_model_from_a_path(tmp_path, spell):
    model, inputs = mixed()
    model.save(tmp_path / "model.pt")
    assert precisions(tracks(model, quantize(spell(tmp_path / "model.pt"), inputs).module, inputs)) == AUTO


@pytest.mark.parametrize("how", ["traced", "frozen", "training"])
@pytest.mark.may_warn("is in training mode")
def test_kinds_of_model(how):
    eager, inputs = nn.Sequential(conv(), bn(), nn.Dropout(), fc()).train(how == "training"), images()
    model = torch.jit.trace(eager, inputs[0]) if how == "traced" else torch.jit.script(eager)
    model = torch.jit.freeze(model) if how == "frozen" else model
    with unchanged(model):
        result = quantize(model, inputs)
    assert any("training mode" in text for text in result.report.warnings) == (how == "training")
    assert sorted(precisions(result.module).values()) == ["per_row", "static"] and result.report.sqnr > 25
    assert_close(run(eager.eval(), inputs), run(result.module, inputs), 25)


def test_inputs_are_not_changed():
    model, inputs = compiled("return self.a(x.mul_(2))", a=conv()), images()
    before = [(x.clone(),) for (x,) in inputs]
    result = quantize(model, inputs)
    assert_identical(before, inputs)
    tracks(model, result.module, inputs, 30)


def test_every_input_counts_in_calibration():
    model, inputs = chain(conv()), batches(2, 4, 8, 8) * 12 + [(torch.randn(2, 4, 8, 8) * 5,)]
    tracks(model, quantize(model, iter(inputs)).module, inputs[-1:], 22)


def test_same_inputs_give_the_same_file():
    model, inputs = mixed()
    first = records(quantize(model, inputs).module)
    torch.manual_seed(1)
    second = records(quantize(model, inputs).module)
    assert [name for name in first if first[name] != second.get(name)] == []


@pytest.mark.parametrize("name", ["x86", "fbgemm", "onednn", "qnnpack"])
def test_engine(name):
    if name not in torch.backends.quantized.supported_engines:
        pytest.skip(f"this build of torch has no {name} engine")
    (model, inputs), before = mixed(), torch.backends.quantized.engine
    result = quantize(model, inputs, engine=name)
    assert (result.report.engine, torch.backends.quantized.engine) == (name, before)
    undynamic = {"rnn": "weight_only", "head.0": "static", "head.2": "static"} if name == "onednn" else {}
    assert precisions(result.module) == AUTO | undynamic
    assert_close(run(model, inputs), run(result.module, inputs))
    tracks(model, result.module, inputs)


def edited(recipe, changes):
    return {**recipe, "layers": recipe["layers"] | changes}


def test_recipe_repeats_the_result(tmp_path):
    model, inputs = mixed()
    first = quantize(model, inputs, mode="static", skip="head.2")
    path = tmp_path / "recipe.json"
    path.write_text(json.dumps(first.report.recipe))
    for recipe in (first.report.recipe, path.read_text(), path):
        again = quantize(model, inputs, recipe=recipe)
        assert again.report.recipe == first.report.recipe
        assert_identical(run(first.module, inputs), run(again.module, inputs))


@pytest.mark.parametrize(
    "changes",
    [
        {"table": "table4"},
        {"table": "float", "conv": "float", "rnn": "float16"},
        {"head.0": "static", "head.2": "float16"},
    ],
)
def test_edited_recipe(changes):
    model, inputs = mixed()
    result = quantize(model, inputs, recipe=edited(quantize(model, inputs).report.recipe, changes))
    assert precisions(tracks(model, result.module, inputs, 16)) == AUTO | changes


def test_recipe_that_no_kernel_can_follow_is_announced():
    model, inputs = mixed()
    recipe = edited(quantize(model, inputs).report.recipe, {"rnn": "static"})
    with pytest.warns(UserWarning, match="'rnn' is float, not static"):
        tracks(model, quantize(model, inputs, recipe=recipe).module, inputs)


def test_recipe_tells_the_calls_of_one_layer_apart():
    model, inputs = compiled("return self.a(self.a(x))"), rows()
    recipe = quantize(model, inputs).report.recipe
    _, second = recipe["layers"]
    result = quantize(model, inputs, recipe=edited(recipe, {second: "float"}))
    assert kernels(result.module).total() == 1 and "recipe" in layers(result.module)[second].reason


def recipe_of(layers, version=1):
    return {"format": "jitquant-recipe", "version": version, "layers": layers}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mode": "fast"}, "mode must be"),
        ({"mode": "static", "inputs": None}, "needs inputs"),
        ({"engine": "cuda"}, "engine must be"),
        ({"skip": "haed"}, "did you mean 'head'"),
        ({"skip": [3]}, "paths or globs"),
        ({"inputs": []}, "empty"),
        ({"inputs": 3}, "iterable"),
        ({"inputs": [torch.zeros(2, 8), torch.zeros(2, 7)]}, r"input 2 \(float32 \[2, 7\]\)"),
        ({"inputs": [{"y": torch.zeros(2, 8)}]}, "input 1"),
        ({"inputs": [torch.full((2, 8), torch.nan)], "mode": "static"}, "finite"),
        ({"metric": len}, "go together"),
        ({"max_drop": 0.1}, "go together"),
        ({"min_sqnr": "high"}, "min_sqnr"),
        ({"recipe": recipe_of({"haed": "float"})}, "no layer 'haed'.*'head'"),
        ({"recipe": recipe_of({"head": "static"}), "inputs": None}, "needs inputs"),
        ({"recipe": recipe_of({}, version=2)}, "upgrade"),
        ({"model": nn.Linear(8, 8)}, "torch.jit.script"),
        ({"model": "no such model.pt"}, "no such model.pt"),
    ],
)
def test_refusal(options, words):
    model, before = compiled("return self.head(x)", head=fc()), torch.backends.quantized.engine
    with unchanged(model), pytest.raises(QuantizationError, match=words):
        quantize(**{"model": model, "inputs": rows(), "engine": "qnnpack", **options})
    assert torch.backends.quantized.engine == before


def test_qdq_module_predicts_the_result():
    model, inputs = mixed()
    result = jitquant.quantize(model, inputs)
    assert not kernels(tracks(result.module, result.qdq_module(), inputs, 30))


def test_result_does_not_follow_later_changes_to_the_model():
    model, inputs = mixed()
    quantized = quantize(model, inputs).module
    want = run(quantized, inputs)
    for parameter in model.parameters():
        parameter.detach().add_(1)
    assert_identical(want, run(quantized, inputs))


@pytest.mark.parametrize(
    "reuse", [copy.deepcopy, torch.jit.freeze, lambda inner: torch.jit.script(nn.Sequential(inner))]
)
def test_result_is_an_ordinary_script_module(reuse):
    model, inputs = mixed()
    tracks(model, reuse(quantize(model, inputs).module.eval()), inputs)


@pytest.mark.parametrize("kind", ["conv", "linear"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.warns("values that are not finite")
def test_input_that_is_not_finite(value, kind):
    """Either is allowed: to refuse it, or to ignore it and say so."""
    model, inputs = chain(conv() if kind == "conv" else fc()), images()
    inputs[0][0][0, 0].fill_(value)
    try:
        result = quantize(model, inputs)
    except QuantizationError as error:
        assert "finite" in str(error)
    else:
        assert any("finite" in text for text in result.report.warnings)
        assert kernels(tracks(model, result.module, inputs[1:]))


@pytest.mark.parametrize("gain", [0, 1e-20, 1e20])
@pytest.mark.may_warn("nothing was quantized")
def test_inputs_of_extreme_size(gain):
    model, inputs = chain(conv(bias=False), nn.ReLU(), conv(bias=False)), [(x * gain,) for (x,) in images()]
    tracks(model, quantize(model, inputs).module, inputs, 12)


def test_warnings_of_the_users_own_code_get_through():
    def inputs():
        warnings.warn("from the loader", stacklevel=2)
        yield from rows()

    def metric(_):
        warnings.warn("from the metric", DeprecationWarning, stacklevel=1)
        return 1.0

    with pytest.warns(Warning) as caught:
        report = jitquant.quantize(chain(fc()), inputs(), metric=metric, max_drop=0.1).report
    assert {"from the loader", "from the metric"} <= {str(warning.message) for warning in caught}
    assert not [text for text in report.warnings if "from the" in text]
