"""The convolutions that oneDNN gets wrong with AMX, and a record of those that a module hands to it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass(frozen=True)
class Geometry:
    """One call of a convolution. `inputs` and `outputs` are the channels of a group."""

    inputs: int
    outputs: int
    window: tuple
    size: tuple
    stride: tuple = (1, 1, 1)
    padding: tuple = (0, 0, 0)
    dilation: tuple = (1, 1, 1)
    groups: int = 1
    has_zero_point: bool = True
    batch: int = 1

    @property
    def axes(self):
        return range(len(self.window))

    def span(self, axis):
        return self.dilation[axis] * (self.window[axis] - 1) + 1

    def result_size(self, axis):
        return (self.size[axis] + 2 * self.padding[axis] - self.span(axis)) // self.stride[axis] + 1

    def layer(self):
        dims = len(self.window)
        channels = self.inputs * self.groups, self.outputs * self.groups
        numbers = (numbers[:dims] for numbers in (self.stride, self.padding, self.dilation))
        return getattr(nn, f"Conv{dims}d")(*channels, self.window, *numbers, self.groups)

    def input(self):
        x = torch.rand(self.batch, self.inputs * self.groups, *self.size)
        return x * 2 - 1 if self.has_zero_point else x

    def larger(self):
        return replace(
            self, size=tuple(max(self.size[i], self.span(i) + 2 * self.stride[i]) for i in self.axes)
        )

    def faults(self):
        if self.groups > 1 and self.inputs == self.outputs == 1:
            return set()  # it runs without AMX
        last, is_volume = self.axes[-1], len(self.window) == 3
        padded = [i for i in self.axes if self.padding[i] and self.has_zero_point]
        row = self.window[last - 1] if last and self.window[last] == 1 else self.window[last]
        joined = self.inputs * (row if self.inputs < 32 else math.gcd(self.window[last], self.stride[last]))
        rules = {
            "one column": self.stride[last] > 1 and self.result_size(last) == 1,
            "short axis": any(self.size[i] < self.span(i) + self.stride[i] for i in padded),
            "groups": self.groups > 1 and self.has_zero_point,
            "no padding in width": padded and last not in padded,
            "dilated padding": any(self.dilation[i] > 1 for i in padded if i != last),
            "joined taps": self.inputs % 4 == 0 and self.inputs < 64 < joined and joined % 64 == 0,
            "dilation with a stride": max(self.dilation) > 1 and any(self.stride[i] > 1 for i in range(last)),
            "repacking": self.groups > 1 and self.outputs > 16 and self.inputs > 64 and self.inputs % 64,
            "one plane": is_volume and self.size[0] == 1 and self.padding[0],
            "skipped planes": is_volume and self.stride[0] > self.window[0] and max(self.window) > 1,
        }
        return {name for name, applies in rules.items() if applies}

    def is_plain(self):
        """No trial of such a convolution was wrong for a short axis alone."""
        return self.groups == 1 and all(self.stride[i] == self.dilation[i] == 1 for i in self.axes)


def draw(rng):
    """A random geometry whose windows all touch the input."""
    while True:
        dims, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 1, 2, 4])
        geometry = Geometry(
            inputs=rng.choice([2, 3, 5, 8, 16, 24, 32, 48, 64, 72]),
            outputs=rng.choice([1, 4, 8, 24, 40, 64]),
            window=tuple(rng.choice([1, 2, 3, 3] + [5, 7, 8, 16] * (dims < 3)) for _ in range(dims)),
            size=tuple(rng.choice([1, 2, 3, 4, 5, 8, 12, 21, 64, 151]) for _ in range(dims)),
            stride=tuple(rng.choice([1, 1, 2, 3, 4]) for _ in range(dims)),
            dilation=tuple(rng.choice([1, 1, 1, 2]) for _ in range(dims)),
            groups=groups,
            has_zero_point=rng.random() < 0.7,
            batch=rng.choice([1, 2]),
        )
        padding = [rng.choice([0, geometry.window[i] // 2]) * geometry.dilation[i] for i in geometry.axes]
        geometry = replace(geometry, padding=tuple(padding))
        results = [geometry.larger().result_size(i) for i in geometry.axes]
        work = math.prod([*results, *geometry.window]) * geometry.inputs * geometry.outputs * groups
        if work < 2e7 and all(geometry.result_size(i) > 0 for i in geometry.axes):
            return geometry


class KernelCalls(TorchDispatchMode):
    """`onednn` lists the calls that oneDNN takes on a CPU with VNNI, and `fbgemm` the others."""

    def __init__(self):
        super().__init__()
        self.onednn, self.fbgemm = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name().startswith(("quantized::conv1d", "quantized::conv2d", "quantized::conv3d")) and (
            "pack" not in op.name()
        ):
            self.note(*args[:2])
        return op(*args, **kwargs or {})

    def note(self, x, packed):
        weight, dims, groups = packed.unpack()[0], x.dim() - 2, packed.groups()
        geometry = Geometry(
            weight.size(1),
            weight.size(0) // groups,
            *(
                tuple(numbers[-dims:])
                for numbers in (weight.shape, x.shape, packed.stride(), packed.padding(), packed.dilation())
            ),
            groups,
            x.q_zero_point() != 0,
        )
        if weight.qscheme() == torch.per_tensor_affine:
            is_symmetric = weight.q_zero_point() == 0
        else:
            is_symmetric = not weight.q_per_channel_zero_points().any()
        (self.onednn if is_symmetric else self.fbgemm).append(geometry)


@torch.no_grad()
def kernel_calls(call, x):
    with KernelCalls() as calls:
        call(x)
    return calls
