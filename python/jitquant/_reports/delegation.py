"""How much of an ExecuTorch file runs in XNNPACK, and what the file takes."""

from __future__ import annotations

from dataclasses import dataclass

from jitquant._reports import text


@dataclass(frozen=True)
class Delegation:
    """Ops are counted without quantize, dequantize and arithmetic on sizes."""

    delegates: int  # the subgraphs that XNNPACK runs
    share: float  # of the ops, from 0 to 1
    not_delegated: dict[str, int]  # the ops on ExecuTorch's portable kernels, the most frequent first
    inputs: list[str]  # the sizes that the file takes, such as "ids: int64[1, 1..128]"

    def __str__(self) -> str:
        delegates = f"{self.delegates} delegate{'s' * (self.delegates != 1)}"
        sentences = [f"XNNPACK runs {text.percent(self.share)} of the ops, in {delegates}."]
        if counts := [f"{count} {op}" for op, count in self.not_delegated.items()]:
            sentences.append(f"On the slower portable kernels: {text.some(counts, 6)}.")
        if self.inputs:
            sentences.append(f"The file takes {'; '.join(self.inputs)}.")
        return " ".join(sentences)
