"""Modules that quantize themselves on a device, with no Python and no compiler."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch.ao.quantization import observer, qconfig
from torch.jit import ScriptModule

from jitquant._backend.choice import Backend
from jitquant._backend.oldest_torch import why_newer_torch_is_needed
from jitquant._base.errors import QuantizationError
from jitquant._base.extension import core
from jitquant._base.modules import MODES, unwrap, wrap
from jitquant._base.trees import copied
from jitquant._quantizing.qconfig import QConfigDict, observer_pairs
from jitquant._quantizing.signature import Signature

__all__ = ["prepare"]


def prepare(
    model: ScriptModule,
    qconfig_dict: QConfigDict | None = None,
    method_name: str | Sequence[str] = "forward",
    *,
    mode: Literal["dynamic", "static"] = "dynamic",
    example_inputs: Any = None,
    backend: Literal["torch", "native"] = "torch",
) -> ScriptModule:
    """A copy of `model` with `reset_observers_<m>`, `observe_<m>`, `quantize_<m>` and `quantized_<m>`.

    `example_inputs`, a tuple of arguments or a list of such tuples, are bundled for torch's device-side
    helper. The `"native"` backend rounds weights in its own way, and needs its runtime on the device.
    """
    module = unwrap(model)
    if mode not in ("dynamic", "static"):
        raise QuantizationError(f"mode must be 'dynamic' or 'static', not {mode!r}")
    methods = [method_name] if isinstance(method_name, str) else list(method_name)
    if not methods:
        raise QuantizationError("method_name must name at least one method")
    qconfigs = observer_pairs(_default_qconfigs(wrap(module)) if qconfig_dict is None else qconfig_dict)
    with Backend(backend).in_use() as kernels:
        prepared = core.prepare_on_device(module, qconfigs, methods, MODES[mode], kernels)
    if reason := why_newer_torch_is_needed(module, prepared):
        warnings.warn(reason, stacklevel=2)
    if example_inputs is not None:
        _bundle(
            prepared, methods[0], example_inputs if isinstance(example_inputs, list) else [example_inputs]
        )
    return wrap(prepared)


def _default_qconfigs(model: ScriptModule) -> QConfigDict:
    # 7-bit weights let activations have all 8 bits, on any CPU.
    weight = observer.PerChannelMinMaxObserver.with_args(
        dtype=torch.qint8, qscheme=torch.per_channel_symmetric, quant_min=-64, quant_max=63
    )
    tables = {
        path: qconfig.float_qparams_weight_only_qconfig
        for path, module in model.named_modules()
        if getattr(module, "original_name", "").endswith(("Embedding", "EmbeddingBag"))
        and not list(module.children())
    }
    return {"": qconfig.QConfig(activation=observer.MinMaxObserver, weight=weight), **tables}


def _bundle(prepared: Any, method: str, examples: Iterable[Any]) -> None:
    if prepared._has_method("get_all_bundled_inputs"):
        raise QuantizationError("the module has bundled inputs already: leave out example_inputs")
    signature = Signature(prepared, method, warnings.warn)
    calls = [copied(signature.positional(item)) for item in examples]
    if not calls:
        raise QuantizationError("example_inputs is empty")
    kind = torch._C.ListType(torch._C.TupleType([argument.type for argument in signature.arguments]))
    try:
        prepared._register_attribute("_bundled_inputs", kind, calls)
    except RuntimeError as error:
        raise QuantizationError(f"example_inputs do not fit {signature}: {error}") from None
    wrap(prepared).define("def get_all_bundled_inputs(self):\n    return self._bundled_inputs\n")
