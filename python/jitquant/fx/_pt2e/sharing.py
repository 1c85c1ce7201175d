"""Settles which sites share an observer.

torchao does this too, but recurses without end where explicit and implicit sharing cross, as when the
same tensors go into several cats.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    QuantizationAnnotation,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from jitquant._base.errors import QuantizationError
from jitquant.fx._pt2e.annotations import Specs, annotation_of, root_of, specs_of
from jitquant.fx._pt2e.flow import Site

_FORMAT = ("dtype", "quant_min", "quant_max", "qscheme", "ch_axis", "is_dynamic", "scale", "zero_point")


@contextmanager
def sharing_made_explicit(module: GraphModule) -> Iterator[None]:
    """Meanwhile, each group's first site has the spec, and every other site points straight at it."""
    originals = {node: annotation for node in module.graph.nodes if (annotation := annotation_of(node))}
    specs = specs_of(originals)
    explicit = {
        site: specs[root_of(site, specs)] if first == site else SharedQuantizationSpec(first)
        for site, first in _first_of_group(specs).items()
    }
    for node, original in originals.items():
        edges = [(source, node) for source in original.input_qspec_map]
        inputs = {edge[0]: explicit[edge] for edge in edges if edge in explicit}
        node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(
            inputs, explicit.get(node), allow_implicit_sharing=False
        )
    try:
        yield
    finally:
        for node, original in originals.items():
            node.meta[Q_ANNOTATION_KEY] = original


def _first_of_group(specs: Specs) -> dict[Site, Site]:
    position = {site: i for i, site in enumerate(specs)}
    earlier = {site: site for site in specs}

    def first(site: Site) -> Site:
        while earlier[site] != site:
            site = earlier[site]
        return site

    def join(*sites: Site) -> None:
        head, tail = sorted(map(first, sites), key=position.__getitem__)
        earlier[tail] = head

    for site in specs:
        if root_of(site, specs) not in specs:
            raise QuantizationError(f"the quantizer shares the qparams of {site} with a site that has none")
    for site in specs:
        join(site, root_of(site, specs))
        if not isinstance(site, Node) and site[1].meta[Q_ANNOTATION_KEY].allow_implicit_sharing:
            # All of these hold the same tensor.
            others: list[Site] = [site[0], *((site[0], user) for user in site[0].users)]
            for other in others:
                if other in specs and _have_one_format(specs, site, other):
                    join(site, other)
    return {site: first(site) for site in specs}


def _have_one_format(specs: Specs, *sites: Site) -> bool:
    a, b = (specs[root_of(site, specs)] for site in sites)
    if isinstance(a, DerivedQuantizationSpec) or isinstance(b, DerivedQuantizationSpec):
        return False
    return all(getattr(a, field, None) == getattr(b, field, None) for field in _FORMAT)
