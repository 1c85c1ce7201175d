"""TorchScript modules that the tests of both exports share. Each has the inputs of several calls."""

import functools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from fx_support import randn
from torch import Tensor, nn
from torch.ao import quantization as ao

import jitquant

X = randn(6, 8)
ROWS = [(X,), (X[:1],), (-X[:3],)]
IMAGES = [(randn(1, 3, 8, 8),), (randn(3, 3, 10, 12, seed=1),)]
TOKENS = [(randn(2, 5, 8),), (randn(3, 2, 8, seed=1),)]


def quantized(x: Tensor, scale: float = 0.05, zero_point: int = 120) -> Tensor:
    return torch.quantize_per_tensor(x, scale, zero_point, torch.quint8)


def rounded_weight(weight: Tensor) -> Tensor:
    scales = weight.abs().flatten(1).amax(1) / 63
    zero_points = torch.zeros_like(scales, dtype=torch.long)
    return torch.quantize_per_channel(weight, scales, zero_points, 0, torch.qint8).dequantize()


def rounded_table(table: Tensor, dtype: torch.dtype, steps: int) -> Tensor:
    scales = (table.amax(1) - table.amin(1)) / steps
    return torch.quantize_per_channel(table, scales, -table.amin(1) / scales, 0, dtype).dequantize()


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.pool, self.conv, self.head = nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.Linear(16, 4)

    def forward(self, x):
        h = self.pool(self.stem(x))
        h = torch.cat([h, F.relu(h + self.conv(h))], 1)
        return self.head(F.adaptive_avg_pool2d(h, 1).view(h.size(0), -1))


class Mlp(Base):
    def forward(self, x):
        return self.b(self.a(x).relu())


class OnQuantized(Base):
    def forward(self, x):
        q = quantized(x)
        moved = F.pad(q.relu(), (1, 1, 0, 2), value=0.5)[:, :, 1:].transpose(2, 3)
        pooled = F.max_pool2d(moved, 2).reshape(q.size(0), q.dim() - 1, -1)
        first, second, _ = pooled.chunk(3, 1)
        return (
            torch.cat(torch.dequantize([first, second]), 1) * q.numel(),
            q.dequantize(),
            q.max(1)[0].dequantize(),
        )


class InPlace(Base):
    def forward(self, x):
        q = quantized(x)
        before = q.dequantize()
        q.relu_()
        return before, q.dequantize()


class Requantized(Base):
    def forward(self, x):
        q = quantized(x).flatten(1)
        doubled = q.dequantize() * 2
        return torch.quantize_per_tensor(doubled, q.q_scale(), q.q_zero_point(), q.dtype).dequantize()


class StaticLinear(Base):
    def forward(self, x):
        weight = rounded_weight(self.a.weight * 2)
        return quantized(F.linear(quantized(x).dequantize(), weight, self.a.bias)).dequantize()


class DynamicLinear(Base):
    def forward(self, x):
        scale, zero_point = torch._choose_qparams_per_tensor(x, False)
        return F.linear(
            quantized(x, scale, zero_point).dequantize(), rounded_weight(self.a.weight), self.a.bias
        )


class Half(Base):
    def forward(self, x):
        return F.linear(x, torch._saturate_weight_to_fp16(self.a.weight * 3e5)) / 3e5


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(randn(10, 6) + 1)

    def forward(self, ids, offsets):
        byte = rounded_table(self.table, torch.quint8, 255)
        nibble = rounded_table(self.table, torch.quint4x2, 15)
        return (
            F.embedding(ids, byte),
            F.embedding(ids, nibble),
            F.embedding_bag(ids, byte, offsets),
            F.embedding_bag(ids, nibble, offsets, mode="sum", per_sample_weights=ids / 4),
            F.embedding_bag(ids, byte, offsets, mode="max", padding_idx=1),
        )


