"""Sharing and configuration."""

import torch
from support import chain, conv, fc, images, module, rows, script, with_each
from torch import nn
from torch.ao import quantization as aq

from conformance.cases import CONV2D, DYNAMIC, FP16, LINEAR, case, two_step


@case(kernels={LINEAR: 2})
def shared_module_two_ranges():
    """One layer called on inputs of very different size is accurate for both."""

    def forward(self, x, y):
        return [self.a(x), self.a(y)]

    return script(forward, a=nn.Linear(8, 8, bias=False)), with_each(rows(), 100 * torch.randn(16, 8))


@case(kernels={CONV2D: 3})
def shared_relu_module():
    """One in-place ReLU module serves several convs and a +=, as in a ResNet block."""

    def forward(self, x):
        y = self.c(self.act(self.b(self.act(self.a(x)))))
        y += x
        return self.act(y)

    return script(forward, a=conv(), b=conv(), c=conv(), act=nn.ReLU(inplace=True)), images()


def with_spare_layer():
    def forward(self, x):
        return self.a(x)

    return script(forward, spare=fc()), rows()


@case(kernels={LINEAR: 1})
def uncalled_sibling():
    """A layer that forward never calls may have the same type as one it does call."""
    return with_spare_layer()


@case(kernels={LINEAR: 2})
def same_class_different_roles():
    """Two instances of one class may have a quantized and a float input."""

    def block():
        def forward(self, x):
            return self.a(x.flatten(1))

        return module(forward)

    first = block()
    second = type(first)()
    second.a = fc()
    return chain(nn.Softsign(), first, second), rows()


@case(kernels={CONV2D: 2})
def same_class_different_qconfigs():
    """Two instances of one class may be per-tensor and per-channel."""
    return chain(conv(), conv()), images(), {"0": aq.default_qconfig, "1": aq.default_per_channel_qconfig}


@case(kernels={LINEAR: 2}, at_most={LINEAR: 2})
def qconfig_none_between():
    """A float layer between two quantized instances of its class stays in float."""
    return chain(fc(), fc(), fc()), rows(), {"": aq.default_qconfig, "1": None}


@case(mode="dynamic", kernels={DYNAMIC: 2, FP16: 1}, at_most={FP16: 1})
def qconfig_int8_and_fp16():
    """int8 and float16 dynamic layers can be mixed."""
    return chain(fc(), fc()), rows(), {"0": aq.default_dynamic_qconfig, "1": aq.float16_dynamic_qconfig}


@case(kernels={LINEAR: 1}, at_most={LINEAR: 1})
def qconfig_none_keeps_float_input():
    """A layer left in float reads the exact input, not a rounded copy made for its neighbour."""

    def forward(self, x):
        return self.a(x), self.b(x[:, :4])

    scales = torch.tensor([0.01] * 4 + [10.0] * 4)
    model = script(forward, b=nn.Linear(4, 4, bias=False))
    return model, [(x * scales,) for (x,) in rows()], {"a": aq.default_qconfig}


@case(expects="error", word="encodr")
def qconfig_unknown_name():
    """A qconfig_dict key that names no submodule is reported."""
    return chain(fc()), rows(), {"encodr": aq.default_qconfig}


@case(mode="dynamic", expects="either", word="qconfig", kernels={DYNAMIC: 1})
def qconfig_static_in_dynamic():
    """A static qconfig given to the dynamic API works or is refused."""
    return chain(fc()), rows(), {"": aq.default_qconfig}


@case(expects="either", word="dynamic")
def qconfig_dynamic_in_static():
    """A dynamic qconfig given to the static API works or is refused."""
    return chain(fc()), rows(), {"": aq.default_dynamic_qconfig}


@case(kernels={LINEAR: 2})
def name_contains_observer():
    """A user's submodule may have '_observer_' in its name."""

    def forward(self, x):
        return self.a(self.state_observer_net(x))

    return script(forward, state_observer_net=fc()), rows()


def with_exported_method():
    @torch.jit.export
    def encode(self, x):
        return self.a(x)

    def forward(self, x):
        return self.b(self.encode(x))

    return script(forward, encode), rows()


@case(kernels={LINEAR: 3}, methods=("forward", "encode"), flow=two_step(preserved_attrs=["encode"]))
def method_preserved():
    """A method named in preserved_attrs survives and is quantized."""
    return with_exported_method()


@case(mode="dynamic", kernels={DYNAMIC: 2}, methods=("forward", "encode"))
def method_exported():
    """An exported method is still callable after quantization."""
    return with_exported_method()


@case(kernels={LINEAR: 2}, methods=("forward", "other"), flow=two_step(preserved_attrs=["other"]))
def method_uncalibrated():
    """A preserved method that calibration never ran does not borrow forward's ranges."""

    @torch.jit.export
    def other(self, x):
        return self.a(x * 20)

    def forward(self, x):
        return self.b(self.a(x))

    return script(forward, other), rows()
