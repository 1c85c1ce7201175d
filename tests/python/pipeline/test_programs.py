"""Language features: hooks, submodules chosen at run time, forks, early exits, state and methods."""

import pytest
import torch
from support import (
    assert_close,
    bn,
    conv,
    fc,
    images,
    kernels,
    kinds,
    module,
    reloaded,
    rows,
    run,
    script,
    unchanged,
    with_each,
)
from torch import Tensor, nn

import jitquant
from pipeline.tools import compiled, either, layers, precisions, static, tracks


@pytest.fixture(params=["static", "dynamic"])
def mode(request):
    return request.param


def check(mode, model, inputs, count, **options):
    """Asserts that the result is right, and has `count` linear layers or more, none of them in float."""
    with unchanged(model):
        quantized = either(mode, model, inputs, **options)
    loaded = tracks(model, quantized, inputs)
    assert_close(run(model, inputs), run(quantized, inputs))
    found = [layer.precision for layer in layers(loaded).values() if layer.op == "aten::linear"]
    assert set(found) == {mode} and len(found) >= count
    return loaded


def shift(self, args: tuple[Tensor]) -> tuple[Tensor]:
    return (args[0] + 3,)


def negate(self, args: tuple[Tensor], output: Tensor):
    return -output


def add_input(self, args: tuple[Tensor], output: Tensor):
    return output + args[0]


@pytest.mark.parametrize("where", ["", "0", "2"])
def test_hooks_run_in_order(mode, where):
    eager = nn.Sequential(fc(), nn.ReLU(), fc()).eval()
    hooked = eager.get_submodule(where)
    hooked.register_forward_pre_hook(shift)
    hooked.register_forward_hook(negate)
    hooked.register_forward_hook(add_input)
    check(mode, torch.jit.script(eager), rows(), 2)


