"""Writes the native files of a release's folder, with that release installed.

    python -m released.write_native FOLDER

`native_<name>.pt` is a module, `native_calls.pt` maps each name to its arguments and its results, and
`native_schemas.json` lists the runtime's ops. The weights are random.
"""

import json
import sys
import zipfile
from pathlib import Path

import torch
from pipeline.tools import compiled
from support import assert_close, bn, function, module, reloaded
from torch import nn

import jitquant
import jitquant.runtime

ACTIVATIONS = ["ReLU", "ReLU6", "LeakyReLU", "SiLU", "GELU", "Hardswish", "Hardsigmoid", "Sigmoid", "Tanh"]


def traced(arguments, lines, results, inputs, **parts):
    body = "".join(f"    {line}\n" for line in [*lines, f"return ({', '.join(results)},)"])
    model = module(function(f"def forward(self, {arguments}):\n{body}"), **parts)
    return torch.jit.trace(model, inputs[0], check_trace=False)


def draws(*shapes):
    return [tuple(torch.randn(shape) for shape in shapes) for _ in range(8)]


def activations():
    return [*(getattr(nn, name)() for name in ACTIVATIONS), nn.GELU("tanh")]


def convolutions():
    layers = {
        "line": nn.Conv1d(6, 9, 4, 2, 3, 2),
        "line_depthwise": nn.Conv1d(6, 6, 7, padding=3, groups=6),
        "line_transposed": nn.ConvTranspose1d(6, 5, 8, 4, 2),
        "line_per_row": nn.Conv1d(6, 18, 3),
        "image": nn.Conv2d(6, 20, (2, 3), 2),
        "image_in_float": nn.Conv2d(6, 3, 3),
        "image_padded": nn.Sequential(nn.ZeroPad2d((0, 1, 2, 1)), nn.Conv2d(6, 4, 3, 2)),
        "image_grouped": nn.Conv2d(6, 9, 3, 2, 1, groups=3, bias=False),
        "image_wide_groups": nn.Conv2d(6, 34, 3, 3, groups=2),
        "image_depthwise": nn.Conv2d(6, 6, 5, 2, 2, groups=6),
        "image_multiplied": nn.Conv2d(6, 12, 3, dilation=2, groups=6),
        "image_transposed": nn.ConvTranspose2d(6, 2, (3, 2), (2, 3), (1, 0), (1, 2), groups=2),
        "volume": nn.Conv3d(6, 3, 3, (1, 2, 1), 1),
        "volume_depthwise": nn.Conv3d(6, 6, 3, padding=1, groups=6),
        "volume_transposed": nn.ConvTranspose3d(6, 1, 2, 2),
    }
    inputs = draws((2, 6, 21), (1, 6, 9, 8), (1, 6, 3, 4, 3))
    inputs = [(line * torch.logspace(-1, 1, 6).view(-1, 1), *rest) for line, *rest in inputs]
    calls = [f"self.{name}({name.split('_')[0]})" for name in layers]
    precisions = dict.fromkeys(set(layers) - {"image_padded"}, "static")
    precisions |= {"line_per_row": "per_row", "image_in_float": "float"}
    return traced("line, image, volume", [], calls, inputs, **layers), inputs, precisions


def float_edges():
    """One tensor has many readers, and stays in float for the `cat` along its rows."""
    return images(shared=True)


def int8_edges():
    return images(shared=False)


def images(shared):
    between = [
        "F.max_pool2d(y, 3, 2, 1, ceil_mode=True)",
        "F.avg_pool2d(y, 3, 2, 1, True, False)",
        "F.avg_pool2d(y, 2, 2, 1)",
        "F.adaptive_avg_pool2d(y, [5, 4])",
        "F.interpolate(y, scale_factor=2.0)",
        "F.interpolate(y, [9, 5])",
        "F.interpolate(y, [9, 5], mode='bilinear')",
        "F.interpolate(y, [9, 5], mode='bilinear', align_corners=True)",
        "torch.cat([self.left(x), self.right(x), self.left(y)], 1)",
        "y * torch.sigmoid(self.gate(y.mean([2, 3], keepdim=True)))",
        "torch.relu(self.side(y) + y)",
        "F.silu(self.side(y)) + y",
        "F.silu(self.norm(y))",
        "F.instance_norm(y)",
        "self.fixed(y).relu()",
    ]
    if shared:
        between += ["torch.cat([y, self.side(x)], 2)"]
        between += [f"self.acts[{i}](self.side(y))" for i in range(len(activations()))]
    parts = {
        "first": nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(1 if shared else len(between))),
        "side": nn.Conv2d(4, 4, 1),
        "gate": nn.Conv2d(4, 4, 1),
        "left": nn.Conv2d(4, 1, 1),
        "right": nn.Conv2d(4, 2, 1),
        "norm": nn.GroupNorm(2, 4),
        "fixed": bn(),
        "acts": nn.ModuleList(activations()),
        "last": nn.ModuleList(nn.Conv2d(4, 2, 1, bias=False) for _ in between),
    }
    lines = []
    for i, code in enumerate(between):
        lines += [f"y = self.first[{i}](x).relu()"] * (i < len(parts["first"]))
        lines += [f"result{i} = self.last[{i}]({code})"]
    results = [f"result{i}" for i in range(len(between))]
    inputs = draws((1, 4, 7, 6))
    return traced("x", lines, results, inputs, **parts), inputs, {}


