"""Embeddings."""

import torch
import torch.nn.functional as F
from support import bag_inputs, bag_qconfig, chain, script, with_each
from torch import nn
from torch.ao import quantization as aq

from conformance.cases import BAG8, DYNAMIC, LINEAR, bag, case


@case(kernels={BAG8: 1}, min_sqnr=35)
def bag_mean():
    """mode='mean' (the default) averages: the kernel's sum must be divided by the bag size."""
    return bag(mode="mean")


@case(min_sqnr=35)
def bag_max():
    """mode='max' takes the maximum (it may stay in float)."""
    return bag(mode="max")


@case(min_sqnr=35)
def bag_padding_idx():
    """Entries equal to padding_idx are left out of the sum."""
    return bag(padding_idx=3, _weight=torch.randn(10, 16))


@case(kernels={BAG8: 1}, min_sqnr=35)
def bag_2d_input():
    """A 2-D index tensor without offsets is one bag per row."""
    model = chain(nn.EmbeddingBag(10, 16, mode="sum"))
    return model, [(torch.randint(10, (3, 4)),)], {"": bag_qconfig()}


@case(kernels={BAG8: 1}, min_sqnr=35)
def bag_per_sample_weights():
    """per_sample_weights scale the rows."""

    def forward(self, indices, offsets, weights):
        return self.bag(indices, offsets, weights)

    model = script(forward, bag=nn.EmbeddingBag(10, 16, mode="sum"))
    return model, with_each(bag_inputs(), torch.randn(12)), {"": bag_qconfig()}


@case(min_sqnr=17)
def bag_4bit_odd_dim():
    """An odd width cannot be packed in 4 bits as it is: pad it, or keep the table wider."""
    return bag(op="embedding_bag_4bit", dim=15)


@case(kernels={BAG8: 1}, min_sqnr=35)
def bag_late_indices():
    """Indices may be computed after the weight is read."""

    def forward(self, indices, offsets):
        table = self.table
        return F.embedding_bag(indices.flip(0), table, offsets, mode="sum")

    return script(forward, table=nn.Parameter(torch.randn(10, 16))), bag_inputs(), {"": bag_qconfig()}


@case(kernels={BAG8: 2}, min_sqnr=35)
def bag_table_used_twice():
    """Two lookups in one table are both right."""

    def forward(self, indices, offsets):
        other, table = indices.flip(0), self.table
        return F.embedding_bag(indices, table, offsets, mode="sum"), F.embedding_bag(
            other, table, offsets, mode="sum"
        )

    return script(forward, table=nn.Parameter(torch.randn(10, 16))), bag_inputs(), {"": bag_qconfig()}


def bag_then_linear():
    def forward(self, indices, offsets):
        return self.a(self.bag(indices, offsets))

    return script(forward, bag=nn.EmbeddingBag(10, 8, mode="sum")), bag_inputs()


@case(kernels={LINEAR: 1})
def bag_default_qconfig():
    """Under the default qconfig the indices of a bag are not quantized."""
    return bag_then_linear()


@case(mode="dynamic", kernels={DYNAMIC: 1})
def bag_default_dynamic_qconfig():
    """A bag does not stop dynamic quantization of the layer after it."""
    return bag_then_linear()


@case(kernels={BAG8: 1, LINEAR: 1})
def bag_and_static_linear():
    """A quantized bag can feed a statically quantized layer."""
    return *bag_then_linear(), {"": aq.default_qconfig, "bag": bag_qconfig()}


@case(kernels={LINEAR: 1})
def embedding_tied_to_head():
    """An Embedding tied to the output layer keeps working."""
    table, head = nn.Embedding(10, 8), nn.Linear(8, 10)
    head.weight = table.weight
    return chain(table, head), [(torch.randint(10, (4, 6)),)]


@case(kernels={"quantized::embedding": 1}, min_sqnr=35)
def embedding_weight_only():
    """The weight-only qconfig quantizes an Embedding, as it does in eager mode."""
    return (
        chain(nn.Embedding(10, 16)),
        [(torch.randint(10, (12,)),)],
        {"": aq.float_qparams_weight_only_qconfig},
    )
