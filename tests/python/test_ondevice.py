"""A prepared module quantizes itself, in full TorchScript and in the lite interpreter."""

import io

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_close,
    assert_identical,
    bag_inputs,
    bag_qconfig,
    batches,
    bn,
    chain,
    conv,
    engine,
    fc,
    images,
    kernels,
    kinds,
    module,
    reloaded,
    rows,
    run,
    saved,
    script,
    unchanged,
    with_each,
)
from torch import nn
from torch.ao import quantization as aq
from torch.jit.mobile import _load_for_lite_interpreter

import jitquant
import jitquant.ondevice

prepare = jitquant.ondevice.prepare

RUNTIMES = ("full", "zip", "flatbuffer")
DEFAULT_QCONFIG = {"dynamic": aq.default_dynamic_qconfig, "static": aq.default_qconfig}
every_runtime = pytest.mark.parametrize("runtime", RUNTIMES)
both_modes = pytest.mark.parametrize("mode", DEFAULT_QCONFIG)
both_engines = pytest.mark.parametrize("engine_name", ["x86", "qnnpack"])


class Device:
    """A copy of a prepared module, saved and then loaded by one of the runtimes."""

    def __init__(self, prepared, runtime="full"):
        self.runtime = runtime
        if runtime == "full":
            self.model = reloaded(prepared)
        else:
            file = prepared._save_to_buffer_for_lite_interpreter(_use_flatbuffer=runtime == "flatbuffer")
            self.model = _load_for_lite_interpreter(io.BytesIO(file))

    def __getattr__(self, method):
        if self.runtime == "full":
            return getattr(self.model, method)
        return lambda *args: self.model.run_method(method, *args)

    def __call__(self, *args):
        return self.model(*args)


def quantize(device, inputs, method="forward"):
    getattr(device, f"reset_observers_{method}")()
    run(device, inputs, [f"observe_{method}"])
    run(device, inputs[:1], [f"quantize_{method}"])
    return device


def results(model, inputs, method="quantized_forward"):
    return list(run(model, inputs, [method]).values())


def floats(model, inputs, method="forward"):
    return results(reloaded(model), inputs, method)


def off_device(model, inputs, mode, qconfig):
    if mode == "dynamic":
        return jitquant.quantize_dynamic_jit(model, qconfig)
    return jitquant.quantize_jit(model, qconfig, run, [inputs])


def count(prepared, prefix, method="quantized_forward"):
    return sum(n for kind, n in kernels(prepared, method).items() if kind.startswith(f"quantized::{prefix}"))


def mlp(width=8):
    return chain(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))


