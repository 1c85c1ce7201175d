"""Judge one case against an implementation of the `quantize_jit` API."""

import copy
from collections import Counter
from contextlib import nullcontext

import torch
from support import assert_close, engine, fingerprint, kernels, reloaded, run, saved
from torch.ao.quantization import default_dynamic_qconfig, default_qconfig

DEFAULT_QCONFIG = {"static": default_qconfig, "dynamic": default_dynamic_qconfig}
INTERNAL_MARKERS = ("internal assert", "please report a bug", "_map_base::at", "unordered_map::at")


def gist(error):
    """The error's own message, without any TorchScript traceback or quoted source."""
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        text = text.rsplit("<--- HERE", 1)[-1].rsplit("Error: ", 1)[-1]
    return " ".join(text.split())


def check_kernels(case, model):
    found = sum((kernels(model, method) for method in case.methods), Counter())

    def count(prefix):  # a dynamic kernel never stands in for a static one
        dynamic = "dynamic" in prefix
        return sum(
            n for kind, n in found.items() if kind.startswith(prefix) and ("dynamic" in kind) == dynamic
        )

    for prefix, least in case.kernels.items():
        assert count(prefix) >= least, f"too few {prefix} in {dict(found)}"
    for prefix, most in case.at_most.items():
        assert count(prefix) <= most, f"too many {prefix} in {dict(found)}"


def check_refusal(case, error):
    assert not any(marker in str(error).lower() for marker in INTERNAL_MARKERS), f"internal error: {error}"
    assert case.word.lower() in gist(error).lower()


def check(case, api):
    with torch.no_grad(), engine(case.engine) if case.engine else nullcontext():
        _check(case, api)


def _check(case, api):
    model, inputs, *rest = case.build()
    qconfig = rest[0] if rest else {"": DEFAULT_QCONFIG[case.mode]}
    calibration, inputs = inputs[case.calibrate], inputs[case.evaluate]
    want = run(reloaded(model), inputs, case.methods)
    before = fingerprint(model)

    def calibrate(prepared):
        for args in calibration:
            prepared(*copy.deepcopy(args))

    def quantize(**options):
        if case.mode == "dynamic":
            return api.quantize_dynamic_jit(model, qconfig, **options)
        return api.quantize_jit(model, qconfig, lambda m, _: calibrate(m), [None], **options)

    refusal = quantized = None
    try:
        quantized = case.flow(api, model, qconfig, calibrate) if case.flow else quantize(inplace=case.inplace)
    except Exception as error:
        if case.expects == "result":
            raise
        refusal = error
    if refusal is not None or not case.inplace:
        assert fingerprint(model) == before, "the input module was changed"
    if refusal is not None:
        check_refusal(case, refusal)
        return
    assert case.expects != "error", f"expected an error that mentions {case.word!r}"
    if case.inplace:
        quantized = model
    if case.against == "debug":
        want = run(quantize(debug=True), inputs, case.methods)

    file = saved(quantized)  # before running it, which may change its state
    assert_close(want, run(quantized, inputs, case.methods), case.min_sqnr)
    restored = torch.jit.load(file)
    assert_close(want, run(restored, inputs, case.methods), case.min_sqnr)
    check_kernels(case, restored)