def upsampling():
    parts = {"first": nn.Conv2d(4, 4, 3), "last": nn.Conv2d(4, 2, 1)}
    model = compiled("return self.last(F.interpolate(self.first(x).relu(), scale_factor=2.0))", **parts)
    return model, draws((1, 4, 7, 6)), {}


def linears():
    count = len(activations())
    parts = {
        "acts": nn.ModuleList(nn.Sequential(nn.Linear(40, 3), act) for act in activations()),
        "norm": nn.LayerNorm(40),
        "other_norm": nn.LayerNorm(40),
        "gain": torch.rand(40) + 1,
        "cos": torch.rand(5, 20),
        "sin": torch.rand(20),
        **{name: nn.Linear(40, 20) for name in ("four", "normed", "rms", "up", "turned", "fixed")},
        "gate": nn.Linear(20, 20),
        "after": nn.Linear(20, 7, bias=False),
    }
    for norm in (parts["norm"], parts["other_norm"]):
        norm.weight.uniform_(0.5, 2), norm.bias.normal_()
    results = [
        *(f"self.acts[{i}](x * {i + 1})" for i in range(count)),
        "self.four(x.tanh())",
        "self.normed(self.norm(x))",
        "self.rms(x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5) * self.gain)",
        "F.silu(self.gate(y)) * y",
        "self.other_norm(x)",
        "F.rms_norm(x, [40])",
        "z * self.cos + torch.cat([-z[..., 10:], z[..., :10]], -1) * self.sin",
        "self.after(self.fixed(x.sin()).relu())",
    ]
    inputs = draws((2, 5, 40))
    model = traced(
        "x", ["y = self.up(x)", "z = self.turned(x.cos()).view(-1, 5, 20)"], results, inputs, **parts
    )
    return model, inputs, {"four": "int4", "fixed": "static", "after": "static"}


def attention():
    lines = [
        "q, k, v = (part(x).view(1, 9, 4, 4).transpose(1, 2) for part in (self.q, self.k, self.v))",
        "hidden = torch.arange(9) % 3 == 1",
        "few = self.few(x).view(1, 9, 2, 4).transpose(1, 2)",
        "wide = few.unsqueeze(2).expand(1, 2, 2, 9, 4).reshape(1, 4, 9, 4)",
        "long = self.long(y).view(1, 130, 1, 4).transpose(1, 2)",
    ]
    results = [
        "F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)",
        "F.scaled_dot_product_attention(q, k, v, ~hidden.expand(9, 9))",
        "F.scaled_dot_product_attention(q, k, v, x[0, :, :1].expand(9, 9))",
        "F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True)",
        "F.scaled_dot_product_attention(q, wide, wide)",
        "(q @ k.transpose(-1, -2) / 3.0).masked_fill(hidden, -1e9).softmax(-1) @ v",
        "(q @ k.transpose(2, 3) * 0.3 + hidden * -5.0).softmax(-1) @ v",
        "F.scaled_dot_product_attention(long, long, long)",
    ]
    parts = {name: nn.Linear(8, 16) for name in "qkv"} | {"few": nn.Linear(8, 8), "long": nn.Linear(4, 4)}
    inputs = draws((1, 9, 8), (1, 130, 4))
    return traced("x, y", lines, results, inputs, **parts), inputs, {}


