"""Weights, convolutions and batch norm."""

import torch
import torch.nn.functional as F
from support import batches, bn, chain, conv, fc, images, rows, script
from torch import nn
from torch.ao import quantization as aq

from conformance.cases import CONV2D, DECONV, DYNAMIC, LINEAR, case, traced


def weight_normed():
    return traced(nn.Sequential(nn.utils.parametrizations.weight_norm(fc())), rows())


@case(kernels={LINEAR: 1})
def weight_norm_static():
    """A weight computed by weight_norm is folded and quantized."""
    return weight_normed()


@case(mode="dynamic", kernels={DYNAMIC: 1})
def weight_norm_dynamic():
    """A weight computed by weight_norm is folded and quantized dynamically."""
    return weight_normed()


@case(mode="dynamic", kernels={DYNAMIC: 1})
def weight_reused_subexpression():
    """A weight expression may use one value twice."""

    def forward(self, x):
        w = self.a.weight
        return F.linear(x, w / w.norm())

    return script(forward), rows()


@case(kernels={LINEAR: 2})
def weight_transposed_tie():
    """A decoder may use the transpose of the encoder's weight."""

    def forward(self, x):
        return F.linear(self.a(x), self.a.weight.t())

    return script(forward), rows(), {"": aq.default_per_channel_qconfig}


def input_dependent_weight():
    def forward(self, x):
        return F.linear(self.a(x), x.sin())

    return script(forward), rows()


@case(kernels={LINEAR: 1})
def weight_from_input():
    """A weight computed from the input may stay in float, but works."""
    return input_dependent_weight()


@case(mode="dynamic", kernels={DYNAMIC: 1})
def weight_from_input_dynamic():
    """A weight computed from the input does not stop dynamic quantization."""
    return input_dependent_weight()


@case(kernels={LINEAR: 2})
def matmul_similarity():
    """p @ q.t() of two activations is not mistaken for a layer with a weight."""

    def forward(self, x):
        return self.a(x) @ self.b(x).t()

    return script(forward), rows()


def project(x, weight):
    return F.linear(x, weight)


@case(kernels={LINEAR: 1})
def linear_in_free_function():
    """F.linear inside a free function is quantized."""

    def forward(self, x):
        return project(x, self.w)

    return script(forward, w=nn.Parameter(torch.randn(8, 8))), rows()


@case(kernels={LINEAR: 1})
def linear_1d_input():
    """Linear accepts an unbatched vector."""
    return chain(nn.Linear(32, 32)), batches(32)


@case(kernels={CONV2D: 1})
def conv_unbatched():
    """Conv2d accepts a (C, H, W) input."""
    return chain(conv()), batches(4, 8, 8)


@case(kernels={CONV2D: 1})
def conv_padding_same():
    """padding='same' is resolved to numbers and quantized."""
    return chain(conv(padding="same")), images()


@case(kernels={CONV2D: 2})
def conv_padding_modes():
    """Reflect and circular padding are right and the convs are quantized."""
    return chain(conv(padding_mode="reflect"), conv(padding_mode="circular")), images()


@case(kernels={DECONV: 1})
def conv_transpose():
    """ConvTranspose2d is quantized."""
    return chain(nn.ConvTranspose2d(4, 6, 3, stride=2)), images()


@case(kernels={DECONV: 1})
def conv_transpose_per_channel():
    """A per-channel qconfig works on ConvTranspose2d, whose output axis is 1."""
    return chain(nn.ConvTranspose2d(4, 6, 3, stride=2)), images(), {"": aq.default_per_channel_qconfig}


@case(kernels={CONV2D: 1})
def bn_conv_output_reused():
    """Batch norm is not folded into a conv whose raw output is also used."""

    def forward(self, x):
        y = self.a(x)
        return [self.norm(y), y]

    return script(forward, a=conv(), norm=bn()), images()


@case(kernels={CONV2D: 2})
def bn_two_norms_share_conv():
    """One conv followed by different batch norms is right on both paths."""

    def forward(self, x):
        return [self.p(self.a(x)), self.q(self.a(x.flip(0)))]

    return script(forward, a=conv(), p=bn(), q=bn()), images()


@case(kernels={CONV2D: 1})
def bn_without_running_stats():
    """A batch norm without running statistics uses those of the batch."""
    return chain(conv(), bn(track_running_stats=False)), images()


@case(kernels={CONV2D: 1})
def bn_without_affine():
    """A batch norm without weight and bias is right."""
    return chain(conv(), bn(affine=False)), images()


@case(kernels={CONV2D: 1}, engine="qnnpack")
def bn_after_relu_qnnpack():
    """conv-relu-bn cannot be folded and is right."""
    return chain(conv(), nn.ReLU(), bn()), images()


@case(kernels={"quantized::conv3d": 1})
def instance_norm_3d():
    """InstanceNorm3d after a conv is right."""
    return chain(nn.Conv3d(2, 4, 1), bn(nn.InstanceNorm3d, affine=True)), batches(2, 2, 4, 4, 4)


@case(kernels={LINEAR: 2})
def bn_1d_after_linear():
    """BatchNorm1d on a 2-D tensor between two layers is right."""
    return chain(fc(), bn(nn.BatchNorm1d, 8), nn.ReLU(), fc()), rows()
