"""The runtime library, which holds our own kernels."""

from __future__ import annotations

import sys
from pathlib import Path

import torch

from jitquant._base.calls import public_methods
from jitquant._base.errors import QuantizationError

KERNEL_PREFIX = "jitquant::"
FORMAT_METHOD = "_jitquant_runtime_format"
_FORMAT_OP = "jitquant::needs_runtime_format_"


def library_path() -> Path:
    return Path(__file__).parents[1] / f"libjitquant_runtime.{'dylib' if sys.platform == 'darwin' else 'so'}"


def load() -> None:
    """Does nothing if the process has a copy of the library already."""
    if not hasattr(torch.ops.jitquant, "isa"):
        torch.ops.load_library(str(library_path()))


def isa() -> str:
    load()
    try:
        return str(torch.ops.jitquant.isa())
    except RuntimeError as error:
        raise QuantizationError(str(error)) from None


def is_needed_by(module: object) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and module._c._has_method(FORMAT_METHOD)


def appends_in_place(module: object) -> bool:
    """Whether some method grows a KV cache in place."""
    methods = public_methods(module._c) if isinstance(module, torch.jit.ScriptModule) else {}
    return any(method.graph.findNode("jitquant::append_cache") for method in methods.values())


def why_op_is_missing(name: str) -> str:
    lack = f"format {name.removeprefix(_FORMAT_OP)}" if name.startswith(_FORMAT_OP) else f"the op {name}"
    return f"needs a newer runtime than this jitquant has, one with {lack}: upgrade jitquant"