def recurrent():
    parts = {
        "lstm": nn.LSTM(9, 5, 2, bidirectional=True, batch_first=True),
        "gru": nn.GRU(9, 18, bias=False),
        "lstm_cell": nn.LSTMCell(9, 5),
        "gru_cell": nn.GRUCell(9, 5),
        "tanh_cell": nn.RNNCell(9, 5),
        "relu_cell": nn.RNNCell(9, 5, nonlinearity="relu"),
    }
    cells = [f"self.{name}(x[1], self.{name}(x[0]))" for name in parts if name.endswith("cell")]
    packed = "self.gru(torch.nn.utils.rnn.pack_padded_sequence(x, lengths))"
    results = ", ".join(["self.lstm(x)", "self.gru(x)", "packed.data", "state", *cells])
    model = compiled(f"packed, state = {packed}\nreturn {results}", "x, lengths", **parts)
    return model, [(x, torch.tensor([4, 2, 1])) for (x,) in draws((4, 3, 9))], {}


def tables():
    parts = {
        "tied": nn.Embedding(20, 16),
        "head": nn.Linear(16, 20, bias=False),
        "table8": nn.Embedding(20, 9),
        "table4": nn.Embedding(20, 10),
        "sum": nn.EmbeddingBag(20, 9, mode="sum", include_last_offset=True),
        "mean4": nn.EmbeddingBag(20, 18, mode="mean", padding_idx=3),
        "max": nn.EmbeddingBag(20, 9, mode="max"),
    }
    parts["head"].weight = parts["tied"].weight
    results = (
        "self.head(self.tied(ids).tanh()), self.table8(ids), self.table4(ids), "
        "self.sum(ids, offsets, weights), self.mean4(ids, offsets), self.max(ids, offsets)"
    )
    inputs = [(torch.randperm(12), torch.tensor([0, 4, 4, 9, 12]), torch.rand(12)) for _ in range(4)]
    model = compiled(f"return {results}", "ids, offsets, weights", **parts)
    return model, inputs, {"table4": "table4", "mean4": "table4"}


def packing():
    """The ops that a device calls, on weights that any way of rounding keeps exactly."""
    bytes_ = torch.randint(-30, 31, (2, 18, 18)).float()
    bytes_[..., :8] = torch.tensor([127.0, 0, 3, -4, 0, -9, 8, 1])
    nibbles = torch.randint(16, (1, 18, 40)).float()
    nibbles[..., ::32], nibbles[..., 1::32] = 0, 15
    table = torch.randint(16, (5, 9)).float()
    table[:, 0], table[:, 1] = 0, 15
    calls = [
        "pack_weight(a, 8, 9)",
        "pack_weight(b - 8, 4, 1)",
        "pack_weight(a, 32, 1)",
        "pack_depthwise(a[0])",
        "pack_table(c * 17, 8)",
        "pack_table(c, 4)",
        "arrange_conv(d, [0, 0, 2, 8, 6, 3, 1, 1, 0, 0, 2, 1, 1, 0, 0])",
        "arrange_conv(d, [1, 0, 2, 6, 8, 3, 2, 1, 1, 1, 2, 2, 1, 0, 0])",
    ]
    model = compiled(f"return {', '.join(f'torch.ops.jitquant.{call}' for call in calls)}", "a, b, c, d")
    return model, (bytes_, nibbles, table, torch.randn(6, 4, 3, 2))


def save(model, path):
    """Without the debug records, which name source files."""
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        kept = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in kept.items():
            archive.writestr(name, content, zipfile.ZIP_DEFLATED if "/code/" in name else zipfile.ZIP_STORED)


@torch.no_grad()
def write(folder):
    torch.manual_seed(0)
    files = {"packing": packing()}
    for build in (convolutions, float_edges, int8_edges, upsampling, linears, attention, recurrent, tables):
        model, inputs, precisions = build()
        recipe = {"format": "jitquant-recipe", "version": 1, "layers": precisions}
        result = jitquant.quantize(model, inputs, backend="native", recipe=recipe, min_sqnr=None).module
        assert_close(model(*inputs[0]), reloaded(result)(*inputs[0]), 18)
        files[build.__name__] = result, inputs[0]
    calls = {}
    for name, (model, arguments) in files.items():
        save(model, folder / f"native_{name}.pt")
        calls[name] = arguments, torch.jit.load(folder / f"native_{name}.pt")(*arguments)
    torch.save(calls, folder / "native_calls.pt")
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas()]
    schemas = sorted(text for text in schemas if text.startswith("jitquant::") and "(a!)" not in text)
    (folder / "native_schemas.json").write_text(json.dumps(schemas, indent=1) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
