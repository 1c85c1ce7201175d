"""Workflow."""

import torch
from support import batches, bn, chain, conv, fc, images, reloaded, rows, script
from torch import Tensor, nn
from torch.ao import quantization as aq

from conformance.cases import CONV2D, DYNAMIC, FP16, LINEAR, case


def triple(self, args: tuple[Tensor], output: Tensor):
    return output * 3


@case(kernels={LINEAR: 1})
def hook_on_model():
    """A forward hook on the model still runs."""
    model = nn.Sequential(fc()).eval()
    model.register_forward_hook(triple)
    return torch.jit.script(model), rows()


@case(kernels={LINEAR: 2})
def frozen_input():
    """A frozen module is quantized."""
    return torch.jit.freeze(chain(fc(), nn.ReLU(), fc())), rows()


@case(mode="dynamic", kernels={DYNAMIC: 2})
def frozen_input_dynamic():
    """A frozen module is quantized dynamically."""
    return torch.jit.freeze(chain(fc(), nn.ReLU(), fc())), rows()


@case(kernels={CONV2D: 2})
def reloaded_input():
    """A module loaded from a file is quantized like the original."""
    return reloaded(chain(conv(), bn(), nn.ReLU(), conv())), images()


def reload_prepared(api, model, qconfig, calibrate):
    prepared = reloaded(api.prepare_jit(model, qconfig))
    calibrate(prepared)
    return api.convert_jit(reloaded(prepared))


@case(kernels={LINEAR: 2}, flow=reload_prepared)
def reloaded_prepared():
    """A prepared module can be saved before and after calibration."""
    return chain(fc(), nn.ReLU(), fc()), rows()


def convert_twice(api, model, qconfig, calibrate):
    prepared = api.prepare_jit(model, qconfig)
    calibrate(prepared)
    api.convert_jit(prepared, debug=True)
    return api.convert_jit(prepared)


@case(kernels={LINEAR: 2}, flow=convert_twice)
def convert_leaves_prepared_usable():
    """convert_jit(inplace=False) can be called twice on one prepared module."""
    return chain(fc(), nn.ReLU(), fc()), rows()


def quantize_twice(api, model, qconfig, _):
    return api.quantize_dynamic_jit(api.quantize_dynamic_jit(model, qconfig), qconfig)


@case(mode="dynamic", kernels={DYNAMIC: 1}, flow=quantize_twice, expects="either", word="already")
def quantized_input():
    """Quantizing a quantized module changes nothing or is refused."""
    return chain(fc()), rows()


@case(kernels={LINEAR: 2}, inplace=True)
def inplace_option():
    """inplace=True turns the given module into the quantized one."""
    return chain(fc(), nn.ReLU(), fc()), rows()


def failing_calibration(api, model, qconfig, _):
    def run_fn(*_):
        raise OSError("calibration data is missing")

    return api.quantize_jit(model, qconfig, run_fn, [None], inplace=True)


@case(flow=failing_calibration, expects="error", word="missing")
def inplace_option_failure():
    """A failed quantize_jit(inplace=True) leaves the module as it was."""
    return chain(conv(), bn()), images()


@case(calibrate=slice(0), expects="error", word="calibrat")
def calibration_skipped():
    """quantize_jit refuses if run_fn never ran the model."""
    return chain(fc()), rows()


def poisoned(value):
    inputs = rows()
    inputs[0][0][0, 0] = value
    return chain(fc()), inputs


@case(kernels={LINEAR: 1}, evaluate=slice(1, None), expects="either", word="finite")
def calibration_inf():
    """An Inf in calibration is ignored or reported as not finite."""
    return poisoned(float("inf"))


@case(kernels={LINEAR: 1, CONV2D: 1})
def empty_batch():
    """An empty batch works in calibration and inference."""
    return chain(conv(), fc()), batches(0, 4, 8, 8)[:1] + images()


@case(kernels={LINEAR: 2})
def histogram_observer():
    """The default x86 qconfig (histogram and per-channel observers) works."""
    return chain(fc(), nn.ReLU(), fc()), rows(), {"": aq.get_default_qconfig("x86")}


@case(kernels={LINEAR: 2}, against="debug", min_sqnr=35)
def debug_matches_final():
    """debug=True predicts the finalized model's numbers."""
    return chain(fc(), nn.ReLU(), fc()), rows()


@case(kernels={LINEAR: 2}, against="debug", min_sqnr=35)
def debug_matches_final_scalar():
    """debug=True predicts the finalized model's numbers when a scalar is added."""

    def forward(self, x):
        return self.b(self.a(x) + 5.0)

    return script(forward), rows()


@case(mode="dynamic", kernels={FP16: 1}, against="debug", min_sqnr=100)
def debug_matches_final_fp16():
    """debug=True rounds weights to float16 just as the kernel does."""
    return chain(fc()), rows(), {"": aq.float16_dynamic_qconfig}
