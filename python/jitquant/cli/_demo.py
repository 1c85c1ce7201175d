"""`jitquant demo`."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

import jitquant
from jitquant._files.models import load_model, save_model
from jitquant.cli import _options
from jitquant.cli._tables import show_report
from jitquant.cli._terminal import log, terminal

_IMAGE, _SAMPLES = (1, 3, 224, 224), 8


def demo(as_json: _options.JsonOption = False) -> None:
    """Quantize a ResNet-18 with random weights. Needs no download and leaves no file."""
    with terminal(as_json) as term, tempfile.TemporaryDirectory() as folder:
        log.info("Building a ResNet-18")
        torch.manual_seed(0)
        # Each has a colour of its own, as a pooled network gives nearly the same output for any plain noise.
        images = [torch.randn(_IMAGE) + torch.randn(_IMAGE[1], 1, 1) for _ in range(_SAMPLES)]
        path = Path(folder, "resnet18.pt")
        save_model(torch.jit.trace(_resnet18().eval(), images[0], check_trace=False), path)

        result = jitquant.quantize(load_model(path)[0], images)
        save_model(result.module, path.with_name("resnet18.int8.pt"))

        term.json(json.loads(result.report.to_json()))
        show_report(term, result.report)
        term.line()
        term.note("Note", "the weights and inputs are random, so the SQNR says nothing of a trained model.")
        term.line("For your model: jitquant quantize model.pt -o model.int8.pt --inputs samples.npy")


def _conv(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(_conv(inputs, outputs, 3, stride), nn.ReLU(), _conv(outputs, outputs, 3, 1))
        self.shortcut = _conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def _resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        _conv(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *map(_Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )
