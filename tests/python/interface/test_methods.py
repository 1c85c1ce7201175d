"""Calls of any method, and what stays callable and readable."""

import pytest
import torch
from pipeline.tools import checked, tensor_bytes, weighted
from support import assert_close, chain, kernels, recipe_of, reloaded, run, script, unchanged
from torch import Tensor, nn
from torch.ao.quantization import default_per_channel_qconfig

import jitquant
from jitquant import Call, QuantizationError

pytestmark = [
    pytest.mark.usefixtures("untimed", "toy_layers_as_large"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv1d(80, 128, 3), nn.ReLU(), nn.Conv1d(128, 128, 3))

    def forward(self, x, target):
        return (self.encoder(x) - target).square().mean()

    @torch.jit.export
    def encode(self, x, cache):
        x = torch.cat([cache, x], 2)
        return self.encoder(x), x[:, :, -4:]


def chunk():
    return torch.randn(1, 80, 64), torch.randn(1, 80, 4)


def training_pair():
    return torch.randn(1, 80, 64), torch.randn(1, 128, 60)


@pytest.fixture
def speech():
    return torch.jit.script(Speech().eval())


def test_each_called_method_has_its_figures(speech):
    x, cache = chunk()
    with unchanged(speech):
        result, report = checked(speech, [training_pair(), Call("encode", x, cache=cache)])
    assert [(method.name, method.calls) for method in report.methods] == [("forward", 1), ("encode", 1)]
    assert report.methods[1].outputs[0].sqnr > 20 and report.methods[1].quantized_latency_ms
    assert not report.warnings
    assert kernels(result, "encode")
    args = chunk()
    assert_close(speech.encode(*args), result.encode(*args))


@pytest.mark.parametrize("called", ["forward", "encode"])
def test_a_method_that_no_input_reached_shares_the_weights(speech, called):
    inputs = [Call(called, *(chunk() if called == "encode" else training_pair())) for _ in range(4)]
    result, report = checked(speech, inputs)
    other = "forward" if called == "encode" else "encode"
    assert set(weighted(report).values()) == {"static"}
    assert any(f"no input called {other}" in text for text in report.warnings)
    assert tensor_bytes(result) < 0.3 * tensor_bytes(speech)
    args = chunk()
    assert_close(speech.encode(*args), result.encode(*args))


def test_a_layer_that_needs_float_has_it_in_unchecked_methods_too(speech):
    x, cache = chunk()
    x[..., 0] *= 1e5  # as in a spectrum, most values would round to zero
    with torch.no_grad():
        getattr(speech.encoder, "0").bias.zero_()
    precisions = weighted(checked(speech, [Call("encode", x, cache)], min_sqnr=None)[1])
    assert precisions["encode/encoder.0"] == precisions["encoder.0"] == "float"


def test_the_drop_in_keeps_no_float_copy_either(speech):
    result = jitquant.quantize_jit(speech, {"": default_per_channel_qconfig}, run, [[chunk()], ["encode"]])
    assert tensor_bytes(result) < 0.55 * tensor_bytes(
        speech
    )  # packed for one method, and plain for the other
    args = training_pair()
    assert_close(speech(*args), reloaded(result)(*args))


def test_skip_and_recipes_cover_all_methods_unless_named_apart(speech):
    inputs = [training_pair(), Call("encode", *chunk())]

    def in_float(**options):
        return {
            name for name, kind in weighted(checked(speech, inputs, **options)[1]).items() if kind == "float"
        }

    both = {"encoder.0", "encode/encoder.0"}
    assert in_float(skip="encoder.0") == in_float(recipe=recipe_of({"encoder.0": "float"})) == both
    assert in_float(recipe=recipe_of({"encoder.0": "float", "encode/encoder.0": "static"})) == {"encoder.0"}


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (Call("encod", *chunk()), "did you mean 'encode'"),
        (Call("encode", chunk()[0]), "cache"),
        (Call("encoder.9", chunk()[0]), "no method"),
    ],
)
def test_a_bad_call_names_its_cause(speech, item, message):
    with pytest.raises(QuantizationError, match=message):
        jitquant.quantize(speech, [item])


def test_surplus_items_point_to_call():
    def forward(self, x):
        return self.a(x)

    @torch.jit.export
    def step(self, x, cache):
        return self.a(x) + cache

    with pytest.warns(UserWarning, match=r"Call\('step'"):
        jitquant.quantize(script(forward, step), [(torch.randn(1, 8), torch.randn(1, 8))])


