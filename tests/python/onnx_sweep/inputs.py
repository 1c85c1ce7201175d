"""The inputs that a case may name, and the sizes and values that they are drawn at."""

import math
from typing import NamedTuple

import torch


class Sizes(NamedTuple):
    batch: int
    depth: int
    height: int
    width: int


class Draw(NamedTuple):
    name: str
    sizes: Sizes
    values: str = "normal"
    may_fail: bool = False  # An error from the runtime is no fault, though a wrong result is.


USUAL = Sizes(batch=2, depth=5, height=9, width=10)
EXAMPLE = Draw("the example", USUAL)
DRAWS = [
    EXAMPLE,
    Draw("larger sizes", Sizes(3, 7, 11, 30)),
    Draw("smaller sizes", Sizes(1, 4, 7, 6)),
    Draw("a tall input", Sizes(5, 6, 37, 8)),
    Draw("sizes of 1", Sizes(1, 1, 1, 1), may_fail=True),
    Draw("an empty batch", USUAL._replace(batch=0), may_fail=True),
    Draw("large values", USUAL, "large"),
    Draw("tiny values", USUAL, "tiny"),
    Draw("ties and zeros", USUAL, "ties"),
    Draw("infinities", USUAL, "infinite"),
]


def floats(values, *shape):
    normal = torch.randn(shape)
    if values == "large":
        return normal * 10 ** (torch.rand(shape) * 4)
    if values == "tiny":
        return normal * 1e-6
    if values == "ties":
        return (normal * 2).round() / 2 + 0.0  # The sum turns -0 into 0.
    if values == "infinite" and shape:
        normal[torch.rand(shape) < 0.2] = -math.inf
        normal[torch.rand(shape) < 0.02] = math.inf
        if len(shape) > 1:
            normal[..., 0, :] = -math.inf
    return normal


def integers(values, *shape):
    limit = {"large": 2**30, "ties": 3}.get(values, 20)
    return torch.randint(-limit, limit, shape)


def make_inputs(draw, seed):
    batch, depth, height, width = draw.sizes
    values, matrix = draw.values, (height, width)
    moderate = "normal" if values == "large" else values  # Softmax magnifies the rounding of large scores.
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        mask = torch.rand(matrix) < 0.6
        mask[0] = False
        special = torch.tensor([math.nan, math.inf, -math.inf, 0, 1, -2.5, 3.25])
        divisors = integers("normal", *matrix)
        return {
            "s": floats(values),
            "v": floats(values, width),
            "x": floats(values, *matrix),
            "y": floats(values, *matrix),
            "stack": floats(values, batch, *matrix),
            "seq": floats(values, batch, 4, width),
            "img": floats(values, batch, 4, *matrix),
            "vol": floats(values, batch, 4, depth, *matrix),
            "tokens": floats(values, batch, height, 8),
            "query": floats(moderate, batch, 4, height, 8),
            "key": floats(moderate, batch, 4, width, 8),
            "wave": floats(values, batch, 8 * width),
            "grid": torch.randn(batch, depth, width, 2),
            "prob": floats(values, *matrix).sigmoid(),
            "distinct": torch.randperm(height * width).view(matrix) / 7 - 3,
            "nans": special[torch.randint(len(special), matrix)],
            "i": integers(values, *matrix),
            "j": torch.where(divisors == 0, 7, divisors),
            "u8": torch.randint(256, matrix, dtype=torch.uint8),
            "mask": mask,
            "other_mask": torch.rand(matrix) < 0.5,
            "rows": torch.arange(height) % 3 != 1,
            # Each of these indexes either axis of a matrix.
            "places": torch.randint(min(matrix), matrix),
            "index": torch.randint(min(matrix), (depth,)),
            "unique": torch.randperm(min(matrix))[: max(depth - 1, 1)],
            "order": torch.rand(matrix).argsort(1),
            "labels": torch.randint(min(width, 4), (height,)),
        }


NAMES = list(make_inputs(EXAMPLE, 0))
