"""The functions of torch.ao.quantization.quantize_jit, on jitquant's own pipeline."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.jit import ScriptModule

from jitquant._base.errors import QuantizationError
from jitquant._base.extension import core
from jitquant._base.modules import MODES, rewrap, unwrap, wrap, wrap_for_calibration
from jitquant._files.models import load_model
from jitquant._quantizing.qconfig import QConfigDict, observer_pairs
from jitquant._reports.report import Layer, layers_from

_STATIC, _DYNAMIC = MODES["static"], MODES["dynamic"]


def fuse_conv_bn_jit(model: ScriptModule, inplace: bool = False) -> ScriptModule:
    """Folds each batch norm that follows a convolution into it."""
    return _deliver(model, core.fuse_conv_batch_norm(unwrap(model)), inplace)


def prepare_jit(model: ScriptModule, qconfig_dict: QConfigDict, inplace: bool = False) -> ScriptModule:
    """Inserts observers. Run the result on typical inputs, then pass it to `convert_jit`."""
    return _deliver(model, _prepare(model, qconfig_dict, _STATIC), inplace)


def prepare_dynamic_jit(
    model: ScriptModule, qconfig_dict: QConfigDict, inplace: bool = False
) -> ScriptModule:
    """Prepares for `convert_dynamic_jit`, which needs no calibration."""
    return _deliver(model, _prepare(model, qconfig_dict, _DYNAMIC), inplace)


def convert_jit(
    model: ScriptModule,
    inplace: bool = False,
    debug: bool = False,
    preserved_attrs: Iterable[str] | None = None,
) -> ScriptModule:
    """Quantizes a calibrated module from our `prepare_jit` or torch's. `debug` stops at Q/DQ nodes."""
    return _deliver(model, _convert(unwrap(model), _STATIC, debug, preserved_attrs), inplace)


def convert_dynamic_jit(
    model: ScriptModule,
    inplace: bool = False,
    debug: bool = False,
    preserved_attrs: Iterable[str] | None = None,
) -> ScriptModule:
    """Quantizes a module from our `prepare_dynamic_jit` or torch's."""
    return _deliver(model, _convert(unwrap(model), _DYNAMIC, debug, preserved_attrs), inplace)


def quantize_jit(
    model: ScriptModule,
    qconfig_dict: QConfigDict,
    run_fn: Callable[..., object],
    run_args: Iterable[Any],
    inplace: bool = False,
    debug: bool = False,
) -> ScriptModule:
    """Static quantization. `run_fn(prepared, *run_args)` calibrates."""
    unwrap(model)
    if not callable(run_fn) or run_args is None:
        raise QuantizationError(
            "static quantization needs calibration: pass run_fn, and a list of run_args for it"
        )
    prepared = _prepare(model, qconfig_dict, _STATIC, share_weights=True)
    run_fn(wrap_for_calibration(prepared), *run_args)
    return _deliver(model, _convert(prepared, _STATIC, debug), inplace)


def quantize_dynamic_jit(
    model: ScriptModule, qconfig_dict: QConfigDict, inplace: bool = False, debug: bool = False
) -> ScriptModule:
    """Dynamic quantization: weights now, activations at each call."""
    prepared = _prepare(model, qconfig_dict, _DYNAMIC, share_weights=True)
    return _deliver(model, _convert(prepared, _DYNAMIC, debug), inplace)


def explain(module: ScriptModule | str | os.PathLike[str]) -> list[Layer]:
    """What became of each op that has a quantized kernel, in a module that jitquant made, or in its file."""
    if isinstance(module, str | os.PathLike):
        module = load_model(module)[0]
    return layers_from(core.explain(unwrap(module)))


def _prepare(
    model: ScriptModule, qconfig_dict: QConfigDict, quant_type: int, share_weights: bool = False
) -> torch._C.ScriptModule:
    return core.prepare(unwrap(model), observer_pairs(qconfig_dict), quant_type, share_weights)


def _convert(
    prepared: torch._C.ScriptModule, quant_type: int, debug: bool, preserved: Iterable[str] | None = None
) -> torch._C.ScriptModule:
    names = [preserved] if isinstance(preserved, str) else list(preserved or ())
    return core.convert(prepared, quant_type, bool(debug), names, {})


def _deliver(model: ScriptModule, result: torch._C.ScriptModule, inplace: bool) -> ScriptModule:
    return rewrap(model, result) if inplace else wrap(result)
