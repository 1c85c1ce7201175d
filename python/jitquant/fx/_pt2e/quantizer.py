"""The default quantizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import HistogramObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e import quantizer as pt2e

from jitquant._base.errors import QuantizationError
from jitquant.fx._aten.control_flow import IS_BODY, model_and_bodies
from jitquant.fx._pt2e.annotations import remove_unsafe_annotations, root_of, specs_of
from jitquant.fx._pt2e.annotator import Annotator
from jitquant.fx._pt2e.constraints import Constraints
from jitquant.fx._pt2e.skip import Selector, Skip
from jitquant.fx._pt2e.table import RULES
from jitquant.fx._pt2e.unfilled import zero_empties_that_get_filled


class Quantizer(pt2e.Quantizer):  # type: ignore[misc]
    """A backend-neutral PT2E quantizer.

    Args:
        config: torchao's specs for inputs, outputs, weights and biases. By default activations are affine
            int8, weights are symmetric int8 per channel, and biases stay in float.
        skip: What stays in float: module names, module types, and predicates on an `fx.Node`.
        quant_range: The widest range that the backend takes for a dtype, like `{torch.int8: (-127, 127)}`.
        min_scale: The least scale that the backend takes.
        fixed_qparams: The scale and zero point that the backend demands for an op's output, like
            `{"sigmoid": (1 / 256, -128)}`.

    Raises:
        QuantizationError: `config` breaks one of the backend's constraints.
    """

    def __init__(
        self,
        config: pt2e.QuantizationConfig | None = None,
        *,
        skip: Selector | Iterable[Selector] = (),
        quant_range: Mapping[torch.dtype, tuple[int, int]] | None = None,
        min_scale: float | None = None,
        fixed_qparams: Mapping[str, tuple[float, int]] | None = None,
    ) -> None:
        super().__init__()
        if config is not None and not isinstance(config, pt2e.QuantizationConfig):
            raise TypeError(f"config must be torchao's QuantizationConfig, not {type(config).__name__}")
        if quant_range is not None and not (
            isinstance(quant_range, Mapping) and all(isinstance(key, torch.dtype) for key in quant_range)
        ):
            raise TypeError("quant_range must map dtypes to ranges, like {torch.int8: (-127, 127)}")
        for op, (scale, _) in (fixed_qparams or {}).items():
            if op not in RULES:
                raise QuantizationError(
                    f"fixed_qparams takes the names of quantized ops, like 'tanh', not {op!r}"
                )
            if not scale > 0:
                raise QuantizationError(f"fixed_qparams['{op}'] needs a positive scale, not {scale}")
        self._config = config or _default_config()
        self._skip = Skip(skip)
        self._constraints = Constraints(dict(quant_range or {}), min_scale, dict(fixed_qparams or {}))
        for role in ("input_activation", "output_activation", "weight", "bias"):
            self._constraints.check(getattr(self._config, role), f"config.{role}")
        self._constraints.check_fixed_qparams_fit(self._config.output_activation)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        if not model.meta.get(IS_BODY):
            zero_empties_that_get_filled(model)
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        # Hazards cross into and out of bodies, so these are annotated with the model around them.
        if model.meta.get(IS_BODY):
            return model
        self._skip.report_unmatched(model)
        modules = list(model_and_bodies(model))
        annotated_before = {node for module in modules for node in module.graph.nodes if specs_of([node])}
        for module in modules:
            module.meta[IS_BODY] = module is not model
            Annotator(module, self._config, self._constraints, self._skip).run()
        remove_unsafe_annotations(model, annotated_before, self._constraints.min_scale or 0.0)
        return model

    def validate(self, model: GraphModule) -> None:
        """Holds every annotation to the constraints, also those that another quantizer made."""
        for module in model_and_bodies(model):
            specs = specs_of(module.graph.nodes)
            for site, spec in specs.items():
                if isinstance(site, Node):
                    self._constraints.check(spec, f"the output of node '{site.name}'")
                    self._constraints.check_output(site, specs.get(root_of(site, specs)))
                else:
                    self._constraints.check(spec, f"input '{site[0].name}' of node '{site[1].name}'")


def _default_config() -> pt2e.QuantizationConfig:
    activation = pt2e.QuantizationSpec(torch.int8, HistogramObserver, -128, 127, torch.per_tensor_affine)
    weight = pt2e.QuantizationSpec(
        torch.int8, PerChannelMinMaxObserver, -127, 127, torch.per_channel_symmetric, ch_axis=0
    )
    return pt2e.QuantizationConfig(activation, activation, weight, None)
