"""Reads and edits PT2E annotations as one spec a site."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    FixedQParamsQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    QuantizationSpecBase,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from jitquant._base.errors import QuantizationError
from jitquant.fx._aten import ops
from jitquant.fx._aten.control_flow import model_and_bodies
from jitquant.fx._aten.nodes import op_name, scalars
from jitquant.fx._pt2e.flow import Site
from jitquant.fx._pt2e.hazards import Kind, find_unsafe_sites

Specs = dict[Site, QuantizationSpecBase]

# Backends limit how small a scale may be; a smaller constant stays in float.
_USUAL_MIN_SCALE = 2.0**-12


def annotation_of(node: Node) -> QuantizationAnnotation | None:
    return node.meta.get(Q_ANNOTATION_KEY)


def annotate(
    node: Node, inputs: dict[Node, QuantizationSpecBase | None], output: QuantizationSpecBase | None
) -> None:
    given = {source: spec for source, spec in inputs.items() if spec is not None}
    node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(given, output, _annotated=True)


def specs_of(nodes: Iterable[Node]) -> Specs:
    """In the order in which torchao creates observers."""
    specs: Specs = {}
    for node in nodes:
        if annotation := annotation_of(node):
            specs.update({(source, node): spec for source, spec in annotation.input_qspec_map.items()})
            specs[node] = annotation.output_qspec
    return {site: spec for site, spec in specs.items() if spec is not None}


def root_of(site: Site, specs: Specs) -> Site:
    """The site whose qparams `site` uses."""
    seen = {site}
    while isinstance(spec := specs.get(site), SharedQuantizationSpec):
        site = spec.edge_or_node
        if site in seen:
            raise QuantizationError(f"the quantizer's shared specs form a cycle at {site}")
        seen.add(site)
    return site


def quant_range(spec: QuantizationSpec | FixedQParamsQuantizationSpec) -> tuple[int, int]:
    limits = torch.iinfo(spec.dtype)
    return (
        limits.min if spec.quant_min is None else spec.quant_min,
        limits.max if spec.quant_max is None else spec.quant_max,
    )


def remove_unsafe_annotations(
    model: GraphModule, keep: Collection[Node] = (), min_scale: float = 0.0
) -> None:
    """Takes the specs off every hazardous site, except on the nodes in `keep`."""
    unsafe = find_unsafe_sites(model)
    for module in model_and_bodies(model):
        specs = specs_of(module.graph.nodes)
        removed = {site for site in specs if site in unsafe and _node_of(site) not in keep}
        exact = {
            site: spec
            for site in removed
            if isinstance(site, Node)
            and unsafe[site] is Kind.CONSTANT
            and (spec := _exact_spec(site, specs.get(root_of(site, specs))))
            and spec.scale >= max(min_scale, _USUAL_MIN_SCALE)
        }
        _remove(removed, specs)
        for node, spec in exact.items():
            annotate(node, {}, spec)


def _remove(removed: set[Site], specs: Specs) -> None:
    groups: dict[Site, list[Site]] = defaultdict(list)
    for site in specs:
        groups[root_of(site, specs)].append(site)
    for root, members in groups.items():
        spec = specs.get(root)
        if isinstance(spec, DerivedQuantizationSpec) and not removed.isdisjoint(spec.derived_from):
            removed.update(members)
    for root, members in groups.items():
        if root in specs and not removed.isdisjoint(members):
            # What shared qparams through a removed site still shares them.
            left = [site for site in members if site not in removed]
            for site in left:
                _set(site, specs[root] if site == left[0] else SharedQuantizationSpec(left[0]))
    for site in removed:
        _set(site, None)
    for node in {_node_of(site) for site in removed}:
        if not specs_of([node]):
            del node.meta[Q_ANNOTATION_KEY]


def _exact_spec(node: Node, spec: QuantizationSpecBase | None) -> FixedQParamsQuantizationSpec | None:
    """Qparams under which a factory's value is one step from the zero point, and so is not rounded."""
    name = op_name(node)
    if name not in ops.CONSTANT_FACTORY or not isinstance(
        spec, QuantizationSpec | FixedQParamsQuantizationSpec
    ):
        return None
    value = {"zeros": 0.0, "zero": 0.0, "ones": 1.0}.get(name, next(iter(scalars(node).values()), None))
    if value is None or spec.is_dynamic or spec.dtype.is_floating_point:
        return None
    low, high = quant_range(spec)
    scale = float(torch.tensor(abs(value) or 1.0, dtype=torch.float32))
    return FixedQParamsQuantizationSpec(spec.dtype, scale, (low + high + 1) // 2, low, high, spec.qscheme)


def _node_of(site: Site) -> Node:
    return site if isinstance(site, Node) else site[1]


def _set(site: Site, spec: QuantizationSpecBase | None) -> None:
    # A quantizer may have given several nodes the same annotation object.
    meta = _node_of(site).meta
    annotation = meta[Q_ANNOTATION_KEY]
    if isinstance(site, Node):
        meta[Q_ANNOTATION_KEY] = dataclasses.replace(annotation, output_qspec=spec)
        return
    inputs = annotation.input_qspec_map | {site[0]: spec}
    if spec is None:
        del inputs[site[0]]
    meta[Q_ANNOTATION_KEY] = dataclasses.replace(annotation, input_qspec_map=inputs)
