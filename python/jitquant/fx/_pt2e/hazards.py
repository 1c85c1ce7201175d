"""Decides where in a model no observer may go, and why."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum

from torch.fx import GraphModule, Node

from jitquant.fx._aten import ops
from jitquant.fx._aten.aliases import viewed_input
from jitquant.fx._aten.nodes import (
    is_float32,
    nodes_in,
    op_name,
    shape_only_inputs,
    value_users,
    written_inputs,
)
from jitquant.fx._aten.torch_private import is_random
from jitquant.fx._pt2e.flow import Flow, Site
from jitquant.fx._pt2e.masks import find_masks
from jitquant.fx._pt2e.unfilled import find_garbage, find_partly_filled


class Kind(Enum):
    WRITE = "an in-place write that other nodes see: Q/DQ would hand them a copy made before it"
    UNINITIALIZED = "an uninitialized tensor: garbage or NaN would reach an observer"
    MASK = "may bring in a mask or another huge value: one int8 range cannot also hold ordinary values"
    DTYPE = "the result is not float32: an observer would fail on it"
    SHAPE_ONLY = "reads only its input's shape: quantizing that input gains nothing"
    CONSTANT = "the result holds exact values: quantizing would round them"
    KEYWORD = "a keyword argument is a node: prepare_pt2e aborts if the op is annotated"
    BATCH_NORM = "prepare_pt2e would fold this into a layer whose output or weight is also used elsewhere"


def find_unsafe_sites(model: GraphModule) -> dict[Site, Kind]:
    """A site with several hazards gets the first one found."""
    flow = Flow(model)
    unsafe: dict[Site, Kind] = {}

    def forbid(sites: Iterable[Site], kind: Kind) -> None:
        for site in sites:
            unsafe.setdefault(site, kind)

    for node in flow.nodes:
        if not is_float32(node):
            forbid(_output_and_uses([node]), Kind.DTYPE)
        if not value_users(node) and not written_inputs(node):
            forbid([node], Kind.SHAPE_ONLY)
        forbid(((source, node) for source in shape_only_inputs(node)), Kind.SHAPE_ONLY)
        positional = nodes_in(node.args)
        forbid(((source, node) for source in nodes_in(node.kwargs) if source not in positional), Kind.KEYWORD)

    for write in flow.writes:
        if write.late_reads or write.is_state:
            views = [(source, alias) for alias in write.aliases if (source := viewed_input(alias))]
            targets = [(target, write.writer) for target in written_inputs(write.writer)]
            forbid([*write.aliases, *views, *targets, *write.late_reads], Kind.WRITE)

    forbid(_output_and_uses(find_garbage(flow) | find_partly_filled(flow)), Kind.UNINITIALIZED)

    masks = find_masks(flow)
    forbid(_output_and_uses(masks.tensors), Kind.MASK)
    forbid(((source, node) for node in masks.tensors for source in node.all_input_nodes), Kind.MASK)
    forbid([*masks.feeds, *(source for source, _ in masks.feeds)], Kind.MASK)

    constants = _find_constants(flow)
    for node in constants:
        # A join rounds the constant with the rest of its result anyway, and needs one set of qparams.
        uses = [user for user in node.users if user in constants or op_name(user) not in ops.JOIN]
        forbid([node, *((node, user) for user in uses)], Kind.CONSTANT)
    return unsafe


def _output_and_uses(nodes: Iterable[Node]) -> list[Site]:
    sites: list[Site] = []
    for node in nodes:
        sites += [node, *((node, user) for user in node.users)]
    return sites


def _find_constants(flow: Flow) -> set[Node]:
    """Filled tensors, and what is computed from them alone."""
    constants: set[Node] = set()
    for node in flow.nodes:
        # The other inputs are conditions and indices.
        sources = [p for p in flow.producers[node] if is_float32(p) or p in constants]
        is_filled = op_name(node) in ops.EXACT and not (op_name(node) == "fill" and sources)
        is_derived = sources and constants.issuperset(sources) and not is_random(node)
        if is_filled or (is_derived and node.op != "output"):
            constants.add(node)
    return constants
