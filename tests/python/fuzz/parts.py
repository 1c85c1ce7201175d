"""Layers for random networks. Their weights keep a signal's size, so that no bias drowns it."""

from torch import nn


def linear(inputs, outputs, bias):
    return keeping_size(nn.Linear(inputs, outputs, bias))


def conv(dims, *arguments, **options):
    return keeping_size(getattr(nn, f"Conv{dims}d")(*arguments, **options))


def keeping_size(layer):
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return layer


def sloped(count):
    layer = nn.PReLU(count)
    nn.init.uniform_(layer.weight, -0.3, 0.7)
    return layer


def varied(norm):
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, 0.4, 1.3)
    return norm
