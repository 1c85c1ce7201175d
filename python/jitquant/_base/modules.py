"""Between torch's Python wrappers and the C++ modules inside them."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch.jit import ScriptModule
from torch.jit._recursive import wrap_cpp_module
from torch.jit._script import RecursiveScriptModule

from jitquant._base.errors import QuantizationError

# The values of torch's QuantType, and of the core's Mode.
MODES = {"dynamic": 0, "static": 1, "auto": 2}


def unwrap(model: object) -> torch._C.ScriptModule:
    if isinstance(model, torch._C.ScriptModule):
        return model
    if isinstance(model, ScriptModule):
        return cast(torch._C.ScriptModule, model._c)
    advice = (
        ": make one with torch.jit.script or torch.jit.trace" if isinstance(model, torch.nn.Module) else ""
    )
    raise QuantizationError(f"expected a script module (TorchScript), not {type(model).__name__}{advice}")


def wrap(module: torch._C.ScriptModule) -> ScriptModule:
    return cast(ScriptModule, wrap_cpp_module(module))


def wrap_for_calibration(prepared: torch._C.ScriptModule) -> ScriptModule:
    """Leaves the probes unwrapped: there can be thousands, and no one looks at them."""

    def fill(wrapper: Any) -> None:
        module: Any = prepared
        for name, child in torch._C.ModuleDict(prepared).items():
            if name != "_jitquant":
                setattr(wrapper, name, wrap_for_calibration(child))
        wrapper._concrete_type = torch._C.ConcreteModuleType.from_jit_type(module._type())
        wrapper._forward_pre_hooks.update(enumerate(module._get_forward_pre_hooks()))
        wrapper._forward_hooks.update(enumerate(module._get_forward_hooks()))

    return cast(ScriptModule, RecursiveScriptModule._construct(prepared, fill))


def rewrap(model: ScriptModule, module: torch._C.ScriptModule) -> ScriptModule:
    """Makes `model` a wrapper of `module`."""
    inner = vars(model).get("_actual_script_module", model)
    # A wrapper keeps each method that it has looked up.
    for wrapper in (model, inner):
        for name, value in list(vars(wrapper).items()):
            if isinstance(value, torch._C.ScriptMethod):
                del vars(wrapper)[name]
    fresh = wrap(module)
    vars(inner).update(vars(fresh))
    return model
