"""Embedding bags under placeholder observers: like torch where it sums, and right in every other mode."""

import pytest
import torch
from support import bag_inputs, bag_qconfig, fc, kernels, kinds, with_each
from torch import nn
from torch.ao import quantization as aq

from passes.harness import (
    CAPTURES,
    OURS,
    assert_like_torch,
    assert_right,
    capture,
    convert,
    net,
    prepare,
)

FLOORS = {"embedding_bag_byte": 35, "embedding_bag_4bit": 17}
both_captures = pytest.mark.parametrize("how", CAPTURES)
both_widths = pytest.mark.parametrize("op", FLOORS)


def bag(how, inputs, dim=16, **options):
    arguments = ", ".join(["ids", "offsets", "weights"][: len(inputs[0])])
    model = net(f"return self.bag({arguments})", arguments, bag=nn.EmbeddingBag(10, dim, **options))
    return capture(model, how, inputs)


SUMS = {
    "plain": (bag_inputs, {}),
    "last_offset": (lambda: bag_inputs((0, 4, 12)), {"include_last_offset": True}),
    "empty_bag": (lambda: bag_inputs((0, 4, 4)), {}),
    "int32": (lambda: bag_inputs(dtype=torch.int32), {}),
    "weighted": (lambda: with_each(bag_inputs(), torch.randn(12)), {}),
}


@both_captures
@both_widths
@pytest.mark.parametrize("name", SUMS)
def test_sum(how, op, name):
    make_inputs, options = SUMS[name]
    inputs = make_inputs()
    model = bag(how, inputs, mode="sum", **options)
    assert_like_torch(model, inputs, {f"{op}_rowwise_offsets": 1}, bag_qconfig(op), min_sqnr=FLOORS[op])


@both_captures
def test_both_widths_and_a_static_layer_in_one_model(how):
    tables = {name: nn.EmbeddingBag(10, 8, mode="sum") for name in ("p", "q")}
    body = "return self.head(self.p(ids, offsets) - self.q(ids.flip(0), offsets.clone()))"
    model = net(body, "ids, offsets", head=fc(), **tables)
    qconfig = {"p": bag_qconfig(), "q": bag_qconfig("embedding_bag_4bit"), "head": aq.default_qconfig}
    expected = {"linear": 1, **{f"{op}_rowwise_offsets": 1 for op in FLOORS}}
    inputs = bag_inputs()
    assert_like_torch(capture(model, how, inputs), inputs, expected, qconfig, min_sqnr=15)


@both_captures
@both_widths
def test_debug_graph_packs_the_table_in_place_of_the_float_op(how, op):
    inputs = bag_inputs()
    prepared = prepare(bag(how, inputs, mode="sum"), inputs, bag_qconfig(op))
    found = kinds(convert(OURS, prepared, debug=True))
    assert found[f"quantized::{op}_prepack"] == found[f"quantized::{op}_rowwise_offsets"] == 1
    assert found["aten::embedding_bag"] == found["aten::quantize_per_tensor"] == 0


@both_captures
@both_widths
@pytest.mark.parametrize("name", ["plain", "last_offset", "empty_bag", "int32"])
def test_mean(how, op, name):
    make_inputs, options = SUMS[name]
    inputs = make_inputs()
    assert_right(
        bag(how, inputs, mode="mean", **options), inputs, {op: 1}, bag_qconfig(op), min_sqnr=FLOORS[op]
    )


@both_captures
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_one_bag_a_row(how, mode):
    inputs = [(torch.randint(10, (3, 4)),)]
    assert_right(bag(how, inputs, mode=mode), inputs, {"embedding_bag_byte": 1}, bag_qconfig(), min_sqnr=35)


@both_captures
def test_max_stays_in_float(how):
    inputs = bag_inputs()
    assert not kernels(assert_right(bag(how, inputs, mode="max"), inputs, {}, bag_qconfig(), min_sqnr=100))


@both_captures
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_padding_idx(how, mode):
    inputs = [(torch.arange(12) % 5, torch.tensor([0, 4, 9]))]
    model = bag(how, inputs, mode=mode, padding_idx=3, _weight=torch.randn(10, 16))
    assert_right(model, inputs, {}, bag_qconfig(), min_sqnr=35)


def test_odd_width_in_four_bits():
    inputs = bag_inputs()
    assert_right(
        bag("scripted", inputs, 15, mode="sum"), inputs, {}, bag_qconfig("embedding_bag_4bit"), min_sqnr=17
    )


LOOKUP = "F.embedding_bag({}, table, offsets, mode='sum')"
TABLE_USES = {
    "read_afterwards": (f"return [{LOOKUP.format('ids')}, table.sin()]", 1),
    "looked_up_twice": (f"return [{LOOKUP.format('ids')}, {LOOKUP.format('ids.flip(0)')}]", 2),
    "indices_computed_later": (f"return {LOOKUP.format('ids.flip(0)')}", 1),
}


@both_captures
@pytest.mark.parametrize("name", TABLE_USES)
def test_other_uses_of_the_table(how, name):
    line, lookups = TABLE_USES[name]
    inputs = bag_inputs()
    model = net(f"table = self.table\n{line}", "ids, offsets", table=nn.Parameter(torch.randn(10, 16)))
    assert_right(
        capture(model, how, inputs), inputs, {"embedding_bag_byte": lookups}, bag_qconfig(), min_sqnr=35
    )
