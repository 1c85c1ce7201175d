"""ExecuTorch files, run in ExecuTorch's runtime. Lowering takes seconds, so each model holds many cases."""

import importlib.util
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_support import fails, mlp, save
from support import module, recipe_of, sqnr, unchanged
from test_cli_exports import quantize  # noqa: F401
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import jitquant
from jitquant import QuantizationError, Report

needs_executorch = pytest.mark.skipif(not importlib.util.find_spec("executorch"), reason="needs executorch")


def load(path, method="forward"):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(Path(path))
    return lambda *inputs: program.load_method(method).execute(inputs)


def conv(inputs=8, outputs=8, window=3, **options):
    return nn.Conv2d(inputs, outputs, window, **{"padding": window // 2, **options})


def classifier():
    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu_(), 3, 2, 1)
        y = F.hardswish(self.dilated(x)).clamp(0, 6)
        y += x
        y = F.relu6(self.depthwise(F.pad(y.relu(), (0, 1, 0, 1))))
        return self.fc(F.dropout(y.mean((2, 3)), training=False))

    parts = {"stem": conv(3), "dilated": conv(padding=2, dilation=2), "fc": nn.Linear(8, 32)}
    return module(forward, depthwise=conv(padding=0, stride=2, groups=8), **parts)


@needs_executorch
def test_a_convolutional_network_is_one_delegate(quantize, untimed):  # noqa: F811
    images = torch.randn(8, 1, 3, 16, 16)
    model = save(classifier(), example=images[0], extra_files={"labels": "cat"})
    np.save("x.npy", images[:6, 0])
    run = quantize("-o", "out.pte", "--inputs", "x.npy")
    takes = ["x: float32[1, 3, 16, 16]"]
    assert run.json["delegation"] == {"delegates": 1, "share": 1.0, "not_delegated": {}, "inputs": takes}
    assert run.json["quantized_bytes"] == os.path.getsize("out.pte")
    assert "ExecuTorch" in run.json["measured_on"] and "cpuinfo" not in run.err
    assert "XNNPACK runs 100.0% of the ops, in 1 delegate." in str(Report.from_json(run.out))
    assert sqnr(model(images[7]), *load("out.pte")(images[7])) > 25
    assert load("out.pte", "labels")() == ["cat"]


def test_the_plan_asks_what_xnnpack_supports(untimed):
    images = [torch.randn(1, 3, 16, 16) for _ in range(4)]
    model = torch.jit.trace(classifier(), images[0])
    report = jitquant.quantize(model, images, backend="xnnpack", min_sqnr=None).report
    precisions = {layer.name: layer.precision for layer in report.layers}
    assert {precisions[name] for name in ("stem", "dilated", "depthwise")} == {"static"}
    assert precisions["fc"] == "per_row"
    assert "XNNPACK" in next(layer.reason for layer in report.layers if layer.op == "aten::hardswish")


@needs_executorch
def test_int8_and_float_ops_side_by_side(untimed):
    """Ranges that differ across a cat, a weight that two layers share, and a layer that XNNPACK lacks."""

    def forward(self, x):
        fine = self.shared(x).relu()
        coarse = self.shared(F.avg_pool2d(fine, 3, 2, 1) * 20)
        joined = self.join(torch.cat([fine, F.interpolate(coarse, scale_factor=2)], 1))
        first, second = joined.chunk(2, 1)
        return self.sound(first.flatten(2)), second.softmax(-1)

    images = [torch.randn(1, 8, 8, 8) for _ in range(8)]
    net = module(forward, shared=conv(), join=conv(16, 16), sound=nn.Conv1d(8, 8, 3))
    model = torch.jit.trace(net, images[0])
    recipe = recipe_of({"sound": "weight_only"})
    qdq = jitquant.quantize(model, images, recipe=recipe, min_sqnr=None).qdq_module()
    with pytest.warns(UserWarning, match="1 quantized layer is float in the ExecuTorch file"), unchanged(qdq):
        delegation = jitquant.export_executorch(qdq, images[0], "out.pte")
    assert (delegation.delegates, delegation.not_delegated) == (1, {})
    for want, got in zip(model(images[1]), load("out.pte")(images[1]), strict=True):
        assert sqnr(want, got) > 25


@needs_executorch
def test_lengths_state_and_arguments_that_are_no_tensors(untimed):
    def forward(self, ids: torch.Tensor, gain: float):
        self.total.add_(1)
        return {"rows": self.fc(self.table(ids)) * gain, "total": self.total * 2}

    net = module(forward, table=nn.Embedding(500, 64), fc=nn.Linear(64, 64), total=torch.full([1], 5.0))
    model, calls = torch.jit.script(net), [(torch.randint(500, (2, 4)), 3.0) for _ in range(3)]
    qdq = jitquant.quantize(model, calls, backend="xnnpack").qdq_module()
    delegation = jitquant.export_executorch(qdq, calls[0], "out.pte", ({1: Dim.AUTO(max=16)}, None))
    assert "embedding" in delegation.not_delegated and not {"linear", "addmm"} & set(delegation.not_delegated)
    assert os.path.getsize("out.pte") < 4 * (500 + 64) * 64 / 2.5
    run = load("out.pte")
    for length in (1, 16):
        ids = torch.randint(500, (2, length))
        want, (rows, total) = model(ids, 3.0), run(ids)
        assert sqnr(want["rows"], rows) > 30 and total == want["total"]


@needs_executorch
def test_refusals_leave_the_old_file():
    def forward(self, x):
        return x.add_(1) * 2

    Path("out.pte").write_text("old")
    model, x = torch.jit.script(module(forward)), torch.randn(2, 4)
    with pytest.raises(QuantizationError, match="changes the input 'x'"):
        jitquant.export_executorch(model, x, "out.pte")
    with pytest.raises(QuantizationError, match=r"dimension 0 of 'x' is dynamic.*give it a max"):
        jitquant.export_executorch(model, x, "out.pte", ({0: Dim.AUTO},))
    assert Path("out.pte").read_text() == "old"


@needs_executorch
def test_sizes_that_differ_among_the_inputs_are_dynamic():
    from jitquant.fx._executorch.shapes import shapes_seen_in

    example, shapes = shapes_seen_in((torch.zeros(1, length, 8), 2) for length in (1, 7, 5))
    assert example[0].shape == (1, 7, 8) and shapes == ({1: Dim.AUTO(max=14)}, None)


def hide_executorch():
    sys.modules["executorch"] = None


def test_a_missing_extra_is_named(monkeypatch):
    model = save(mlp())
    message = fails("quantize", "model.pt", "-o", "out.pte", before=hide_executorch)
    assert "install jitquant's [executorch] extra" in message
    monkeypatch.setitem(sys.modules, "executorch", None)
    with pytest.raises(ImportError, match=r"install jitquant\[executorch\]"):
        jitquant.export_executorch(model, torch.randn(1, 128), "out.pte")
