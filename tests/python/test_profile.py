"""`jitquant.profile`. The sizes of the results show that each op is credited to the right layer."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from pipeline.tools import compiled
from support import assert_identical, chain, fc, module, recipe_of, reloaded, run, script, unchanged
from torch import Tensor, nn

import jitquant
from jitquant import Call, QuantizationError
from jitquant._profiling import timing
from jitquant._reports.advice import what_to_try
from jitquant._reports.report import MethodFigures, OutputFigures

pytestmark = pytest.mark.usefixtures("untimed")
BACKENDS = pytest.mark.parametrize("backend", ["torch", "native"])


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(timing, "_MAX_ROUNDS", 3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(16, 48, 3, padding=1), nn.Conv2d(48, 16, 1)

    def forward(self, x):
        return x + self.narrow(self.wide(x).relu())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, 16, 3), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.stem(x).relu()
        for block in self.blocks:
            x = block(x)
        return self.head(x.cumsum(2).mean((2, 3)))


def photos():
    return [torch.randn(1, 3, 18, 18) for _ in range(2)]


def by_name(profile):
    return {layer.name: layer for layer in profile.layers}


def quantized(model, inputs, **options):
    return reloaded(jitquant.quantize(model, inputs, min_sqnr=None, **options).module)


@pytest.mark.parametrize("form", ["scripted", "traced", "torch", "native"])
def test_layers_have_the_names_of_the_model(form, tmp_path):
    eager, inputs = Net().eval(), photos()
    model = torch.jit.trace(eager, inputs[0]) if form == "traced" else torch.jit.script(eager)
    is_float = form in ("scripted", "traced")
    (model if is_float else quantized(model, inputs, backend=form)).save(tmp_path / "model.pt")
    profile = jitquant.profile(tmp_path / "model.pt", inputs)

    assert profile.backend == ("float" if is_float else form)
    layers = by_name(profile)
    for name, sizes in {"blocks.1.wide": "[1, 48, 16, 16]", "head": "10]"}.items():
        assert layers[name].result.endswith(sizes)
        assert layers[name].layers[:1] == ([] if is_float else [name])
    assert [name for name in layers if "wide" in name] == ["blocks.0.wide", "blocks.1.wide"]
    assert [(op.op, op.calls) for op in layers[":cumsum"].ops] == [("aten::cumsum", 1)]
    for parts in (profile.layers, profile.ops):
        assert sum(part.ms for part in parts) + profile.between_ops_ms == pytest.approx(profile.timed_ms)
    outside = sum(op.ms_outside_kernels for op in profile.ops) + profile.between_ops_ms
    assert profile.share_outside_kernels == (None if is_float else pytest.approx(outside / profile.timed_ms))
    assert "blocks.1.wide" in str(profile)
    document = json.loads(profile.to_json())
    assert (document["format"], document["version"]) == ("jitquant-profile", 1)


def test_one_call_lists_all_the_layers_that_it_runs():
    inputs = photos()
    layers = by_name(
        jitquant.profile(quantized(torch.jit.script(Net().eval()), inputs, backend="native"), inputs)
    )
    assert layers["blocks.0.narrow"].layers == ["blocks.0.narrow", "blocks.0:add"]
    assert layers["blocks.0.narrow"].ms_outside_kernels == 0

    body = "return self.q(x).view(-1, 2, 32) + self.k(x).view(-1, 2, 32)"
    model, inputs = compiled(body, q=nn.Linear(64, 64), k=nn.Linear(64, 64)), [torch.randn(1, 64)]
    assert by_name(jitquant.profile(quantized(model, None), inputs))["q"].layers == ["q", "k"]


@BACKENDS
def test_why_ops_are_outside_the_kernels(backend, monkeypatch):
    monkeypatch.setattr("jitquant._profiling.profile._COSTLY_SHARE", 0)
    body = "return self.c(self.b(F.pad(self.a(x), [1, 1, 1, 1], value=2.0).relu_())).cumsum(1)"
    model = compiled(body, **{name: nn.Conv2d(16, 16, 3) for name in "abc"})
    inputs = [torch.randn(1, 16, 12, 12)]
    result = quantized(model, inputs, backend=backend, skip="c")
    profile = jitquant.profile(result, inputs)
    reasons = {entry.op: (entry.names, entry.reason) for entry in profile.not_fused}
    assert by_name(profile)["c"].precision == "float"
    # The native runtime has a kernel for float convolutions too.
    in_float = (["c"], "the layer stays in float: it is skipped by 'c'") if backend == "torch" else None
    assert reasons.get("aten::conv2d") == in_float
    assert ("no int8 kernel" if backend == "torch" else "no operator") in reasons["aten::cumsum"][1]
    assert not any("conv2d" in op for op in reasons if op != "aten::conv2d")


def test_the_reason_of_a_pass_is_given_at_its_own_op(monkeypatch):
    monkeypatch.setattr("jitquant._profiling.profile._COSTLY_SHARE", 0)
    model, inputs = chain(fc(), nn.LayerNorm([4, 8]), fc()), [torch.randn(2, 4, 8)]
    profile = jitquant.profile(quantized(model, inputs, backend="native"), inputs)
    [entry] = [entry for entry in profile.not_fused if entry.op == "aten::layer_norm"]
    assert entry.names == ["1"] and "over more than the last dimension" in entry.reason


@BACKENDS
def test_only_what_runs_is_counted(backend):
    body = "for _ in range(n):\n    x = self.a(x) if n > 2 else self.b(x)\nreturn x"
    model = compiled(body, "x, n: int", a=nn.Linear(64, 64), b=nn.Linear(64, 64))
    layers = by_name(jitquant.profile(quantized(model, None, backend=backend), [(torch.randn(2, 64), 5)]))
    assert "b" not in layers
    assert [op.calls for op in layers["a"].ops if "linear" in op.op] == [5]


def test_names_survive_branches_that_were_moved_into_functions():
    names = [str(index) for index in range(60)]
    model, inputs = chain(*(fc() for _ in names)), [torch.randn(2, 8)]
    recipe = recipe_of(dict.fromkeys(names, "per_row"))
    result = quantized(model, None, recipe=recipe)
    assert "branch_" in result.code
    layers = by_name(jitquant.profile(result, inputs))
    assert [layers[name].layers for name in names] == [[name] for name in names]


def test_methods_weigh_as_often_as_they_are_called():
    @torch.jit.export
    def encode(self, x: Tensor) -> Tensor:
        return self.a(x)

    def forward(self, x):
        return self.b(x)

    x = torch.randn(2, 8)
    profile = jitquant.profile(script(encode, forward), [Call("encode", x), *[x] * 18, Call("a", x)])
    assert [(m.name, m.calls) for m in profile.methods] == [("encode", 1), ("forward", 18), ("a.forward", 1)]
    calls = {layer.name: layer.ops[0].calls for layer in profile.layers}
    assert calls == pytest.approx({"encode/a": 0.05, "b": 0.9, "a.forward/a": 0.05})


def test_state_inputs_and_random_numbers_are_left_alone():
    def forward(self, x):
        self.total.add_(x.mul_(2).sum() + torch.rand(1))
        self.seen.append(1)
        return self.a(x) + len(self.seen)

    model = script(forward, total=torch.zeros(1), seen=[0])
    x = torch.randn(2, 8)
    before = x.clone(), torch.get_rng_state()
    with unchanged(model):
        jitquant.profile(model, [x, x])
    assert model.seen == [0]
    assert_identical(before, (x, torch.get_rng_state()))


def test_hooks_and_forks_are_timed():
    def forward(self, x):
        return torch.jit.wait(torch.jit.fork(self.a, x))

    def hook(self, arguments: tuple[Tensor]) -> tuple[Tensor]:
        return (arguments[0].tanh(),)

    eager = module(forward)
    eager.register_forward_pre_hook(hook)
    profile = jitquant.profile(torch.jit.script(eager), [torch.randn(2, 8)])
    assert {"aten::tanh", "aten::linear"} <= {op.op for op in profile.ops}
    assert "a" in by_name(profile)


def test_a_float_model_keeps_its_fused_ops():
    model = torch.jit.script(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval())
    inputs = [(torch.randn(1, 4, 16),)]
    before = run(model, inputs)
    assert jitquant.profile(model, inputs).ops[0].op == "aten::_transformer_encoder_layer_fwd"
    assert_identical(before, run(model, inputs))


def test_a_stream_is_not_read_to_its_end():
    assert jitquant.profile(chain(fc()), itertools.repeat(torch.randn(2, 8))).methods[0].calls == 8


def test_a_file_of_an_older_release():
    folder = Path(__file__).parent / "released" / "d30a7b9"
    with pytest.warns(UserWarning, match="quantize the model again"):
        profile = jitquant.profile(folder / "result.pt", torch.load(folder / "inputs.pt"))
    assert profile.backend == "torch" and 0 < profile.share_outside_kernels < 1


def test_bad_input():
    model = chain(fc())
    with pytest.raises(QuantizationError, match="inputs is empty"):
        jitquant.profile(model, [])
    with pytest.raises(QuantizationError, match=r"rejects input 1 \(float32 \[2, 5\]\)"):
        jitquant.profile(model, [torch.randn(2, 5)])
    with pytest.raises(QuantizationError, match="expected a script module"):
        jitquant.profile(fc(), [torch.randn(2, 8)])
    newer = quantized(model, None)
    newer._jitquant_origins = (2, *newer._jitquant_origins[1:])
    with pytest.raises(QuantizationError, match="version 2 from a newer jitquant"):
        jitquant.profile(newer, [torch.randn(2, 8)])


def test_advice_follows_from_the_figures():
    def layer(name, sqnr):
        return jitquant.Layer(
            name, name, "forward", "aten::linear", "per_row", "jitquant::linear", "", 64, sqnr
        )

    def flags(**fields):
        layers = [layer("a", 40), layer("my head", 20), layer("c", 38)]
        return [step.flags for step in what_to_try(jitquant.Report(layers, "", 4, 1, **fields), None)]

    assert flags() == ["--inputs PATH", "--backend native"]
    guessed = [
        MethodFigures("forward", 9, [OutputFigures("", "logits", task="classification", is_guessed=True)])
    ]
    assert flags(methods=guessed, agreement_interval=(0.7, 1), target_met=True, backend="native")[:-1] == [
        "--task classification",
        "--validation PATH",
        "--skip 'my head'",
        "--weight-bits 4",
    ]
    assert "--backend native" not in flags(methods=guessed, target_met=False)
