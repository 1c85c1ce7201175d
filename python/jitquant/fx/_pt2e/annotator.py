"""Applies the rules of the default quantizer's table to one graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import (
    QuantizationConfig,
    QuantizationSpecBase,
    SharedQuantizationSpec,
)

from jitquant.fx._aten import ops
from jitquant.fx._aten.control_flow import ControlFlow
from jitquant.fx._aten.nodes import (
    arguments,
    first_input,
    is_float32,
    nodes_in,
    op_name,
    scalars,
    value_inputs,
    value_users,
)
from jitquant.fx._pt2e.annotations import annotate, annotation_of, specs_of
from jitquant.fx._pt2e.constraints import Constraints, is_symmetric
from jitquant.fx._pt2e.fold import find_static, is_transposed
from jitquant.fx._pt2e.masks import HISTOGRAM_LIMIT
from jitquant.fx._pt2e.modules import modules_of
from jitquant.fx._pt2e.table import RULES, Rule


class Annotator:
    def __init__(
        self,
        module: GraphModule,
        config: QuantizationConfig,
        constraints: Constraints,
        is_skipped: Callable[[Node], bool],
    ) -> None:
        self._module = module
        self._config = config
        self._constraints = constraints
        self._is_skipped = is_skipped
        self._static = find_static(module)

    def run(self) -> None:
        apply = {
            Rule.WEIGHTED: self._weighted,
            Rule.OWN: self._own,
            Rule.SHARED: self._shared,
            Rule.NEGATE: self._shared if is_symmetric(self._config.input_activation) else self._own,
            Rule.INHERIT: self._inherit,
            Rule.ITEM: self._item,
            Rule.OUTPUT: self._output,
        }
        activation = self._config.input_activation
        layers_only = activation is None or activation.is_dynamic
        for node in self._module.graph.nodes:
            rule = RULES.get(op_name(node))
            if (layers_only and rule is not Rule.WEIGHTED) or not self._is_open(node):
                continue
            if control := ControlFlow.of(node):
                self._share(node, [n for n in nodes_in(control.operands) if n not in self._static])
            elif self._constraints.fixes(node) and rule is not Rule.WEIGHTED:
                self._own(node)
            # `convert_pt2e` folds what is computed from weights alone.
            elif rule is Rule.OUTPUT or (rule is not None and node not in self._static):
                apply[rule](node)

    def _is_open(self, node: Node) -> bool:
        annotation = annotation_of(node)
        return (
            node.op == "call_function"
            and not (annotation and (annotation._annotated or specs_of([node])))
            and all(abs(scalar) <= HISTOGRAM_LIMIT for scalar in scalars(node).values())
            and not self._is_skipped(node)
        )

    def _output_spec(self, node: Node) -> QuantizationSpecBase | None:
        return self._constraints.output_spec(node, self._config.output_activation)

    def _weighted(self, node: Node) -> None:
        if not is_float32(node):
            return
        given, config = arguments(node), self._config
        weight = config.weight
        if given["weight"] not in self._static:
            weight = config.input_activation
        elif weight is not None and weight.ch_axis is not None and is_transposed(node):
            weight = dataclasses.replace(weight, ch_axis=1 if given["groups"] == 1 else 0)
        inputs = {given["input"]: config.input_activation, given["weight"]: weight}
        if given["bias"] in self._static:
            inputs[given["bias"]] = config.bias(node) if callable(config.bias) else config.bias

        chain = self._fused_chain(node)
        for link in chain:
            annotate(
                link, inputs if link is node else {}, self._output_spec(link) if link is chain[-1] else None
            )

    def _fused_chain(self, layer: Node) -> list[Node]:
        chain = [layer]

        def extend(accepts: Callable[[Node], bool]) -> None:
            users = value_users(chain[-1])
            is_next = len(users) == 1 and first_input(users[0]) is chain[-1] and self._is_open(users[0])
            if is_next and accepts(users[0]) and not self._constraints.fixes(chain[-1]):
                chain.append(users[0])

        if op_name(layer) in ops.CONV:
            extend(lambda node: op_name(node) in ops.BATCH_NORM)
            extend(lambda node: op_name(node) == "getitem")
        # A symmetric range does not end at zero, so it cannot do the activation's clamping.
        if not is_symmetric(self._config.output_activation):
            extend(_clamps_from_zero)
        return chain

    def _own(self, node: Node) -> None:
        if is_float32(node):
            sources = [n for n in value_inputs(node) if is_float32(n) and not self._is_norm_weight(n, node)]
            annotate(node, dict.fromkeys(sources, self._config.input_activation), self._output_spec(node))

    def _is_norm_weight(self, source: Node, user: Node) -> bool:
        """A norm layer may be spelled out in multiplications and additions."""
        modules = modules_of(user)
        return source in self._static and bool(modules) and "Norm" in modules[-1][1].rpartition(".")[2]

    def _shared(self, node: Node) -> None:
        self._share(node, value_inputs(node))

    def _share(self, node: Node, candidates: list[Node]) -> None:
        sources = [source for source in candidates if is_float32(source)]
        if sources:
            shared = SharedQuantizationSpec((sources[0], node))
            inputs = dict.fromkeys(sources, shared) | {sources[0]: self._config.input_activation}
            annotate(node, inputs, shared if is_float32(node) else None)

    def _inherit(self, node: Node) -> None:
        sources = value_inputs(node)
        if sources and sources[0] in specs_of(sources[:1]) and is_float32(sources[0]):
            shared = SharedQuantizationSpec(sources[0])
            annotate(node, {sources[0]: shared}, shared if is_float32(node) else None)
        else:
            self._shared(node)

    def _item(self, node: Node) -> None:
        producer, index = first_input(node), node.args[1]
        if producer is None or not is_float32(node) or not isinstance(index, int):
            return
        specs = specs_of([producer])
        if control := ControlFlow.of(producer):
            edge = (control.carried[index], producer) if index < len(control.carried) else None
            annotate(node, {}, SharedQuantizationSpec(edge) if edge in specs else self._output_spec(node))
        elif producer in specs:
            annotate(node, {}, SharedQuantizationSpec(producer))
        elif specs and RULES.get(op_name(producer)) in (Rule.SHARED, Rule.INHERIT):
            annotate(node, {}, SharedQuantizationSpec(next(iter(specs))))

    def _output(self, node: Node) -> None:
        if is_float32(node):
            annotate(node, {}, self._output_spec(node))


def _clamps_from_zero(node: Node) -> bool:
    name = op_name(node)
    return name in ("relu", "relu6") or (name == "hardtanh" and arguments(node)["min_val"] == 0)
