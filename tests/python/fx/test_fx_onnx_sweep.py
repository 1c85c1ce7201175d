"""A sample of the op sweep. `python -m onnx_sweep` runs all of it."""

import random

import torch
from onnx_sweep.cases import CASES
from onnx_sweep.compare import Sweep

from jitquant.fx._onnx.opset import op
from jitquant.fx._onnx.swept_ops import SWEPT_OPS
from jitquant.fx._onnx.translations import TRANSLATIONS

BY_TEXT = {case.text: case for case in CASES}
WRONG_IN_TORCHS_EXPORTER = [
    "u8 / 255.0",
    "F.logsigmoid(x)",
    "F.adaptive_max_pool2d(img, (3, 5))",
    "F.scaled_dot_product_attention(query, key, key, x.masked_fill(~mask, -inf))",
    "F.scaled_dot_product_attention(query[0], key[0], key[0], mask)",
    "F.scaled_dot_product_attention(query, key[:, :2], key[:, 2:, :, :3], mask, enable_gqa=True)",
    "x.scatter_reduce(1, places, y, 'mean', include_self=False)",
    "torch.full([1], -x.size(1) // 4)",
]


def swept(cases):
    sweep = Sweep(range(1))
    sweep.run(cases)
    return sweep


def test_a_sample_agrees_with_torch():
    sample = random.Random(0).sample([case for case in CASES if not case.may_be_refused], 12)
    cases = list(dict.fromkeys([*map(BY_TEXT.__getitem__, WRONG_IN_TORCHS_EXPORTER), *sample]))
    sweep = swept(cases)
    assert sweep.faults == {}
    assert sweep.comparisons > 6 * len(cases) and sweep.ops <= SWEPT_OPS


def test_the_sweep_finds_a_translation_that_is_right_only_on_the_example(monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, torch.ops.aten.log_sigmoid.default, lambda x: op.Log(op.Sigmoid(x)))
    (fault,) = swept([BY_TEXT["F.logsigmoid(x)"]]).faults.values()
    assert "on large values" in fault and "the example" not in fault