def convnet():
    def forward(self, x):
        x = self.stem(x)
        y = self.body(x)
        y += x
        return self.head(F.adaptive_avg_pool2d(F.relu(y), 2).flatten(1))

    stem = nn.Sequential(conv(), bn(), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    return script(forward, stem=stem, body=nn.Sequential(conv(bias=False), bn()), head=nn.Linear(16, 8))


# The same result as off the device

SCHEMES = {
    "dynamic_per_tensor": (mlp, rows, "dynamic", aq.default_dynamic_qconfig, {"linear": 2}),
    "dynamic_per_channel": (mlp, rows, "dynamic", aq.per_channel_dynamic_qconfig, {"linear": 2}),
    "float16": (mlp, rows, "dynamic", aq.float16_dynamic_qconfig, {"linear": 2}),
    "static_per_tensor": (mlp, rows, "static", aq.default_qconfig, {"linear": 2}),
    "static_per_channel": (mlp, rows, "static", aq.default_per_channel_qconfig, {"linear": 2}),
    "static_convnet": (
        convnet,
        images,
        "static",
        aq.default_per_channel_qconfig,
        {"conv2d": 2, "add": 1, "linear": 1},
    ),
}


@every_runtime
@both_engines
@pytest.mark.parametrize("scheme", SCHEMES)
def test_matches_off_device(runtime, engine_name, scheme):
    build, make_inputs, mode, qconfig, expected = SCHEMES[scheme]
    if (scheme, engine_name) == ("float16", "qnnpack"):
        pytest.skip("qnnpack has no float16 kernel")
    model, inputs = build(), make_inputs()
    with engine(engine_name):
        with unchanged(model):
            prepared = prepare(model, {"": qconfig}, mode=mode)
        got = results(quantize(Device(prepared, runtime), inputs), inputs)
        reference = off_device(model, inputs, mode, {"": qconfig})
        # Not bit for bit: a batch norm folded at another time can move a value across a rounding step.
        assert_close(results(reference, inputs, "forward"), got, 40 if build is convnet else 80)
    assert_close(floats(model, inputs), got, 55 if scheme == "float16" else 20)
    assert {prefix: count(prepared, prefix) for prefix in expected} == expected
    assert all(("dynamic" in kind) == (mode == "dynamic") for kind in kernels(prepared, "quantized_forward"))


@every_runtime
@both_modes
def test_default_qconfig(runtime, mode):
    model, inputs = mlp(), rows()
    prepared = prepare(model, mode=mode)
    assert count(prepared, "linear") == 2
    assert_close(floats(model, inputs), results(quantize(Device(prepared, runtime), inputs), inputs))


@every_runtime
@pytest.mark.may_warn("may need a newer torch")
def test_histogram_observers(runtime):
    model, inputs = convnet(), images()
    prepared = prepare(model, {"": aq.get_default_qconfig("x86")}, mode="static")
    assert count(prepared, "conv2d") == 2
    assert_close(floats(model, inputs), results(quantize(Device(prepared, runtime), inputs), inputs), 18)


@both_modes
def test_a_layer_with_no_qconfig_stays_in_float(mode):
    model, inputs = mlp(), rows()
    prepared = prepare(model, {"": DEFAULT_QCONFIG[mode], "2": None}, mode=mode)
    assert count(prepared, "linear") == kinds(prepared, "quantized_forward")["aten::linear"] == 1
    assert_close(floats(model, inputs), results(quantize(Device(prepared), inputs), inputs))


# Training on the device


def train(model):
    """Change every parameter in place, by a rule that does not depend on its name."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(-3).add_(0.05)


@every_runtime
@pytest.mark.parametrize("scheme", SCHEMES)
def test_weights_changed_after_prepare(runtime, scheme):
    build, make_inputs, mode, qconfig, _ = SCHEMES[scheme]
    model, inputs = build(), make_inputs()
    prepared = prepare(model, {"": qconfig}, mode=mode)
    with unchanged(model):  # the two share no weights
        train(prepared)
    train(model)
    device = Device(prepared, runtime)
    assert_close(floats(model, inputs), results(device, inputs, "forward"), 80)
    got = results(quantize(device, inputs), inputs)
    assert_close(results(off_device(model, inputs, mode, {"": qconfig}), inputs, "forward"), got, 35)
    assert_close(floats(model, inputs), got, 18)


def test_weights_are_packed_as_they_are_when_quantize_runs():
    model, inputs = mlp(), rows()
    prepared = prepare(model)
    run(prepared, inputs, ["observe_forward"])
    with torch.no_grad():
        for parameter in [*model.parameters(), *prepared.parameters()]:
            parameter.neg_()  # keeps the observed, symmetric range right
    run(prepared, inputs[:1], ["quantize_forward"])
    assert_close(floats(model, inputs), results(prepared, inputs))


def test_gradients_reach_the_float_weights():
    model, (x,) = mlp(), rows()[0]
    prepared = prepare(model)
    for each in (model, prepared):
        each(x).square().sum().backward()
    want, got = (sorted(p.grad.norm().item() for p in each.parameters()) for each in (model, prepared))
    assert got == pytest.approx(want)


@every_runtime
def test_reset_forgets_earlier_data(runtime):
    inputs, prepared = rows(), prepare(mlp(), mode="static")
    used = Device(prepared, runtime)
    used.observe_forward(1000 * torch.randn(16, 8))
    fresh = Device(prepared, runtime)
    assert_identical(results(quantize(fresh, inputs), inputs), results(quantize(used, inputs), inputs))


@every_runtime
def test_statistics_add_up_over_calls(runtime):
    model, inputs = mlp(), [(10 * torch.randn(16, 8),), (0.1 * torch.randn(16, 8),)]
    device = quantize(Device(prepare(model, mode="static"), runtime), inputs)
    assert_close(floats(model, inputs[:1]), results(device, inputs[:1]))


# Kinds of model


def branch():
    def forward(self, x, flag: bool):
        return self.a(x) if flag else self.b(x)

    return script(forward), with_each(rows(), True, False), 2


def loop():
    def forward(self, x, n: int):
        x = self.a(x)
        for _ in range(n):
            x = self.b(x).tanh()
        return x

    return script(forward), with_each(rows(), 0, 2), 2


def called_twice():
    def forward(self, x):
        return self.a(self.a(x).relu())

    return script(forward), rows(), 2


def tied():
    first, second = fc(), fc()
    second.weight = first.weight
    return chain(first, second), rows(), 2


def tied_transposed():
    def forward(self, x):
        return F.linear(self.a(x), self.a.weight.t())

    return script(forward), rows(), 2


def computed():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(fc())).eval()
    return torch.jit.trace(model, rows()[0]), rows(), 1


def weight_also_read_in_float():
    def forward(self, x):
        return self.a(x), self.a.weight.sin()

    return script(forward), rows(), 1


def weight_from_the_input():
    def forward(self, x):
        return F.linear(self.a(x), x.sin())

    return script(forward), rows(), 1


def tied_to_an_embedding():
    table, head = nn.Embedding(10, 8), nn.Linear(8, 10)
    head.weight = table.weight
    return chain(table, head), [(torch.randint(10, (4, 6)),)], 1


def frozen():
    return torch.jit.freeze(mlp()), rows(), 2


def traced():
    def forward(self, x):
        return self.b(self.a(x).relu())

    return torch.jit.trace(module(forward), rows()[0]), rows(), 2


MODELS = [
    branch,
    loop,
    called_twice,
    tied,
    tied_transposed,
    computed,
    weight_also_read_in_float,
    weight_from_the_input,
    tied_to_an_embedding,
    frozen,
    traced,
]


@both_modes
@pytest.mark.parametrize("build", MODELS)
def test_model(mode, build):
    model, inputs, layers = build()
    with unchanged(model):
        prepared = prepare(model, mode=mode)
    assert count(prepared, "linear") == layers
    for runtime in RUNTIMES:
        assert_close(floats(model, inputs), results(quantize(Device(prepared, runtime), inputs), inputs))


@every_runtime
def test_dynamic_quantization_needs_no_data_for_a_branch(runtime):
    model, inputs, _ = branch()
    assert_close(
        floats(model, inputs), results(quantize(Device(prepare(model), runtime), inputs[:1]), inputs)
    )


@every_runtime
@pytest.mark.may_warn("must run observer")
def test_a_static_branch_that_saw_no_data_is_right_or_refused(runtime):
    model, inputs, _ = branch()
    device = Device(prepare(model, mode="static"), runtime)
    try:
        got = results(quantize(device, inputs[:2]), inputs)
    except (RuntimeError, torch.jit.Error) as error:
        assert "observe_forward" in own_message(error)
    else:
        assert_close(floats(model, inputs), got)


@every_runtime
@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize(("op", "floor"), [("embedding_bag_byte", 35), ("embedding_bag_4bit", 17)])
def test_embedding_bag(runtime, reduction, op, floor):
    def forward(self, ids, offsets):
        return self.bag(ids, offsets)

    model, inputs = script(forward, bag=nn.EmbeddingBag(10, 16, mode=reduction)), bag_inputs()
    prepared = prepare(model, {"": bag_qconfig(op)})
    assert count(prepared, op) == 1
    train(prepared)
    train(model)
    assert_close(floats(model, inputs), results(quantize(Device(prepared, runtime), inputs), inputs), floor)


# Several methods


def two_methods():
    @torch.jit.export
    def encode(self, x):
        return self.a(x)

    def forward(self, x):
        return self.b(self.encode(x))

    return script(forward, encode)


@every_runtime
@both_modes
@pytest.mark.parametrize("how", ["list", "again"])
@pytest.mark.parametrize("order", [("forward", "encode"), ("encode", "forward")], ids="-".join)
def test_methods_that_share_a_layer(runtime, mode, how, order):
    model, inputs = two_methods(), rows()
    if how == "list":
        prepared = prepare(model, method_name=["forward", "encode"], mode=mode)
    else:
        prepared = prepare(prepare(model, mode=mode), method_name="encode", mode=mode)
    assert [count(prepared, "linear", f"quantized_{method}") for method in ("forward", "encode")] == [2, 1]
    device = Device(prepared, runtime)
    for method in order:
        quantize(device, inputs, method)
    for method in order:
        assert_close(floats(model, inputs, method), results(device, inputs, f"quantized_{method}"))


@both_modes
@pytest.mark.parametrize(("method", "other"), [("forward", "encode"), ("encode", "forward")])
def test_a_method_left_in_float_keeps_its_weights(mode, method, other):
    model, inputs = two_methods(), rows()
    device = quantize(Device(prepare(model, method_name=method, mode=mode)), inputs, method)
    assert_close(floats(model, inputs, method), results(device, inputs, f"quantized_{method}"))
    assert_close(floats(model, inputs, other), results(device, inputs, other), 80)


# After quantizing


@both_modes
@both_engines
def test_save_and_load_after_quantizing(mode, engine_name):
    model, inputs = convnet(), images()
    with engine(engine_name):
        prepared = quantize(prepare(model, mode=mode), inputs)
        want = results(prepared, inputs)
        assert_close(floats(model, inputs), want, 18)
        for runtime in RUNTIMES:
            assert_identical(want, results(Device(prepared, runtime), inputs))


def test_save_and_load_between_observing_and_quantizing():
    model, inputs = mlp(), rows()
    prepared = prepare(model, mode="static")
    run(prepared, inputs, ["observe_forward"])
    device = Device(prepared, "zip")
    run(device, inputs[:1], ["quantize_forward"])
    assert_close(floats(model, inputs), results(device, inputs))


@both_modes
@pytest.mark.parametrize("freeze", [False, True])
def test_float_weights_are_freed(mode, freeze):
    def size(each):
        return len(saved(each).read())

    model = torch.jit.freeze(mlp(512)) if freeze else mlp(512)
    prepared = prepare(model, mode=mode)
    assert size(prepared) < 1.1 * size(model)
    assert size(quantize(prepared, batches(4, 512))) < 0.35 * size(model)


@both_modes
@both_engines
@pytest.mark.parametrize("runtime", ["zip", "flatbuffer"])
def test_stock_helper(mode, engine_name, runtime):
    model, inputs = mlp(), rows()[:1]
    with engine(engine_name):
        prepared = prepare(model, mode=mode, example_inputs=inputs)
        want = results(quantize(Device(prepared, runtime), inputs), inputs)
        device = Device(prepared, runtime)
        torch._C._quantize_ondevice_ptq_dynamic(device.model._c, "forward")
        got = results(device, inputs, "forward")  # the helper puts the quantized method in its place
    assert_identical(want, got)
    assert_close(floats(model, inputs), got)


# Calls in the wrong order


def own_message(error):
    """What was raised, without TorchScript's traceback, whose quoted source could hold any word."""
    return str(error).rsplit("<--- HERE", 1)[-1].rsplit("Error: ", 1)[-1]


def attempt(device, method, args, advice):
    """The result of a call that may be refused, if the refusal says what to call."""
    try:
        return results(device, [args], method)
    except (RuntimeError, torch.jit.Error) as error:
        assert any(word in own_message(error) for word in advice), error
        return None


@every_runtime
@both_modes
class TestWrongOrder:
    @pytest.fixture(autouse=True)
    def _device(self, _same_start, runtime, mode):
        model, self.inputs = mlp(), rows()
        self.want = floats(model, self.inputs)
        self.device = Device(prepare(model, mode=mode), runtime)

    def assert_right(self):
        assert_close(self.want, results(self.device, self.inputs))

    def test_quantized_before_quantize(self):
        got = attempt(self.device, "quantized_forward", self.inputs[0], ["quantize_forward"])
        if got is not None:
            assert_close(self.want[:2], got)
        quantize(self.device, self.inputs)
        self.assert_right()

    @pytest.mark.parametrize("history", ["nothing", "observed_then_reset"])
    def test_quantize_before_observe(self, history):
        if history == "observed_then_reset":
            run(self.device, self.inputs, ["observe_forward"])
            self.device.reset_observers_forward()
        if attempt(self.device, "quantize_forward", self.inputs[0], ["observe_forward"]) is None:
            quantize(self.device, self.inputs)
        self.assert_right()

    def test_quantize_twice(self):
        before = results(quantize(self.device, self.inputs), self.inputs)
        attempt(self.device, "quantize_forward", self.inputs[0], ["quantized_forward", "already"])
        assert_identical(before, results(self.device, self.inputs))

    def test_the_whole_protocol_twice(self):
        quantize(self.device, self.inputs)
        self.device.reset_observers_forward()
        for method in ("observe_forward", "quantize_forward"):
            for args in self.inputs:
                attempt(self.device, method, args, ["quantized_forward", "already"])
        self.assert_right()

    def test_the_float_method_after_its_weights_were_freed(self):
        quantize(self.device, self.inputs)
        got = attempt(self.device, "forward", self.inputs[0], ["quantized_forward"])
        if got is not None:
            assert_close(self.want[:2], got)
        self.assert_right()


# Bad input


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"method_name": "encode"}, "encode"),
        ({"mode": "hybrid"}, "hybrid"),
        ({"qconfig_dict": {"encodr": aq.default_dynamic_qconfig}}, "encodr"),
    ],
    ids=["method", "mode", "qconfig_key"],
)
def test_bad_arguments(options, word):
    model = mlp()
    with unchanged(model), pytest.raises(ValueError, match=word):
        prepare(model, **options)


def test_eager_module():
    with pytest.raises(jitquant.QuantizationError, match=r"(?i)script ?module"):
        prepare(fc())
