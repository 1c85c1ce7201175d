"""Bad input raises QuantizationError, names the cause and the module path, and changes nothing."""

import pytest
import torch
from support import assert_close, bag_inputs, bag_qconfig, chain, fc, rows, run, unchanged
from torch import Tensor, nn
from torch.ao import quantization as aq

import jitquant
from jitquant import passes
from passes.harness import DYNAMIC, OURS, STATIC, convert, net, prepare, prepare_ondevice

either_way = pytest.mark.parametrize("inplace", [False, True])


def refuses(model, *words, method="forward", inplace, quant_type=STATIC, insert=OURS):
    with unchanged(model), pytest.raises(jitquant.QuantizationError) as caught:
        insert(model._c, method, inplace, False, quant_type)
    message = str(caught.value).lower()
    assert "internal assert" not in message
    for word in words:
        assert word in message


def test_the_error_is_caught_by_code_written_for_torch():
    assert issubclass(jitquant.QuantizationError, RuntimeError)
    assert issubclass(jitquant.QuantizationError, ValueError)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: OURS(model, "forward", False, False, STATIC),
        lambda model: passes.insert_quant_dequant_for_ondevice_ptq(
            model, "observe_forward", False, False, DYNAMIC
        ),
        lambda model: jitquant.prepare_jit(model, {"": aq.default_qconfig}),
        lambda model: jitquant.convert_jit(model),
        lambda model: jitquant.quantize_dynamic_jit(model, {"": aq.default_dynamic_qconfig}),
        lambda model: jitquant.fuse_conv_bn_jit(model),
    ],
    ids=["pass", "ondevice_pass", "prepare", "convert", "dynamic", "fuse"],
)
def test_eager_module(call):
    with pytest.raises(jitquant.QuantizationError, match=r"(?i)script ?module"):
        call(fc())


@either_way
def test_missing_method(inplace):
    refuses(prepare(chain(fc()), rows()), "encode", "method", method="encode", inplace=inplace)


@either_way
@pytest.mark.parametrize("quant_type", [STATIC, DYNAMIC], ids=["static", "dynamic"])
def test_module_that_was_not_prepared(inplace, quant_type):
    refuses(chain(fc()), "prepare", inplace=inplace, quant_type=quant_type)


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.dtype, self.qscheme = torch.qint8, torch.per_tensor_affine

    def forward(self, x):
        return x


class ReturnsOneTensor(Observer):
    @torch.jit.export
    def calculate_qparams(self):
        return torch.ones(1)


class ReturnsThree(Observer):
    @torch.jit.export
    def calculate_qparams(self):
        return torch.ones(1), torch.zeros(1), torch.zeros(1)


class ReturnsStrings(Observer):
    @torch.jit.export
    def calculate_qparams(self):
        return "scale", "zero point"


class ReturnsManyScales(Observer):
    @torch.jit.export
    def calculate_qparams(self):
        return torch.ones(3), torch.zeros(3, dtype=torch.int64)


class ReturnsNan(Observer):
    @torch.jit.export
    def calculate_qparams(self):
        return torch.full([1], float("nan")), torch.zeros(1, dtype=torch.int64)


class Raises(Observer):
    @torch.jit.export
    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        raise ValueError("no statistics")


@either_way
@pytest.mark.parametrize("quant_type", [STATIC, DYNAMIC], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "observer", [ReturnsOneTensor, ReturnsThree, ReturnsStrings, ReturnsManyScales, ReturnsNan, Raises]
)
def test_observer_that_gives_no_usable_qparams(inplace, quant_type, observer):
    # The good layer comes first, so a pass that rewrites as it goes would have changed it already.
    model = torch.jit.script(net("return self.decoder(self.a(x))", decoder=nn.Sequential(fc())))
    good = aq.default_qconfig if quant_type == STATIC else aq.default_dynamic_qconfig
    inputs = rows()
    prepared = prepare(
        model, inputs, {"": good, "decoder": aq.QConfig(good.activation, observer)}, quant_type
    )
    refuses(prepared, "calculate_qparams", "decoder.0", inplace=inplace, quant_type=quant_type)
    assert_close(run(model, inputs), run(prepared, inputs), 100)


def bag_model():
    return torch.jit.script(
        net("return self.words(ids, offsets)", "ids, offsets", words=nn.EmbeddingBag(10, 8, mode="sum"))
    )


@either_way
def test_unknown_custom_op(inplace):
    prepared = prepare(bag_model(), bag_inputs(), bag_qconfig("embedding_bag_3bit"))
    refuses(prepared, "embedding_bag_3bit", "words", inplace=inplace)


@either_way
def test_converting_twice(inplace):
    refuses(convert(OURS, prepare(chain(fc()), rows()), debug=True), "prepare", inplace=inplace)


@either_way
@pytest.mark.parametrize(("method", "word"), [("forward", "observe_"), ("observe_encode", "observe_encode")])
def test_ondevice_needs_an_observe_method(inplace, method, word):
    insert = passes.insert_quant_dequant_for_ondevice_ptq
    refuses(
        prepare_ondevice(chain(fc())), word, method=method, inplace=inplace, quant_type=DYNAMIC, insert=insert
    )


class PlaceholderObserver(aq.PlaceholderObserver):
    @torch.jit.export
    def reset_min_max_vals(self):
        """Without this, torch's on-device prepare fails before the pass is reached."""
        return


@either_way
def test_ondevice_refuses_placeholder_observers(inplace):
    prepared = prepare_ondevice(
        chain(fc()), aq.QConfig(*[PlaceholderObserver.with_args(dtype=torch.float16)] * 2)
    )
    insert = passes.insert_quant_dequant_for_ondevice_ptq
    refuses(
        prepared,
        "placeholder",
        "_observer_",
        method="observe_forward",
        inplace=inplace,
        quant_type=DYNAMIC,
        insert=insert,
    )
