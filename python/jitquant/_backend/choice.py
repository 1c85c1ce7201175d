"""Which kernels a result is made for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from jitquant._backend import native, torch
from jitquant._base.errors import QuantizationError
from jitquant._base.extension import core

KERNEL_PREFIXES = (*torch.KERNEL_PREFIXES, native.KERNEL_PREFIX)


@dataclass(frozen=True)
class Backend:
    name: str = "torch"
    engine: str | None = None
    weight_bits: int = 8
    cache_in_place: bool = False

    def __post_init__(self) -> None:
        if self.name not in ("torch", "native", "xnnpack"):
            raise QuantizationError(
                f"backend must be 'torch' or 'native', or 'xnnpack' for ExecuTorch, not {self.name!r}"
            )
        if self.weight_bits not in (4, 8):
            raise QuantizationError(f"weight_bits must be 8 or 4, not {self.weight_bits!r}")
        if self.is_native and self.engine is not None:
            raise QuantizationError(
                "an engine picks among torch's kernels, and the native backend uses none of them"
            )
        if not self.is_native and self.weight_bits == 4:
            raise QuantizationError(
                "4-bit weights need backend='native' (--backend native): torch has no such kernel "
                "for float32 that is fast and saves"
            )
        if not isinstance(self.cache_in_place, bool):
            raise QuantizationError(f"cache_in_place must be True or False, not {self.cache_in_place!r}")
        if not self.is_native and self.cache_in_place:
            raise QuantizationError(
                "cache_in_place needs backend='native' (--backend native): torch has no op that appends "
                "to a KV cache in place"
            )

    @property
    def is_native(self) -> bool:
        return self.name == "native"

    @contextmanager
    def in_use(self) -> Iterator[core.Backend]:
        if self.is_native:
            native.isa()  # which loads the runtime, and checks JITQUANT_ISA
        with torch.using_engine(self.engine):
            if self.is_native:
                yield core.NativeBackend(int(self.weight_bits), self.cache_in_place)
            else:
                yield core.XnnpackBackend() if self.name == "xnnpack" else core.TorchBackend()
