"""A convolution's weights are rounded so that their errors cancel on inputs like those of calibration."""

import copy

import pytest
import torch
from pipeline.tools import compiled, precisions, tensor_bytes, tuned
from support import chain, recipe_of, reloaded, sqnr
from torch import nn

pytestmark = pytest.mark.usefixtures("untimed")


def rounded(model, inputs, precision="weight_only"):
    names = precisions(tuned(model, inputs, backend="native"))
    recipe = recipe_of(dict.fromkeys(names, precision))
    return reloaded(tuned(model, inputs, backend="native", recipe=recipe))


def gain_over_nearest(result, layer, x):
    """In dB, over weights that are rounded to the nearest of all 8 bits."""
    nearest = copy.deepcopy(layer)
    steps = layer.weight.abs().amax(tuple(range(1, layer.weight.ndim)), keepdim=True) / 127
    nearest.weight.data = (layer.weight / steps).round() * steps
    return sqnr(layer(x), result) - sqnr(layer(x), nearest(x))


def correlated(channels, *size):
    """Makes feature maps whose channels are mixtures of the same three."""
    mixing = torch.randn(3, channels)
    return lambda: (torch.randn(2, *size, 3) @ mixing).movedim(-1, 1) + 0.05 * torch.randn(2, channels, *size)


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (lambda: nn.Conv2d(64, 32, 1), (16, 16)),
        (lambda: nn.Conv2d(131, 32, 1, 2), (40, 40)),
        (lambda: nn.Conv2d(48, 32, (3, 2), dilation=2, padding=2), (16, 16)),
        (lambda: nn.Conv2d(48, 32, 3, padding=1, padding_mode="reflect"), (16, 16)),
        (lambda: nn.Conv3d(48, 32, (2, 1, 3)), (4, 8, 8)),
    ],
    ids=["pointwise", "two blocks", "dilated", "reflected", "3d"],
)
def test_errors_cancel_across_channels_that_vary_together(layer, size):
    layer = layer()
    draw = correlated(layer.in_channels, *size)
    result = rounded(chain(layer), [draw() for _ in range(4)])
    x = draw()
    assert gain_over_nearest(result(x), layer, x) > 6
    unlike = torch.randn_like(x)
    assert gain_over_nearest(result(unlike), layer, unlike) > -3


@pytest.mark.parametrize("smooth", [(2,), (3,), (4,), (2, 3, 4)])
def test_errors_cancel_along_the_axes_where_neighbours_are_alike(smooth):
    def draw():
        sizes = [1 if dim in smooth else size for dim, size in enumerate((16, 4, 8, 8, 8))]
        return torch.randn(sizes) + 0.1 * torch.randn(16, 4, 8, 8, 8)

    layer = nn.Conv3d(4, 64, 5)
    x = draw()
    assert gain_over_nearest(rounded(chain(layer), [draw() for _ in range(4)])(x), layer, x) > 3 * len(smooth)


@pytest.mark.parametrize("precision", ["static", "per_row"])
def test_int8_kernels_gain_too(precision):
    layer, draw = nn.Conv2d(96, 32, 1), correlated(96, 16, 16)
    x = draw()
    result = rounded(chain(layer), [draw() for _ in range(4)], precision)
    # A grouped convolution is rounded to nearest, and has the same kernel.
    twice = nn.Conv2d(192, 64, 1, groups=2)
    twice.load_state_dict({name: torch.cat([value, value]) for name, value in layer.state_dict().items()})
    plain = rounded(chain(twice), [draw().repeat(1, 2, 1, 1) for _ in range(4)], "static")
    assert sqnr(layer(x), result(x)) > sqnr(layer(x), plain(x.repeat(1, 2, 1, 1))[:, :32]) + 1


def test_an_output_does_not_come_to_depend_on_an_input_that_it_ignored():
    layer, draw = nn.Conv2d(32, 16, 3), correlated(32, 16, 16)
    layer.weight.data[:, 16:] = 0
    result, x = rounded(chain(layer), [draw() for _ in range(4)]), draw()
    assert torch.equal(result(x), result(torch.cat([x[:, :16], 1e4 * x[:, 16:]], 1)))


def test_a_shared_weight_is_rounded_once_for_all_of_its_inputs():
    layer, draws = nn.Conv2d(128, 128, 1), [correlated(128, 16, 16) for _ in range(2)]
    model = compiled("return self.a(x), self.a(y)", "x, y", a=layer)
    *inputs, unseen = (tuple(draw() for draw in draws) for _ in range(5))
    result = rounded(model, inputs)
    assert all(gain_over_nearest(got, layer, x) > 4 for got, x in zip(result(*unseen), unseen, strict=True))
    assert tensor_bytes(result) < 0.4 * layer.weight.nbytes


CALIBRATIONS = {
    "one pixel": lambda: [torch.randn(1, 16, 1, 1)],
    "zeros": lambda: [torch.zeros(2, 16, 8, 8)],
    "no batch": lambda: [torch.randn(16, 8, 8)],
    "with and without a batch": lambda: [torch.randn(16, 8, 8), torch.randn(2, 16, 8, 8)] * 2,
    "dead channels": lambda: [torch.randn(2, 16, 16, 16) * (torch.arange(16) % 2).view(-1, 1, 1)],
    "tiny": lambda: [1e-30 * torch.randn(2, 16, 16, 16)],
    "NaN": lambda: [torch.full((2, 16, 8, 8), torch.nan), *torch.randn(3, 2, 16, 8, 8)],
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CALIBRATIONS)
def test_calibration_that_says_little_rounds_about_as_well_as_nearest(name):
    layer, x = nn.Conv2d(16, 64, 3, padding=1), torch.randn(4, 16, 8, 8)
    assert gain_over_nearest(rounded(chain(layer), CALIBRATIONS[name]())(x), layer, x) > -2
