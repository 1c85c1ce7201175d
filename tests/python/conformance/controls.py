"""Controls: ordinary models that any implementation must handle."""

import torch
import torch.nn.functional as F
from support import bn, chain, conv, fc, images, rows, script, with_each
from torch import nn
from torch.ao import quantization as aq

from conformance.cases import ADD, BAG8, CAT, CONV2D, DYNAMIC, FP16, LINEAR, bag, case, traced


@case(kernels={LINEAR: 2})
def control_mlp():
    """Both layers of a scripted MLP are quantized."""
    return chain(fc(), nn.ReLU(), fc()), rows()


@case(kernels={CONV2D: 2})
def control_conv_bn_relu():
    """A traced conv-bn-relu-pool-conv network is quantized."""
    return traced(nn.Sequential(conv(), bn(), nn.ReLU(), nn.MaxPool2d(2), conv()), images())


@case(kernels={CONV2D: 2, ADD: 1, CAT: 1})
def control_residual_cat():
    """A residual add and a concatenation use quantized kernels."""

    def forward(self, x):
        y = self.a(x)
        return torch.cat([F.relu(self.b(y) + y), y], 1)

    return script(forward, a=conv(), b=conv()), images()


@case(kernels={LINEAR: 2})
def control_branch():
    """Both arms of a calibrated branch are quantized."""

    def forward(self, x, flag: bool):
        return self.a(x) if flag else self.b(x)

    return script(forward), with_each(rows(), True, False)


@case(kernels={LINEAR: 1}, at_most={LINEAR: 1})
def control_qconfig_none():
    """A submodule whose qconfig is None stays in float."""
    return chain(fc(), fc()), rows(), {"": aq.default_qconfig, "1": None}


@case(mode="dynamic", kernels={DYNAMIC: 2})
def control_dynamic():
    """Both layers of an MLP are quantized dynamically."""
    return chain(fc(), nn.ReLU(), fc()), rows()


@case(mode="dynamic", kernels={FP16: 2}, min_sqnr=55)
def control_dynamic_fp16():
    """float16 dynamic quantization is nearly lossless."""
    return chain(fc(), nn.ReLU(), fc()), rows(), {"": aq.float16_dynamic_qconfig}


@case(kernels={BAG8: 1}, min_sqnr=35)
def control_bag_sum():
    """A summing EmbeddingBag uses the 8-bit kernel."""
    return bag()


@case(expects="error", word="script module", flow=lambda api, _, qconfig, __: api.prepare_jit(fc(), qconfig))
def control_eager_refused():
    """An eager module is refused with a clear message."""
    return chain(fc()), rows()
