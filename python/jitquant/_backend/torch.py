"""The engines and kernels of stock torch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch

from jitquant._base.errors import QuantizationError

KERNEL_PREFIXES = ("quantized::", "_quantized::", "onednn::q", "aten::quantized_")
ENGINE_HELP = "x86, fbgemm, onednn or qnnpack (Arm). By default, torch's choice for this machine."


class Engine(str, Enum):
    x86 = "x86"
    fbgemm = "fbgemm"
    onednn = "onednn"
    qnnpack = "qnnpack"


@contextmanager
def using_engine(engine: str | None) -> Iterator[str]:
    """Weights are packed for the engine in force, both when a module is converted and when it is loaded."""
    settings: Any = torch.backends.quantized
    previous = settings.engine
    known = sorted(set(settings.supported_engines) - {"none"})
    if engine is not None and engine not in known:
        raise QuantizationError(f"engine must be one of {', '.join(known)} on this machine, not {engine!r}")
    settings.engine = engine or previous
    try:
        yield settings.engine
    finally:
        settings.engine = previous
