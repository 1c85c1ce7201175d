"""The runtime library, which holds our own kernels."""

from __future__ import annotations

import sys
from pathlib import Path

import torch

from jitquant._base.errors import QuantizationError

KERNEL_PREFIX = "jitquant::"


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
