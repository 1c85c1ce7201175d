"""The drop-in functions get every case in conformance/ right."""

import pytest
from conformance import CASES
from conformance.check import check

import jitquant


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    check(CASES[name], jitquant)
