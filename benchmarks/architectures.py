"""Architectures beyond the trained zoo, which show whether the speed carries over.

Their weights are random, so they measure speed, and their SQNR only guards against faults. Those from
transformers have their ops spelled as others spell them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn


class Residual(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        result = self.model(x)
        return result if isinstance(result, Tensor) else result[0]


def from_config(kind: str, **settings: Any) -> nn.Module:
    import transformers

    model_class = getattr(transformers, kind)
    return FirstOutput(model_class(model_class.config_class(**settings)))


def unit(cin: int, cout: int, size: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(cin, cout, size, stride, size // 2, bias=False), nn.BatchNorm2d(cout), nn.SiLU(inplace=True)
    )


class SplitBlock(nn.Module):
    def __init__(self, cin: int, cout: int, depth: int = 1) -> None:
        super().__init__()
        half = cout // 2
        self.enter, self.leave = unit(cin, cout), unit((2 + depth) * half, cout)
        self.blocks = nn.ModuleList(
            Residual(nn.Sequential(unit(half, half, 3), unit(half, half, 3))) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """Shaped like the smallest YOLO: split blocks, a pooling pyramid, a two-way neck and three heads."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            unit(3, 16, 3, 2),
            unit(16, 32, 3, 2),
            SplitBlock(32, 32),
            unit(32, 64, 3, 2),
            SplitBlock(64, 64, 2),
        )
        self.middle = nn.Sequential(unit(64, 128, 3, 2), SplitBlock(128, 128, 2))
        self.coarse = nn.Sequential(unit(128, 256, 3, 2), SplitBlock(256, 256), unit(256, 128))
        self.pool, self.pooled, self.up = nn.MaxPool2d(5, 1, 2), unit(512, 256), nn.Upsample(scale_factor=2)
        self.neck = nn.ModuleList(
            SplitBlock(a, b) for a, b in ((384, 128), (192, 64), (192, 128), (384, 256))
        )
        self.down = nn.ModuleList(unit(c, c, 3, 2) for c in (64, 128))
        self.heads = nn.ModuleList(
            nn.Sequential(unit(c, 80, 3), unit(80, 80, 3), nn.Conv2d(80, 144, 1)) for c in (64, 128, 256)
        )

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        middle = self.middle(fine)
        pools = [self.coarse(middle)]
        for _ in range(3):
            pools.append(self.pool(pools[-1]))
        coarse = self.pooled(torch.cat(pools, 1))
        middle = self.neck[0](torch.cat([self.up(coarse), middle], 1))
        fine = self.neck[1](torch.cat([self.up(middle), fine], 1))
        middle = self.neck[2](torch.cat([self.down[0](fine), middle], 1))
        coarse = self.neck[3](torch.cat([self.down[1](middle), coarse], 1))
        cells = torch.cat(
            [head(level).flatten(2) for head, level in zip(self.heads, (fine, middle, coarse), strict=True)],
            2,
        )
        sides, scores = cells.split((64, 80), 1)
        distances = (sides.unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0)[:, None]).sum(2)
        return torch.cat([distances, scores.sigmoid()], 1).transpose(1, 2)


class Upscaler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [m for cin in (3, *[64] * 8) for m in (nn.Conv2d(cin, 64, 3, padding=1), nn.PReLU(64))]
        self.body = nn.Sequential(*layers, nn.Conv2d(64, 48, 3, padding=1), nn.PixelShuffle(4))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + nn.functional.interpolate(x, scale_factor=4.0)


