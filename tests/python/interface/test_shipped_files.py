"""Files in other dtypes, from other devices, and from other tools."""

import pytest
import torch
import torch.nn.functional as F
from pipeline.tools import checked, compiled, edited, weighted
from support import assert_close, chain, kernels, module, reloaded, script
from torch import nn
from torch.ao import quantization as aq
from torch.backends import xnnpack
from torch.utils.mkldnn import to_mkldnn

import jitquant

pytestmark = [
    pytest.mark.usefixtures("untimed", "toy_layers_as_large"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning"),
]


def convs():
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3)).eval()


def image():
    return torch.rand(1, 3, 24, 24)


def assert_quantized(model, args, reference=None, min_sqnr=20):
    result, report = checked(model, [args])
    assert kernels(result) and "float" not in weighted(report).values()
    with torch.no_grad():
        assert_close((model if reference is None else reference)(*args), result(*args), min_sqnr)
    return result, report


@pytest.mark.parametrize("form", ["traced", "scripted", "frozen"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(dtype, form):
    eager = nn.Sequential(convs(), nn.Flatten(2), nn.LayerNorm(400), nn.Linear(400, 32)).to(dtype).eval()
    x = image().to(dtype)
    model = torch.jit.trace(eager, x) if form == "traced" else torch.jit.script(eager)
    assert_quantized(reloaded(torch.jit.freeze(model) if form == "frozen" else model), (x,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_that_is_cast_to_the_inputs_dtype(dtype):
    def forward(self, x):
        return F.linear(x, self.a.weight.to(x.dtype), self.a.bias.to(x.dtype))

    assert_quantized(script(forward, a=nn.Linear(64, 64)), (torch.randn(4, 64).to(dtype),))


@pytest.mark.parametrize("has_inputs", [False, True])
def test_quantization_aware_training_keeps_its_ranges(has_inputs):
    net, x = nn.Sequential(aq.QuantStub(), *convs(), aq.DeQuantStub()), torch.rand(4, 3, 24, 24)
    net.qconfig = aq.get_default_qat_qconfig("x86")
    aq.prepare_qat(net.train(), inplace=True)(x)
    model = reloaded(torch.jit.trace(net.eval().apply(aq.disable_observer), x, check_trace=False))
    result, report = checked(model, [x / 10] if has_inputs else None)
    assert set(weighted(report).values()) == {"static"}
    for scale in (1, 3):  # the second is clipped, just as in training
        assert_close(model(x * scale), result(x * scale), 30)


@pytest.mark.parametrize("has_inputs", [False, True])
def test_device_constants(tmp_path, has_inputs):
    def forward(self, x):
        return self.a(x + torch.arange(x.size(1), device=torch.device("cpu")) / 64)

    model, x = script(forward, a=nn.Linear(64, 64)), torch.randn(2, 64)
    path = edited(model, tmp_path / "gpu.pt", b'device("cpu")', b'device("cuda:0")')
    result, _ = checked(path, [x] if has_inputs else None)
    assert kernels(result)
    assert_close(model(x), result(x))


@pytest.mark.parametrize(
    ("fused", "added"),
    [("relu(x, self.a.weight, self.a.bias", "0"), ("add_relu(x, self.a.weight, x, 1.0, self.a.bias", "x")],
)
def test_ops_that_cudnn_fused(fused, added):
    layer = nn.Conv2d(16, 16, 3, padding=1)
    model = compiled(f"return torch.cudnn_convolution_{fused}, [1, 1], [1, 1], [1, 1], 1)", a=layer)
    plain = compiled(f"return (self.a(x) + {added}).relu()", a=layer)
    assert_quantized(reloaded(model), (torch.randn(1, 16, 8, 8),), plain)


def test_autocast():
    eager, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval(), torch.randn(4, 64)
    with torch.no_grad(), torch.autocast("cpu", cache_enabled=False):
        model = torch.jit.freeze(torch.jit.trace(eager, x, check_trace=False))
    assert_quantized(reloaded(model), (x,))


def test_mkldnn_layers():
    def forward(self, x):
        return self.a(x.to_mkldnn()).to_dense()

    assert_quantized(reloaded(script(forward, a=to_mkldnn(convs()))), (image(),))


def test_optimized_for_inference():
    eager = convs()
    assert_quantized(torch.jit.optimize_for_inference(torch.jit.script(eager)), (image(),), eager)


def test_a_flatbuffer(tmp_path):
    model = torch.jit.script(convs())
    torch.jit.save_jit_module_to_flatbuffer(model, str(tmp_path / "model.ff"))
    assert_quantized(tmp_path / "model.ff", (image(),), model)


@pytest.mark.parametrize("flatbuffer", [False, True])
def test_a_file_for_the_lite_interpreter(tmp_path, flatbuffer):
    model = torch.jit.script(convs())
    model._save_for_lite_interpreter(str(tmp_path / "model.ptl"), _use_flatbuffer=flatbuffer)
    assert_quantized(tmp_path / "model.ptl", (image(),), model)


@pytest.mark.skipif(xnnpack.enabled, reason="this torch loads such files")
def test_packed_weights_that_this_torch_cannot_load(tmp_path):
    packed = b"  packed : __torch__.torch.classes.xnnpack.LinearOpContext\n  training : bool"
    path = edited(chain(nn.Linear(8, 8)), tmp_path / "model.ptl", b"  training : bool", packed)
    with pytest.raises(jitquant.QuantizationError, match="optimize_for_mobile"):
        jitquant.quantize(path)


@pytest.mark.parametrize("has_inputs", [False, True])
def test_layers_that_the_model_differentiates_stay_in_float(has_inputs):
    def forward(self, positions):
        positions = positions.detach().requires_grad_(True)
        energy = self.a(positions).sum()
        slope = torch.autograd.grad([energy], [positions])[0]
        assert slope is not None
        return -slope, self.b(positions.detach())

    potential = nn.Sequential(nn.Linear(32, 128), nn.SiLU(), nn.Linear(128, 1))
    model, x = script(forward, a=potential, b=nn.Linear(32, 32)), torch.randn(1, 32)
    result, report = checked(model, [x] if has_inputs else None)
    assert weighted(report) == {"a.0": "float", "a.2": "float", "b": "dynamic"}
    assert "gradients" in report.layers[0].reason
    with torch.enable_grad():
        assert_close(model(x)[0], result(x)[0], 100)
        assert_close(model(x), result(x))


@pytest.mark.parametrize("calibration", ["full", "padded"])
@pytest.mark.parametrize("traced", [False, True])
@torch.no_grad()
def test_an_encoder_gives_what_float_gives_at_padded_positions(traced, calibration):
    def forward(self, x, padding):
        return self.a(x, src_key_padding_mask=padding)

    eager = module(
        forward, a=nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    )
    x, padding = torch.randn(4, 12, 32), torch.arange(12) >= torch.tensor([[12], [3], [6], [9]])
    model = torch.jit.trace(eager, (x, padding), check_trace=False) if traced else torch.jit.script(eager)
    result, report = checked(model, [(x, padding & (calibration == "padded"))])
    assert kernels(result) and "float" not in weighted(report).values()
    assert_close(model(x, padding), result(x, padding))
    assert_close(model(x, padding)[padding], result(x, padding)[padding])