class Recurrent(Base):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(8, 8), nn.GRU(8, 8)

    def forward(self, x):
        zeros = x.new_zeros(1, x.size(1), 8)
        weights = [rounded_weight(self.lstm.weight_ih_l0), rounded_weight(self.lstm.weight_hh_l0)]
        weights += [self.lstm.bias_ih_l0, self.lstm.bias_hh_l0]
        h = torch.lstm(x, [zeros, zeros], weights, True, 1, 0.0, False, False, False)[0]
        return self.gru(h)[0]


class BranchOnSize(Base):
    def forward(self, x):
        if x.size(0) == 1 or (x.size(0) > 4 and x.dim() == 2):
            q = quantized(F.linear(x, rounded_weight(self.a.weight)), 0.02)
        else:
            q = quantized(self.b(x), 0.1, 100)
        return q.relu().dequantize()


class BranchOnData(Base):
    def forward(self, x):
        q = quantized(x)
        if bool(x[0, 0] < 0):
            return F.linear(q.dequantize(), rounded_weight(self.a.weight))
        return q.dequantize()


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.bag = nn.Embedding(300, 64), nn.EmbeddingBag(300, 64)
        self.lstm, self.head = nn.LSTM(64, 64, batch_first=True), nn.Linear(64, 64)

    def forward(self, ids):
        return self.head(self.lstm(self.words(ids))[0].mean(1) + self.bag(ids))


def scripted(kind):
    return torch.jit.script(kind().eval())


def calibrate(model, calls):
    for inputs in calls:
        model(*inputs)


def by_jitquant(kind, calls, mode):
    return jitquant.quantize(scripted(kind), calls, mode=mode).qdq_module()


def by_quantize_jit(api, module):
    qconfig = ao.QConfig(ao.default_observer, ao.default_per_channel_weight_observer)
    return api.quantize_jit(module, {"": qconfig}, calibrate, [IMAGES], debug=True)


def by_quantize_dynamic_jit(api, qconfig=ao.default_dynamic_qconfig):
    return api.quantize_dynamic_jit(scripted(Mlp), {"": qconfig}, debug=True)


LOOKUPS = [
    (torch.tensor([1, 4, 9, 1]), torch.tensor([0, 2])),
    (torch.tensor([3, 0, 1, 7, 7]), torch.tensor([0, 1, 4])),
]
SENTENCES = [(torch.arange(10).view(2, 5),), (torch.arange(9).view(3, 3) * 30,)]
_QDQ = {
    "static": (lambda: by_jitquant(Residual, IMAGES, "static"), IMAGES),
    "dynamic": (lambda: by_jitquant(Text, SENTENCES, "dynamic"), SENTENCES),
    "quantize_jit": (
        lambda: by_quantize_jit(jitquant, torch.jit.trace(Residual().eval(), IMAGES[0])),
        IMAGES,
    ),
    "quantize_dynamic_jit": (lambda: by_quantize_dynamic_jit(jitquant), ROWS),
    "torch static": (lambda: by_quantize_jit(ao, scripted(Residual)), IMAGES),
    "torch dynamic": (lambda: by_quantize_dynamic_jit(ao), ROWS),
    "torch float16": (lambda: by_quantize_dynamic_jit(ao, ao.float16_dynamic_qconfig), ROWS),
} | {
    kind.__name__: (functools.partial(scripted, kind), calls)
    for kind, calls in [
        (OnQuantized, IMAGES),
        (InPlace, ROWS),
        (Requantized, TOKENS),
        (StaticLinear, TOKENS),
        (DynamicLinear, TOKENS),
        (Half, ROWS),
        (Tables, LOOKUPS),
        (Recurrent, TOKENS),
        (BranchOnSize, ROWS),
        (BranchOnData, ROWS),
    ]
}
QDQ = list(_QDQ)


@functools.cache
def qdq_case(name):
    build, calls = _QDQ[name]
    return build(), calls


def expected_warnings(name):
    """Around the calls of a Q/DQ case. torch warns of the weights that it clamps to float16."""
    return pytest.warns(UserWarning, match="weight out of range") if name == "Half" else nullcontext()


def finalized():
    module = torch.jit.script(Mlp().eval().requires_grad_(False))
    return ao.quantize_dynamic_jit(module, {"": ao.default_dynamic_qconfig})


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)
