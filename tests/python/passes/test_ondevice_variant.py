"""The variant that leaves qparams to calls at run time, between torch's on-device prepare and finalize."""

import pytest
import torch
from support import (
    assert_close,
    assert_identical,
    chain,
    fc,
    kernels,
    kinds,
    nodes,
    reloaded,
    rows,
    run,
    unchanged,
)
from torch import nn
from torch.ao import quantization as aq
from torch.jit._recursive import wrap_cpp_module

from jitquant import passes
from passes.harness import (
    CAPTURES,
    CHOOSE,
    DYNAMIC,
    Q_CHANNEL,
    STATIC,
    Q,
    capture,
    net,
    observers,
    prepare_ondevice,
    qparams,
    sequence,
    wiring,
)

OURS = passes.insert_quant_dequant_for_ondevice_ptq
TORCHS = torch._C._jit_pass_insert_quant_dequant_for_ondevice_ptq
QCONFIGS = {"per_tensor": aq.default_dynamic_qconfig, "per_channel": aq.per_channel_dynamic_qconfig}
both_schemes = pytest.mark.parametrize("qconfig", QCONFIGS.values(), ids=QCONFIGS)
BODIES = {
    "one_layer": ("return self.a(x)", 1),
    "two_layers": ("return self.b(self.a(x).relu())", 2),
    "shared_input": ("return self.a(x) - self.b(x)", 2),
    "functional": ("return F.linear(self.a(x), self.w)", 2),
}


def insert(function, prepared, method="forward", quant_type=DYNAMIC):
    return wrap_cpp_module(function(prepared._c, f"observe_{method}", False, False, quant_type))


def on_device(inserted, inputs, method="forward"):
    """Finalize, ship a copy, and let it quantize itself."""
    final = torch._C._jit_pass_quant_finalize_for_ondevice_ptq(inserted._c, DYNAMIC, f"quantize_{method}")
    model = reloaded(wrap_cpp_module(final))
    getattr(model, f"reset_observers_{method}")()
    run(model, inputs[:1], [f"observe_{method}", f"quantize_{method}"])
    return model


def results(model, inputs, method):
    return list(run(model, inputs, [method]).values())


@both_schemes
@pytest.mark.parametrize("how", CAPTURES)
@pytest.mark.parametrize("name", BODIES)
def test_like_torch(qconfig, how, name):
    (body, count), inputs = BODIES[name], rows()
    model = capture(
        net(body, **({"w": nn.Parameter(torch.randn(8, 8))} if "self.w" in body else {})), how, inputs
    )
    prepared = prepare_ondevice(model, qconfig)
    with unchanged(prepared):
        ours = insert(OURS, prepared)
    torchs = insert(TORCHS, prepared)
    assert wiring(ours, "quantize_forward") == wiring(torchs, "quantize_forward")
    assert sequence(ours, "quantize_forward") == sequence(torchs, "quantize_forward")

    ours, torchs = on_device(ours, inputs), on_device(torchs, inputs)
    assert kernels(ours, "quantized_forward") == {"quantized::linear_dynamic": count}
    got = results(ours, inputs, "quantized_forward")
    assert_identical(results(torchs, inputs, "quantized_forward"), got)
    assert_close(results(model, inputs, "forward"), got)


@both_schemes
def test_qparams_come_from_calls_and_nothing_is_computed_ahead(qconfig):
    prepared = prepare_ondevice(chain(fc(), fc()), qconfig)
    result = insert(OURS, prepared)
    graph = result._c._get_method("quantize_forward").graph
    calls = [node for node in nodes(graph) if node.kind() == "prim::CallMethod"]
    assert [call.s("name") for call in calls] == ["calculate_qparams"] * 2

    per_channel = qconfig is aq.per_channel_dynamic_qconfig
    for call in calls:
        (unpack,) = (use.user for use in call.output().uses())
        assert unpack.kind() == "prim::TupleUnpack"
        (quantize,) = (use.user for use in unpack.outputsAt(0).uses())
        assert quantize.kind() == (Q_CHANNEL if per_channel else Q)
        read = [value.node().s("name") for value in list(quantize.inputs())[3:]]
        assert read == (["ch_axis", "dtype"] if per_channel else ["dtype"])
    assert not qparams(result)
    assert observers(result) == observers(prepared)


def test_the_other_methods_are_left_as_they_are():
    prepared = prepare_ondevice(chain(fc(), nn.ReLU(), fc()))
    result = insert(OURS, prepared)
    assert set(result._c._method_names()) == {*prepared._c._method_names(), "quantize_forward"}
    for method in ("forward", "observe_forward", "reset_observers_forward"):
        assert kinds(result, method) == kinds(prepared, method)
        assert not {Q, CHOOSE} & {node.kind() for node in nodes(result._c._get_method(method).graph)}


def test_inplace_gives_the_same_method():
    prepared = prepare_ondevice(chain(fc()))
    want = sequence(insert(TORCHS, prepared), "quantize_forward")
    result = wrap_cpp_module(OURS(prepared._c, "observe_forward", True, False, DYNAMIC))
    assert sequence(result, "quantize_forward") == want


def test_branch():
    model = torch.jit.script(net("return self.a(x) if flag else self.b(x)", "x, flag: bool"))
    prepared = prepare_ondevice(model)
    ours, torchs = insert(OURS, prepared), insert(TORCHS, prepared)
    assert wiring(ours, "quantize_forward") == wiring(torchs, "quantize_forward")
    assert kinds(ours, "quantize_forward")[Q] == 2


def test_static_observers():
    model, inputs = chain(fc(), nn.ReLU(), fc()), rows()
    prepared = prepare_ondevice(model, aq.default_qconfig, STATIC)
    result = insert(OURS, prepared, quant_type=STATIC)
    run(result, inputs, ["observe_forward"])
    # Before finalize, quantize_forward computes the simulated result.
    assert_close(results(model, inputs, "forward"), results(result, inputs, "quantize_forward"))
    assert sequence(result, "quantize_forward").count(Q) == 5
