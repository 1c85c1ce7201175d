"""The drop-in functions get every case in conformance/ right."""

import pytest
from conformance import CASES
from conformance.check import check

import jitquant


@pytest.mark.parametrize("name", CASES)
@pytest.mark.may_warn("(nothing was quantized|values that are not finite)")
def test_case(name):
    check(CASES[name], jitquant)
