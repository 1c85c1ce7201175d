"""Step 1, under the oldest torch: `save_floats.py FOLDER` saves float models, as its users would have."""

import random
import sys
import warnings
from pathlib import Path

import torch
from conformance import CASES
from fuzz.architectures import Architect
from support import bag_inputs, batches, bn, function, reloaded, run
from torch import Tensor, nn

RANDOM_NETWORKS = 40


class Residual(nn.Sequential):
    def forward(self, x):
        y = x
        for layer in self:
            y = layer(y)
        return x + y


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 32), nn.Linear(32, 16)
        self.lstm, self.gru = nn.LSTM(32, 32, bidirectional=True), nn.GRU(64, 32)

    def forward(self, ids):
        return self.head(self.gru(self.lstm(self.table(ids))[0])[0])


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.head = nn.EmbeddingBag(10, 32, mode="sum"), nn.Linear(32, 16)

    def forward(self, indices, offsets):
        return self.head(self.bag(indices, offsets))


class DecoderStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def heads(self, x: Tensor):
        return x.view(x.size(0), x.size(1), 4, 8).transpose(1, 2)

    def forward(self, x, keys, values):
        q, k, v = self.qkv(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).chunk(3, -1)
        keys, values = torch.cat([keys, self.heads(k)], 2), torch.cat([values, self.heads(v)], 2)
        y = (self.heads(q) @ keys.transpose(-2, -1) / 8**0.5).softmax(-1) @ values
        return x + self.out(y.transpose(1, 2).flatten(2)), keys, values


def typical_models():
    images = batches(2, 3, 48, 48)
    body = Residual(nn.Conv2d(32, 32, 3, padding=1), bn(channels=32), nn.ReLU())
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 16)]
    yield "resnet", nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), body, *head), images
    inverted = Residual(
        nn.Conv2d(16, 32, 1),
        nn.ReLU6(),
        nn.Conv2d(32, 32, 3, 1, 1, groups=32),
        nn.SiLU(),
        nn.Conv2d(32, 16, 1),
    )
    up = [nn.GroupNorm(4, 16), nn.Upsample(scale_factor=2.0), nn.ConvTranspose2d(16, 8, 2, 2)]
    yield "mobilenet", nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.Hardswish(), inverted, *up), images
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    yield "encoder", layer, batches(2, 40, 32)
    yield "tagger", Tagger(), [(torch.randint(50, (12, 3)),) for _ in range(3)]
    yield "recommender", Recommender(), bag_inputs()
    yield "decoder", DecoderStep(), [(x, *torch.randn(2, 2, 4, 20, 8)) for (x,) in batches(2, 3, 32)]


def random_network(seed):
    architect = Architect(random.Random(seed))
    eager, shape = function(architect.write())().eval(), architect.shapes()[0]
    inputs = batches(*shape)
    return torch.jit.trace(eager, inputs[0], check_trace=False), inputs


def conformance_case(case):
    model, inputs, *_ = case.build()
    return model, inputs[case.calibrate] or inputs


def save(folder, model, inputs):
    want = run(reloaded(model), inputs)
    folder.mkdir(parents=True)
    model.save(str(folder / "float.pt"))
    torch.save((inputs, want), folder / "float.calls")


@torch.no_grad()
def main(root):
    torch.manual_seed(0)
    for name, eager, inputs in typical_models():
        save(root / "typical" / f"{name}-scripted", torch.jit.script(eager.eval()), inputs)
        save(
            root / "typical" / f"{name}-traced", torch.jit.trace(eager, inputs[0], check_trace=False), inputs
        )
    others = [(f"network-{seed}", random_network, seed) for seed in range(RANDOM_NETWORKS)]
    others += [
        (name, conformance_case, case)
        for name, case in CASES.items()
        if case.expects == "result" and "forward" in case.methods
    ]
    for name, build, argument in others:
        torch.manual_seed(0)
        try:
            save(root / "others" / name, *build(argument))
        except (AttributeError, RuntimeError, TypeError) as error:
            print(f"torch {torch.__version__} cannot make {name}: {str(error).strip().splitlines()[0]}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main(Path(sys.argv[1]))
