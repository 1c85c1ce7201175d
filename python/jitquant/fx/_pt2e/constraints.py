"""What a backend demands of qparams, and the check that a spec meets it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node
from torchao.quantization.pt2e.quantizer import (
    FixedQParamsQuantizationSpec,
    QuantizationSpec,
    QuantizationSpecBase,
)

from jitquant._base.errors import QuantizationError
from jitquant.fx._aten.nodes import op_name
from jitquant.fx._pt2e.annotations import quant_range


def is_symmetric(spec: QuantizationSpecBase | None) -> bool:
    return getattr(spec, "qscheme", None) in (torch.per_tensor_symmetric, torch.per_channel_symmetric)


@dataclass(frozen=True)
class Constraints:
    quant_range: Mapping[torch.dtype, tuple[int, int]]
    min_scale: float | None
    fixed_qparams: Mapping[str, tuple[float, int]]

    def fixes(self, node: Node) -> bool:
        return op_name(node) in self.fixed_qparams

    def output_spec(self, node: Node, usual: QuantizationSpec | None) -> QuantizationSpecBase | None:
        return self.fixed_spec(op_name(node), usual) if usual is not None and self.fixes(node) else usual

    def fixed_spec(self, op: str, usual: QuantizationSpec) -> FixedQParamsQuantizationSpec:
        scale, zero_point = self.fixed_qparams[op]
        return FixedQParamsQuantizationSpec(
            usual.dtype, scale, zero_point, *quant_range(usual), usual.qscheme or torch.per_tensor_affine
        )

    def check(self, spec: QuantizationSpecBase | None, subject: str) -> None:
        """Raises an error that names `subject` and the constraint it breaks."""
        if (
            not isinstance(spec, QuantizationSpec | FixedQParamsQuantizationSpec)
            or spec.dtype.is_floating_point
        ):
            return
        low, high = quant_range(spec)
        allowed = self.quant_range.get(spec.dtype, (low, high))
        if low < allowed[0] or high > allowed[1]:
            raise QuantizationError(
                f"{subject} breaks quant_range: {(low, high)} is not within {tuple(allowed)}"
            )
        # Observers keep their least scale in float32.
        if self.min_scale is not None and (least := _least_scale(spec)) < self.min_scale * (1 - 2**-23):
            raise QuantizationError(
                f"{subject} breaks min_scale: its scale can be {least:g}, below {self.min_scale:g}"
            )

    def check_fixed_qparams_fit(self, usual: QuantizationSpec | None) -> None:
        for op, (_, zero_point) in self.fixed_qparams.items():
            problem = f"config.output_activation breaks fixed_qparams['{op}']"
            if usual is None or usual.dtype.is_floating_point:
                raise QuantizationError(f"{problem}: it does not quantize outputs")
            low, high = quant_range(usual)
            if not low <= zero_point <= high:
                raise QuantizationError(f"{problem}: zero point {zero_point} is outside {(low, high)}")
            if is_symmetric(usual) and zero_point != (low + high + 1) // 2:
                raise QuantizationError(f"{problem}: it is symmetric, and the zero point is {zero_point}")
            self.check(self.fixed_spec(op, usual), f"fixed_qparams['{op}']")

    def check_output(self, node: Node, spec: QuantizationSpecBase | None) -> None:
        if not self.fixes(node):
            return
        wanted = tuple(self.fixed_qparams[op_name(node)])
        if not isinstance(spec, FixedQParamsQuantizationSpec) or (spec.scale, spec.zero_point) != wanted:
            raise QuantizationError(f"node '{node.name}' breaks fixed_qparams: its output must use {wanted}")


def _least_scale(spec: QuantizationSpec | FixedQParamsQuantizationSpec) -> float:
    if isinstance(spec, FixedQParamsQuantizationSpec):
        return float(spec.scale)
    low, high = quant_range(spec)
    options = {"dtype": spec.dtype, "quant_min": low, "quant_max": high, "is_dynamic": spec.is_dynamic}
    observer = spec.observer_or_fake_quant_ctr(**options)
    observer = getattr(observer, "activation_post_process", observer)  # A fake quantize wraps one.
    return float(getattr(observer, "eps", None) or 0.0)
