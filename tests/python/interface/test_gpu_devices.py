"""The ways in which a file can name a GPU, without any GPU at hand."""

import itertools

import pytest
import torch
from pipeline.tools import checked, compiled, dynamic
from support import assert_close, kernels, reloaded
from torch import nn

import jitquant.ondevice

pytestmark = [
    pytest.mark.usefixtures("untimed"),
    pytest.mark.filterwarnings("ignore:the result is not worth deploying"),
]

GPU, CPU = torch.device("cuda:1"), torch.device("cpu")
SPELLINGS = {
    "index": ("x.to(torch.device('cuda', 0))", None),
    "computed index": ("x.to(torch.device('cuda', x.size(0) - 1))", None),
    "pinned tensor": ("x.pin_memory().to('cuda', non_blocking=True)", None),
    "pinned factory": ("x + torch.zeros(x.size(), pin_memory=True)", None),
    "flag": ("x + torch.zeros(x.size(), pin_memory=self.where)", True),
    "name": ("x.to(torch.device(self.where))", "cuda:0"),
    "attribute": ("x + torch.zeros([1], device=self.where)", GPU),
    "list": ("x.to(self.where[x.size(0) - 1])", [GPU, GPU]),
    "dict": ("x.to(self.where['a'])", {"a": GPU}),
    "tuple": ("x.to(self.where[0])", (GPU, 1)),
}
FLOWS = {
    "quantize": lambda model, x: checked(model, [x])[0],
    "frozen": lambda model, x: checked(torch.jit.freeze(model), [x])[0],
    "drop-in": lambda model, _: reloaded(dynamic(model)),
}
CANNOT_BE_FROZEN = {("list", "frozen"), ("dict", "frozen")}


@pytest.mark.parametrize(
    ("case", "flow"), sorted(set(itertools.product(SPELLINGS, FLOWS)) - CANNOT_BE_FROZEN)
)
def test_a_result_runs_on_the_cpu(case, flow):
    (expression, where), layer, x = SPELLINGS[case], nn.Linear(16, 16), torch.randn(1, 16)
    model = reloaded(compiled(f"return self.a({expression})", a=layer, where=where))
    with pytest.warns(UserWarning, match="names a GPU device"):
        result = FLOWS[flow](model, x)
    assert kernels(result)
    assert_close(layer(x), result(x), 25)


def test_attributes_show_the_cpu_and_the_model_keeps_its_own():
    parts = {"a": nn.Linear(16, 16), "device": GPU, "others": [GPU], "by_name": {"a": GPU}}
    model, x = compiled("return self.a(x.to(self.device))", **parts), torch.randn(1, 16)
    with pytest.warns(UserWarning, match="names a GPU device"):
        result, _ = checked(model, [x], keep="device")
    assert (result.device, result.others, result.by_name) == (CPU, [CPU], {"a": CPU})
    assert (model.device, model.others, model.by_name) == (GPU, [GPU], {"a": GPU})
    assert_close(parts["a"](x), result(x), 25)


def test_a_module_for_a_device():
    layer, x = nn.Linear(16, 16), torch.randn(1, 16)
    model = compiled("return self.a(x.to(self.device))", a=layer, device=GPU)
    with pytest.warns(UserWarning, match="names a GPU device"):
        prepared = reloaded(jitquant.ondevice.prepare(model, mode="dynamic"))
    prepared.observe_forward(x)
    prepared.quantize_forward(x)
    assert_close(layer(x), prepared.quantized_forward(x), 25)


def test_a_cpu_with_an_index_is_no_gpu():
    layer, x = nn.Linear(16, 16), torch.randn(1, 16)
    result, report = checked(compiled("return self.a(x.to(torch.device('cpu', 0)))", a=layer), [x])
    assert not any("GPU" in text for text in report.warnings)
    assert_close(layer(x), result(x), 25)
