"""Every way to write a linear layer with a constant weight reaches the linear kernel."""

import pytest
import torch
from support import function, kernels, module, rows

from pipeline.tools import either, tracks

SPELLINGS = [
    "F.linear(x, self.w.t(), self.bias)",
    "F.linear(x, self.w[:, 2:5].t() * 2)",
    "x @ self.w",
    "x @ self.w + self.bias",
    "self.bias + x.matmul(self.w)",
    "x.matmul(self.w).add_(self.bias)",
    "x.mm(self.w) + self.full",
    "torch.linalg.matmul(x.view(2, 8, 8), self.w)",
    "x[0] @ self.w",
    "x @ self.w.T.T",
    "self.w.t() @ x.t()",
    "self.w.t() @ x[0]",
    "self.w.t() @ x.view(2, 8, 8)",
    "torch.addmm(self.bias, x, self.w)",
    "torch.addmm(self.bias, x, self.w, beta=0.5, alpha=-2)",
    "torch.addmm(self.bias / 0, x, self.w, beta=0)",
    "torch.addmm(self.full, x, self.w, beta=2)",
    "torch.addmm(x[:, :6], x, self.w)",
    "torch.addmm(self.full.t(), self.w.t(), x.t())",
]


@pytest.mark.parametrize("code", SPELLINGS)
def test_spelling(code):
    tensors = {"w": torch.randn(8, 6), "bias": torch.randn(6), "full": torch.randn(16, 6)}
    eager, inputs = module(function(f"def forward(self, x):\n    return {code}\n"), **tensors), rows()
    for model in (torch.jit.script(eager), torch.jit.trace(eager, inputs[0])):
        for mode, kernel in [("static", "quantized::linear"), ("dynamic", "quantized::linear_dynamic")]:
            assert kernels(tracks(model, either(mode, model, inputs), inputs, 25))[kernel] == 1
