"""Matrix products get one form, and what need not run at each call does not. On both backends."""

import pytest
import torch
from support import assert_close, batches, fc, kinds, module, reloaded, rows, run
from torch import nn

from pipeline.tools import compiled, precisions, tensor_bytes, tracks, tuned

pytestmark = [
    pytest.mark.usefixtures("untimed", "toy_layers_as_large"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning"),
    pytest.mark.parametrize("backend", ["torch", "native"]),
]


def quantized(model, inputs, backend, others=()):
    return tracks(model, tuned(model, inputs, backend=backend), [*inputs, *others], 25)


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("bhid,bhjd->bhij", (2, 3, 5, 8), (2, 3, 7, 8)),
        ("b i h d, b j h d -> b h j i", (2, 5, 3, 8), (1, 7, 3, 8)),
        ("bhld,lrd->bhlr", (2, 3, 5, 8), (5, 7, 8)),
        ("...id,...jd->...ji", (2, 3, 5, 8), (3, 7, 8)),
        ("bd,bjkd->bkj", (2, 8), (2, 3, 5, 8)),
        ("ji,ki", (5, 8), (3, 8)),
        ("bjd,bjk->bdk", (2, 5, 8), (2, 1, 3)),  # a summed dimension broadcasts too
        ("bjd,bjk->bdk", (2, 1, 8), (2, 5, 3)),
    ],
)
def test_einsum_becomes_matmul(backend, equation, left, right):
    model = compiled(f"return torch.einsum('{equation}', [self.a(x), y])", "x, y")
    inputs = [(torch.randn(left), torch.randn(right)) for _ in range(3)]
    result = quantized(model, inputs, backend)
    assert "aten::einsum" not in kinds(result)
    assert result(*inputs[0]).is_contiguous() or not model(*inputs[0]).is_contiguous()


@pytest.mark.parametrize("equation", ["ii,ij->ij", "ij,jk->i", "ij,ij->ij", "i...,ij->j...", "ij,ij->"])
def test_other_einsums_keep_their_meaning(backend, equation):
    model = compiled(f"return torch.einsum('{equation}', [self.a(x), self.a(x).abs()])")
    quantized(model, batches(8, 8), backend)


@pytest.mark.parametrize(
    ("call", "shape"), [("'btd,dhk->bhtk', [x, self.w]", (8, 2, 4)), ("'od,...d->...o', [self.w, x]", (6, 8))]
)
def test_einsum_with_a_weight_is_a_layer(backend, call, shape):
    model = compiled(
        f"return torch.einsum({call}), F.linear(x, self.v)", w=torch.randn(shape), v=torch.randn(8, 8)
    )
    found = precisions(quantized(model, batches(2, 5, 8), backend))
    assert list(found) == [":linear#2", ":linear"]  # the older kind of layer keeps its name
    assert "float" not in found.values()


@pytest.mark.parametrize(("start", "beta"), [("x[:, :, :1]", 0.5), ("x[:, :, :1] * torch.nan", 0)])
def test_baddbmm(backend, start, beta):
    model = compiled(f"return torch.baddbmm({start}, self.a(x), x.mT, beta={beta}, alpha=0.3)")
    assert "aten::baddbmm" not in kinds(quantized(model, batches(2, 5, 8), backend))


def test_traced_sizes_are_ints(backend):
    def forward(self, x):
        length = x.size(0)
        padded = nn.functional.pad(self.a(x), [0, 0, 0, (3 - length % 3) % 3])
        return padded.view((length + 2) // 3, -1)[: length - 9], torch.arange(length) + 0

    result = quantized(torch.jit.trace(module(forward), rows()[0]), rows(), backend, batches(7, 8))
    assert not {"prim::NumToTensor", "aten::ScalarImplicit", "aten::floor_divide", "aten::rsub"} & set(
        kinds(result)
    )


def test_indices_that_layers_share_are_computed_once(backend):
    step = "x = self.a(x).index_select(0, (torch.arange(x.size(-2)) + 0).roll([1]))\n"
    model = compiled(f"x = x.view(-1, 8)\nn = x.size(0)\n{step.replace('x.size(-2)', 'n') * 3}return x")
    found = kinds(quantized(model, rows(), backend, batches(5, 8)))
    assert (found["aten::arange"], found["aten::roll"], found["aten::add"]) == (1, 1, 0)


def test_results_do_not_come_to_share_memory(backend):
    model = compiled("return self.a(x), torch.arange(x.size(0)), torch.arange(x.size(0)) + 0")
    _, first, second = quantized(model, rows(), backend)(*rows()[0])
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize(("width", "folds"), [(512, True), (16, False)])
def test_a_gathered_table_is_stored_if_that_adds_little_to_the_file(backend, width, folds):
    table, index = torch.randn(9, 32), torch.randint(9, (100,))
    model = compiled(
        "return self.a(x)[:, :1, None] + self.t[self.i]", a=nn.Linear(width, width), t=table, i=index
    )
    result = quantized(model, batches(2, width), backend)
    assert ("aten::index" not in kinds(result)) == folds
    assert folds or tensor_bytes(result) < 100 * 32 * 4


def test_views_that_cancel_are_removed(backend):
    body = "y = self.a(x.view(2, -1, 8)).transpose(1, 2).permute(0, 2, 1).to(torch.float32)\nreturn self.b(y)"
    assert not {"aten::transpose", "aten::permute", "aten::to"} & set(
        kinds(quantized(compiled(body), rows(), backend))
    )


@pytest.mark.parametrize(
    "view",
    [
        *(
            "y.squeeze(0)",
            "y.squeeze()",
            "y.unbind(0)[0]",
            "y.sum([0])",
            "y[y[..., 0] > -1e9]",
            "y + x[None]",
        ),
        *("y.chunk(2, 0)[0]", "y.split(1, 0)[0].squeeze(0)", "torch.cat([y, y]).squeeze(0)"),
    ],
)
def test_no_rank_is_assumed(backend, view):
    """Dimension 1 is the last in some calls only."""
    body = f"y = self.a(x.reshape(-1, 8, 8))\nz = self.b({view})\n"
    model = compiled(body + "return z.softmax(1), z.transpose(1, -1) * self.c", c=torch.rand(8) + 0.5)
    quantized(model, batches(1, 8, 8), backend, batches(8, 8, 8))


@pytest.mark.parametrize("tail", ["", ".view(2, -1)", ".relu()"])
@torch.no_grad()
def test_multihead_attention_is_contiguous_as_in_float(backend, tail):
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    model = compiled(f"return self.m(x, x, x, need_weights=False)[0]{tail}, self.a(x)", m=attention, a=fc())
    inputs = batches(2, 9, 8)
    result = reloaded(tuned(model, inputs, backend=backend))
    assert model(*inputs[0])[0].is_contiguous()
    assert result(*inputs[0])[0].is_contiguous()
    assert_close(run(model, inputs), run(result, inputs), 20)
