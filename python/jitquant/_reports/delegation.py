"""How much of an ExecuTorch file runs in XNNPACK."""

from __future__ import annotations

from dataclasses import dataclass

from jitquant._reports import text


@dataclass(frozen=True)
class Delegation:
    """Ops are counted without quantize, dequantize and arithmetic on sizes."""

    delegates: int  # the subgraphs that XNNPACK runs
    share: float  # of the ops, from 0 to 1
    not_delegated: dict[str, int]  # the ops on ExecuTorch's portable kernels, the most frequent first

    def __str__(self) -> str:
        delegates = f"{self.delegates} delegate{'s' * (self.delegates != 1)}"
        rest = (
            text.some([f"{count} {op}" for op, count in self.not_delegated.items()], 6)
            if self.not_delegated
            else ""
        )
        return f"XNNPACK runs {text.percent(self.share)} of the ops, in {delegates}." + (
            rest and f" On the slower portable kernels: {rest}."
        )