def translator() -> nn.Module:
    """From image to image, with reflected borders and instance norms."""

    def conv(cin: int, cout: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
        return [
            nn.ReflectionPad2d(size // 2),
            nn.Conv2d(cin, cout, size, stride),
            nn.InstanceNorm2d(cout, affine=True),
            nn.ReLU(),
        ]

    blocks = [Residual(nn.Sequential(*conv(128, 128), *conv(128, 128)[:-1])) for _ in range(4)]
    return nn.Sequential(
        *conv(3, 32, 7),
        *conv(32, 64, stride=2),
        *conv(64, 128, stride=2),
        *blocks,
        nn.Upsample(scale_factor=2),
        *conv(128, 64),
        nn.Upsample(scale_factor=2),
        *conv(64, 32),
        *conv(32, 3, 7)[:2],
        nn.Tanh(),
    )


class TimedBlock(nn.Module):
    def __init__(self, cin: int, cout: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(8, cin), nn.SiLU(), nn.Conv2d(cin, cout, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(8, cout), nn.SiLU(), nn.Conv2d(cout, cout, 3, padding=1))
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(128, cout))
        self.skip = nn.Conv2d(cin, cout, 1) if cin != cout else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class PixelAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.GroupNorm(8, width),
            nn.Conv2d(width, 3 * width, 1),
            nn.Conv2d(width, width, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        b, c, h, w = x.shape
        q, k, v = self.qkv(self.norm(x)).reshape(b * 4, 3 * c // 4, h * w).chunk(3, 1)
        weights = (torch.einsum("bct,bcs->bts", q, k) * (c // 4) ** -0.5).softmax(-1)
        return x + self.out(torch.einsum("bts,bcs->bct", weights, v).reshape(b, c, h, w))


class Denoiser(nn.Module):
    """A diffusion U-Net: group norms before its convolutions, a time embedding, attention over pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 128))
        self.enter, self.attention = nn.Conv2d(3, 32, 3, padding=1), PixelAttention(128)
        self.down = nn.ModuleList(TimedBlock(a, b) for a, b in ((32, 32), (32, 64), (64, 128)))
        self.up = nn.ModuleList(TimedBlock(a, b) for a, b in ((192, 64), (96, 32)))
        self.leave = nn.Sequential(nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 3, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        angles = x[:, 0, 0, :1] * torch.exp(torch.arange(32.0) / -4.0)
        time = self.embed(torch.cat([angles.sin(), angles.cos()], 1))
        skips = [self.down[0](self.enter(x), time)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.avg_pool2d(skips[-1], 2), time))
        y = self.attention(skips.pop())
        for block in self.up:
            y = block(torch.cat([nn.functional.interpolate(y, scale_factor=2.0), skips.pop()], 1), time)
        return self.leave(y)


def preactivated(cin: int, cout: int, size: int = 1) -> list[nn.Module]:
    return [
        nn.BatchNorm2d(cin),
        nn.ReLU(inplace=True),
        nn.Conv2d(cin, cout, size, padding=size // 2, bias=False),
    ]


class DenseBlock(nn.Module):
    def __init__(self, cin: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(*preactivated(cin + 32 * i, 128), *preactivated(128, 32, 3)) for i in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet() -> nn.Module:
    layers, width = (
        [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)],
        64,
    )
    for depth in (4, 8, 12):
        layers += [
            DenseBlock(width, depth),
            *preactivated(width + 32 * depth, width // 2 + 16 * depth),
            nn.AvgPool2d(2),
        ]
        width = width // 2 + 16 * depth
    return nn.Sequential(
        *layers,
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, 100),
    )


class Architecture(NamedTuple):
    make: Callable[[], nn.Module]
    draw: Callable[[], Tensor]  # one input
    mode: Literal["static", "dynamic"]  # for the peers

    def build(self) -> nn.Module:
        """Its batch norms get real statistics and a small gain, so that activations neither fade nor grow."""
        model = self.make().eval()
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
                norm.train().momentum = None
                nn.init.constant_(norm.weight, 0.5)
                nn.init.constant_(norm.bias, 0.5)
        with torch.no_grad():
            model(torch.cat([self.draw(), self.draw()]))
        return model.eval()


def image(size: int) -> Callable[[], Tensor]:
    return partial(torch.randn, 1, 3, size, size)


TOKENS = partial(torch.randint, 5, 1000, (1, 128))
SMALL = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "vocab_size": 1000,
}

ARCHITECTURES = {
    "convnext": Architecture(
        partial(from_config, "ConvNextForImageClassification", layer_scale_init_value=0.5),
        image(224),
        "static",
    ),
    "swin": Architecture(partial(from_config, "SwinForImageClassification"), image(224), "dynamic"),
    "mobilevit": Architecture(partial(from_config, "MobileViTForImageClassification"), image(256), "static"),
    "segformer": Architecture(
        partial(from_config, "SegformerForSemanticSegmentation", num_labels=19), image(256), "dynamic"
    ),
    "detector": Architecture(Detector, image(320), "static"),
    "upscaler": Architecture(Upscaler, image(96), "static"),
    "translator": Architecture(translator, image(128), "static"),
    "vocoder": Architecture(
        partial(from_config, "SpeechT5HifiGan", upsample_initial_channel=256),
        partial(torch.randn, 1, 50, 80),
        "static",
    ),
    "conformer": Architecture(
        partial(from_config, "Wav2Vec2BertModel", **SMALL, position_embeddings_type="relative"),
        partial(torch.randn, 1, 150, 160),
        "dynamic",
    ),
    "deberta": Architecture(
        partial(
            from_config,
            "DebertaV2Model",
            **SMALL,
            relative_attention=True,
            position_buckets=256,
            pos_att_type=["p2c", "c2p"],
            share_att_key=True,
        ),
        TOKENS,
        "dynamic",
    ),
    "denoiser": Architecture(Denoiser, image(64), "static"),
    "densenet": Architecture(densenet, image(160), "static"),
    "poolformer": Architecture(
        partial(from_config, "PoolFormerModel", depths=[1, 1, 3, 1], layer_scale_init_value=0.5),
        image(224),
        "static",
    ),
    "focalnet": Architecture(
        partial(
            from_config, "FocalNetModel", embed_dim=64, depths=[1, 1, 3, 1], hidden_sizes=[128, 256, 512, 512]
        ),
        image(224),
        "static",
    ),
    "modernbert": Architecture(
        partial(
            from_config,
            "ModernBertModel",
            hidden_size=384,
            intermediate_size=576,
            num_hidden_layers=6,
            num_attention_heads=6,
            vocab_size=1000,
            local_attention=64,
            pad_token_id=0,
            bos_token_id=1,
            eos_token_id=2,
            cls_token_id=1,
            sep_token_id=2,
        ),
        TOKENS,
        "dynamic",
    ),
}