@torch.jit.interface
class Stage(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


def stages():
    return [fc(), nn.Sequential(fc(), nn.ReLU(), fc()), nn.Tanh()]


def from_list():
    def forward(self, x, key: int):
        stage: Stage = self.stages[key]
        return self.a(stage.forward(x))

    return script(forward, stages=nn.ModuleList(stages())), with_each(rows(), 0, 1, 2)


def from_dict():
    def forward(self, x, key: str):
        stage: Stage = self.stages[key]
        return self.a(stage.forward(x))

    named = nn.ModuleDict(zip("pqr", stages(), strict=True))
    return script(forward, stages=named), with_each(rows(), *"pqr")


@pytest.mark.parametrize("build", [from_list, from_dict])
def test_submodule_chosen_at_run_time(mode, build):
    check(mode, *build(), 4)


@pytest.mark.parametrize(("build", "key"), [(from_list, 3), (from_dict, "s")])
def test_unknown_key_is_still_an_error(build, key):
    model, inputs = build()
    with pytest.raises((RuntimeError, torch.jit.Error)):
        static(model, inputs)(inputs[0][0], key)


def test_qconfig_of_a_submodule_chosen_at_run_time():
    model, inputs = from_dict()
    quantized = tracks(model, static(model, inputs, {"": "static", "stages.q.2": None}), inputs)
    assert [name for name, precision in precisions(quantized).items() if precision == "float"] == [
        "stages.q.2"
    ]


class Delegate(nn.Module):
    stage: Stage

    def __init__(self):
        super().__init__()
        self.stage = nn.Sequential(fc(), nn.ReLU(), fc())

    def forward(self, x):
        return self.stage.forward(x)


def test_attribute_typed_as_an_interface(mode):
    check(mode, torch.jit.script(Delegate().eval()), rows(), 2)


def test_fork(mode):
    code = "task = torch.jit.fork(self.a, x); y = self.b(x); return self.c(torch.jit.wait(task) + y)"
    check(mode, compiled(code, c=fc()), rows(), 3)


def test_forks_in_a_list(mode):
    code = "tasks = [torch.jit.fork(head, x) for head in self.heads]; return [t.wait() for t in tasks]"
    check(mode, compiled(code, heads=nn.ModuleList([fc(), fc()])), rows(), 2)


EXITS = {
    "returns": "y = self.a(x)\nif n == 0: return y\ny = self.b(y)\nif n == 1: return y.relu()\nreturn -y",
    "return in a loop": "for i in range(2):\n    x = self.a(x)\n    if i == n: return self.b(x)\nreturn x",
    "break and continue": (
        "for i in range(4):\n    if i == 1:\n        continue\n    x = self.a(x)\n"
        "    if i >= n:\n        break\nreturn self.b(x)"
    ),
    "raise": "if n < 9:\n    y = self.a(x)\nelse:\n    raise ValueError('too many')\nreturn self.b(y)",
    "while": "while n > 0:\n    x = self.a(x) + x\n    n -= 1\nreturn self.b(x)",
    "optional": "y = self.a(x) if n > 0 else None\nreturn self.b(x if y is None else y), y",
}


@pytest.mark.parametrize("case", EXITS)
def test_early_exit(mode, case):
    check(mode, compiled(EXITS[case], "x, n: int"), with_each(rows(), 0, 1, 2), 2)


def test_checks_in_the_model_still_raise(mode):
    model = compiled(EXITS["raise"], "x, n: int")
    with pytest.raises(torch.jit.Error, match="too many"):
        reloaded(either(mode, model, with_each(rows(), 0)))(torch.randn(2, 8), 9)


def test_defaults_and_keywords_survive(mode):
    model = compiled(
        "return self.a(x) * gain if y is None else y", "x, y: Tensor | None = None, gain: float = 2.0"
    )
    (x,), quantized = rows()[0], reloaded(either(mode, model, rows() * 2))
    assert_close(model(x), quantized(x), 15)
    assert_close(model(x, gain=-1.0), quantized(gain=-1.0, x=x), 15)


def test_training_mode_is_announced_and_left_alone(mode):
    model = torch.jit.script(nn.Sequential(conv(), bn(), nn.Dropout(), fc()))
    inputs = images()
    with unchanged(model), pytest.warns(UserWarning, match="training mode"):
        quantized = either(mode, model, inputs)
    tracks(model.eval(), quantized, inputs)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_training_mode_fixed_by_a_trace_is_announced(mode):
    inputs = images()
    model = torch.jit.trace(nn.Sequential(conv(), bn(), nn.Dropout(), fc()), inputs[0], check_trace=False)
    with unchanged(model.eval()), pytest.warns(UserWarning, match="training mode"):
        either(mode, model, inputs)


def test_result_takes_eval_and_to(mode):
    model, inputs = compiled("return self.a(x)"), rows()
    tracks(model, either(mode, model, inputs).eval().to("cpu"), inputs)


class Stream(nn.Module):
    history: list[Tensor]

    def __init__(self):
        super().__init__()
        self.a, self.b = fc(), fc()
        self.calls, self.last, self.history = 0, torch.zeros(16, 8), []
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.calls += 1
        self.last = self.a(x + self.last)
        self.total += x[0]
        self.history.append(self.last)
        return self.b(self.last), self.total, self.calls, len(self.history)

    @torch.jit.export
    def reset(self):
        self.calls, self.last = 0, torch.zeros(16, 8)
        self.total.zero_()
        self.history.clear()


@pytest.mark.parametrize("nested", [False, True])
def test_state_starts_where_it_was_before_calibration(mode, nested):
    model, inputs = torch.jit.script((nn.Sequential(Stream()) if nested else Stream()).eval()), rows()
    run(model, inputs[:1])
    check(mode, model, inputs, 2)


def test_exported_method_resets_the_state(mode):
    model, inputs = torch.jit.script(Stream().eval()), rows()
    quantized = reloaded(either(mode, model, inputs))
    first = run(quantized, inputs)
    assert quantized.calls == 3
    quantized.reset()
    assert_close(first, run(quantized, inputs), 100)


def test_result_shares_no_state_with_the_model(mode):
    model, inputs = torch.jit.script(Stream().eval()), rows()
    quantized = either(mode, model, inputs)
    with unchanged(model):
        run(quantized, inputs)
    assert model.calls == 0 and not model.history


def test_exported_methods_that_call_each_other(mode):
    @torch.jit.export
    def encode(self, x):
        return self.a(x).relu()

    @torch.jit.export
    def decode(self, x):
        return self.b(x * 10)

    def forward(self, x):
        return self.decode(self.encode(x))

    model, inputs, methods = script(forward, encode, decode), rows(), ("forward", "encode", "decode")
    quantized = static(model, inputs, methods=methods) if mode == "static" else either(mode, model, inputs)
    quantized = tracks(model, quantized, inputs, methods=methods)
    for method in methods:
        assert kernels(quantized, method) and "aten::linear" not in kinds(quantized, method)
    assert {layer.method for layer in jitquant.explain(quantized)} == set(methods)


@torch.jit.script
class Pair:
    def __init__(self, first: Tensor, second: Tensor):
        self.first, self.second = first, second

    def total(self):
        return self.first + self.second


def test_script_class(mode):
    def forward(self, x):
        pair = Pair(self.a(x), x)
        pair.second = self.b(x)
        return self.a(pair.total())

    check(mode, torch.jit.script(module(forward)), rows(), 3)