def test_calls_run_in_order_on_one_state():
    def forward(self, x):
        assert self.ready, "reset first"
        self.total += x
        return self.a(self.total)

    @torch.jit.export
    def reset(self):
        self.ready = True
        self.total.zero_()

    model = script(forward, reset, a=nn.Linear(64, 64), ready=False, total=torch.zeros(1, 64))
    stream = [Call("reset"), *torch.randn(6, 1, 64)]
    result, report = checked(model, iter(stream * 2))
    assert "in order" in report.measured_on
    assert not model.ready and not result.ready and not result.total.any()
    for module in (model, result):
        module.reset()
    assert_close(run(model, [(x,) for x in stream[1:]]), run(result, [(x,) for x in stream[1:]]))


@pytest.mark.parametrize(
    "wrap", [lambda batch: batch, lambda batch: (batch,), lambda batch: Call("forward", batch)]
)
def test_a_list_of_dicts_is_one_argument(wrap):
    def forward(self, batch: list[dict[str, Tensor]]):
        return [self.a(item["image"][None]) for item in batch]

    model, batch = script(forward, a=nn.Conv2d(3, 16, 3)), [{"image": torch.rand(3, 24, 24)}]
    result, report = checked(model, [wrap(batch)])
    assert weighted(report) == {"a": "static"}
    assert_close(model(batch), result(batch))


class Transducer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.joiner = nn.Linear(256, 256), nn.Linear(256, 256)

    def encode(self, x):
        return self.joiner(self.encoder(x))


@pytest.mark.parametrize("has_inputs", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_a_file_without_forward(traced, has_inputs):
    x, eager = torch.randn(1, 256), Transducer().eval()
    model = reloaded(torch.jit.trace_module(eager, {"encode": x}) if traced else torch.jit.script(eager))
    calls = [Call("encode", x)] if traced else [Call("encoder", x), Call("joiner.forward", x)]
    result, report = checked(model, calls if has_inputs else None)
    assert report.quantized_bytes < 0.35 * report.float_bytes
    assert kernels(result.encoder)
    assert_close(eager.encode(x), result.joiner(result.encoder(x)))
    if traced:
        assert_close(eager.encode(x), result.encode(x))


def test_inputs_for_a_missing_forward_point_to_call():
    with pytest.raises(QuantizationError, match="Call"):
        jitquant.quantize(torch.jit.script(Transducer().eval()), [torch.randn(1, 256)])


@pytest.mark.parametrize("how", ["keep", "list", "iterator"])
def test_a_submodule_stays_callable_when_it_is_named(how):
    model, x = chain(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)), torch.randn(1, 128)
    inputs = {"keep": [x], "list": [x, Call("0", x)], "iterator": iter([x, Call("0", x)])}[how]
    result, report = checked(model, inputs, keep=["0"] if how == "keep" else [])
    assert_close(getattr(model, "0")(x), getattr(result, "0")(x))
    assert_close(model(x), result(x))
    assert "2.forward" in report.dropped and "0.forward" not in report.dropped
    assert tensor_bytes(result) < 0.35 * tensor_bytes(model)


def test_keep_refuses_an_unknown_path():
    with pytest.raises(QuantizationError, match="nothing"):
        jitquant.quantize(chain(nn.Linear(8, 8)), keep="nothing")


class Recognizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(64, 3)
        self.out.ids = {"blank": 0}
        self.labels, self.sample_rate, self.gain = ["_", "ä", "b"], 16000, 2.0
        self.cutoff = nn.Buffer(torch.tensor(5.0))

    def forward(self, x):
        return self.out(x) * self.gain


def test_attributes_stay_readable():
    result, _ = checked(reloaded(torch.jit.script(Recognizer().eval())), [torch.randn(4, 64)])
    assert (result.labels, result.sample_rate, result.gain) == (["_", "ä", "b"], 16000, 2.0)
    assert (result.cutoff.item(), result.out.ids) == (5, {"blank": 0})


def test_a_kept_attribute_can_be_set():
    x = torch.randn(4, 64)
    result, _ = checked(torch.jit.script(Recognizer().eval()), [x], keep="gain")
    before = result(x)
    result.gain = 4.0
    assert torch.equal(result(x), 2 * before)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Conv2d(16, 16, 3, groups=16)],
        lambda: [nn.Conv2d(16, 8, 3), nn.Conv2d(8, 8, 2, groups=8)],
        lambda: [nn.Conv2d(16, 16, 3), nn.Tanh()],
    ],
)
def test_outputs_are_contiguous_where_floats_are(layers):
    model, x = chain(*layers()), torch.randn(2, 16, 8, 8)
    result, _ = checked(model, [x])
    assert kernels(result) and result(x).is_contiguous()
    assert_close(model(x), result(x))
