"""The models of conformance/ on the native backend. Its precisions take the place of their qconfigs."""

import pytest
import torch
from conformance import CASES
from conformance.check import INTERNAL_MARKERS
from support import assert_close, reloaded, run, unchanged

import jitquant
from native.tools import calls

pytestmark = [pytest.mark.usefixtures("untimed"), pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize("mode", ["auto", "own"])
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_case(name, mode):
    case = CASES[name]
    model, inputs, *_ = case.build()
    want = run(reloaded(model), inputs[case.evaluate], case.methods)
    try:
        with unchanged(model):
            result = jitquant.quantize(
                model,
                [jitquant.Call(method, *args) for method in case.methods for args in inputs[case.calibrate]]
                or None,
                mode=case.mode if mode == "own" else mode,
                min_sqnr=None,
                backend="native",
            )
    except jitquant.QuantizationError as error:
        assert case.expects != "result", error
        assert not any(marker in str(error).lower() for marker in INTERNAL_MARKERS)
        return
    loaded = reloaded(result.module)
    assert_close(want, run(loaded, inputs[case.evaluate], case.methods), min(case.min_sqnr, 20))
    found = [calls(loaded, method) for method in case.methods]
    assert any(found) or not case.kernels
