"""The runtime's ops, called directly and compared with torch's."""

import itertools
import math
import struct

import pytest
import torch
import torch.nn.functional as F

import jitquant.runtime  # noqa: F401

ops = torch.ops.jitquant

LEAVES = ["operand", "channel", "scalar"]
FUNCTIONS = {
    "neg": torch.neg, "abs": torch.abs, "sign": torch.sign, "floor": torch.floor, "ceil": torch.ceil,
    "round": torch.round, "trunc": torch.trunc, "sqrt": torch.sqrt, "exp": torch.exp, "expm1": torch.expm1,
    "log": torch.log, "log1p": torch.log1p, "sin": torch.sin, "cos": torch.cos, "tanh": torch.tanh,
    "erf": torch.erf, "sigmoid": torch.sigmoid, "silu": F.silu, "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}  # fmt: skip
OPERATIONS = {
    "add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div, "minimum": torch.minimum,
    "maximum": torch.maximum, "pow": torch.pow, "prelu": lambda x, y: torch.where(x < 0, x * y, x),
    "lt": torch.lt, "le": torch.le, "eq": torch.eq, "ne": torch.ne,
}  # fmt: skip
OPCODES = [*LEAVES, *FUNCTIONS, *OPERATIONS, "where"]


def program(*instructions):
    return [
        OPCODES.index(name) | sum(x << 8 * i for i, x in enumerate(rest, 1)) for name, *rest in instructions
    ]


def scalar(value):
    return "scalar", struct.unpack("I", struct.pack("f", value))[0]


def pointwise(instructions, *operands, contiguous=False):
    return ops.pointwise(*operands, *[None] * (6 - len(operands)), program(*instructions), contiguous)


def epilogue(grid=None, planar=True, steps=(), constants=None, operand=(None, None), place=(None, 0, 0)):
    return 0, 0.0, 0.0, 0, None, None, grid, planar, program(*steps), constants, *operand, None, None, *place


def grid_of(channels):
    return torch.stack([torch.rand(channels) * 0.02 + 0.03, torch.randint(100, 150, (channels,)).float()])


def dequantized(q, grid):
    scales, zeros = grid.reshape(2, -1, *[1] * (q.dim() - 2))
    return (q - zeros) * scales


def scrambled(*sizes):
    """Random values whose dimensions lie in memory in a random order, at times with gaps."""
    order = torch.randperm(len(sizes)).tolist()
    whole = torch.randn([sizes[dim] + int(torch.randint(4, ())) // 3 for dim in order])
    return whole.permute([order.index(dim) for dim in range(len(sizes))])[tuple(map(slice, sizes))]


def any_sizes(rank):
    return [[1, 2, 3, 5, 17, 40][i] for i in torch.randint(6 if rank < 4 else 5, (rank,))]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def wide_values():
    magnitudes = torch.cat([10 ** torch.linspace(-30, 30, 2001), torch.linspace(0, 100, 4001)])
    return torch.cat(
        [magnitudes, -magnitudes, torch.tensor([math.inf, -math.inf, math.nan, 4194304.5, 1e-41])]
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_a_program(name):
    x = wide_values()
    is_activation = name in ("silu", "gelu", "gelu_tanh")
    x = x[x.abs() < 1e3] if is_activation else x
    atol = 2e-4 if is_activation else 2e-7 if name in ("sin", "cos") else 3e-38
    got = pointwise([("operand", 0), (name, 0)], x)
    want = FUNCTIONS[name](x.double()).float()
    torch.testing.assert_close(got, want, rtol=2e-4 if is_activation else 2e-6, atol=atol, equal_nan=True)


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_of_a_program(name):
    x = torch.tensor([0, 1, -1, 2, -3, 0.5, -0.25, 7.3, 1e-6, 40, math.inf, -math.inf, math.nan])
    got = pointwise([("operand", 0), ("operand", 1), (name, 0, 1)], x[:, None], x)
    torch.testing.assert_close(
        got, OPERATIONS[name](x[:, None], x).float(), rtol=4e-6, atol=1e-37, equal_nan=True
    )


def test_a_program_broadcasts_operands_of_any_layout_and_dtype():
    steps = [
        ("operand", 0),
        ("operand", 1),
        ("operand", 2),
        scalar(0.5),
        ("neg", 3),
        ("mul", 1, 4),
        ("where", 2, 0, 5),
    ]
    for rank in [0, 1, 2, 3, 4, 5] * 20:
        sizes = any_sizes(rank)
        x, y, mask = (
            scrambled(*[size if torch.rand(()) < share else 1 for size in sizes]) for share in (1, 0.7, 0.5)
        )
        y = y.to([torch.float32, torch.bfloat16, torch.float16, torch.int64][int(torch.randint(4, ()))])
        want = torch.where(mask > 0, x, y.float() * -0.5)
        assert torch.equal(pointwise(steps, x, y, mask > 0), want)
        got = pointwise(steps, x, y, mask > 0, contiguous=True)
        assert got.is_contiguous() and torch.equal(got, want)


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([], "needs an instruction"),
        ([("operand", 1)], "operand 1 is missing"),
        ([("channel", 0)], "constant 0 is missing"),
        ([("operand", 0), ("add", 0, 1)], "reads a later one"),
        ([("operand", 0)] * 65, "at most 64"),
    ],
)
def test_a_bad_program_is_refused(steps, words):
    with pytest.raises(RuntimeError, match=words):
        pointwise(steps, torch.ones(3))


def test_an_epilogue_runs_its_program_on_operands_that_broadcast_either_way():
    steps = [("operand", 0), ("channel", 1), ("prelu", 0, 1), ("operand", 1), ("sub", 2, 3)]
    for dims, planar, rounds in itertools.product([0, 1, 2, 3], [False, True], [False, True, False, True]):
        sizes = any_sizes(dims + 2)
        x, y = (scrambled(*[size if torch.rand(()) < 0.8 else 1 for size in sizes]) for _ in range(2))
        channels = max(x.size(1), y.size(1))
        constants, grid = torch.randn(2, channels), grid_of(channels) if rounds else None
        want = torch.where(x < 0, x * constants[1].reshape(-1, *[1] * dims), x) - y
        got = ops.elementwise(x, None, dims, *epilogue(grid, planar, steps, constants, (y, None)))
        if rounds:
            inside = want.abs() < 3
            torch.testing.assert_close(dequantized(got, grid)[inside], want[inside], rtol=0, atol=0.026)
        else:
            assert torch.equal(got, want) and (got.is_contiguous() or not planar)


@pytest.mark.parametrize("rounds", [False, True])
def test_producers_write_into_their_part_of_a_cat(rounds):
    inputs, grid = (
        [torch.randn(2, channels, 5, 6) for channels in (20, 7, 64)],
        grid_of(91) if rounds else None,
    )

    def joined(offsets, steps=()):
        parts = []
        for x, start, offset in zip(inputs, (0, 20, 27), offsets, strict=True):
            own = grid[:, start : start + x.size(1)].contiguous() if rounds else None
            place = (None, 0, 0) if offset is None else (parts[0] if parts else None, offset, 91)
            parts.append(ops.elementwise(x, None, 2, *epilogue(own, place=place)))
        before = [part.clone() for part in parts]
        result = ops.cat(
            *parts, *[None] * 5, grid, 2, 1, *epilogue(grid, steps=steps, place=(parts[0], 0, 91))
        )
        assert all(map(torch.equal, parts, before))
        assert torch.equal(result, torch.cat(before, 1))
        return [part.untyped_storage().data_ptr() == result.untyped_storage().data_ptr() for part in parts]

    assert joined([0, 20, 27]) == [True, True, True]
    assert joined([0, None, 27]) == [True, False, True]
    assert joined([0, 3, 27]) == [True, False, True]  # it would overwrite the first part
    assert joined([0, 21, None]) == [False, False, False]
    assert joined([None, 20, 27]) == [False, False, False]
    assert joined([0, 20, 27], [("operand", 0)]) == [False, False, False]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(("groups", "bits"), [(1, 32), (2, 32), (32, 32), (1, 8), (32, 8)])
def test_a_convolution_of_floats_pads_in_each_mode(mode, groups, bits):
    x = torch.randn(2, 40, 9, 7).contiguous(memory_format=torch.channels_last)[:, 3:35]
    weight, geometry = (
        torch.randn(32, 32 // groups, 3, 2),
        [0, 1, groups, 32, 32, 3, 2, 1, 2, 1, 2, 1, 2, 0, 3],
    )
    if groups < 32:
        packed, columns = ops.pack_weight(ops.arrange_conv(weight, geometry), bits, 6)
    elif bits == 8:
        packed, columns = ops.pack_depthwise(weight.flatten(1))
    else:
        packed, columns = weight.flatten(1).t().contiguous(), torch.ones(2, 32)
    channels = torch.stack([columns[0], *torch.zeros(3, 32)])
    code = ["constant", "reflect", "replicate", "circular"].index(mode)
    got = ops.conv(x, None, False, packed, channels, geometry, None, *epilogue(), bits == 8, code)
    want = F.conv2d(F.pad(x, (0, 3, 2, 1), mode), weight, None, (2, 1), 0, (1, 2), groups)
    assert (got - want).norm() < (0.02 if bits == 8 else 1e-6) * want.norm()


RESIZINGS = {
    4: ("nearest", {}), 5: ("bilinear", {}), 6: ("bilinear", {"align_corners": True}),
    7: ("nearest-exact", {}), 8: ("bicubic", {}), 9: ("bicubic", {"align_corners": True}),
    10: ("bilinear", {"antialias": True}), 11: ("bicubic", {"antialias": True}),
}  # fmt: skip


@pytest.mark.parametrize("kind", RESIZINGS)
def test_resizing_to_a_size_and_by_a_factor(kind):
    mode, options = RESIZINGS[kind]
    for channels, factors in itertools.product([3, 70], [[2.0, 3.0], [0.4, 1.7], [1.5, 0.5], [1.0, 2.3]]):
        x = torch.randn(2, channels, 11, 14)
        want = F.interpolate(x, scale_factor=factors, mode=mode, **options)
        got = ops.resize(x, None, 2, kind, [], False, True, *epilogue(), factors, True)
        torch.testing.assert_close(got, want, rtol=0, atol=3e-5)
        got = ops.resize(x, None, 2, kind, want.shape[2:], False, True, *epilogue(), [], False)
        torch.testing.assert_close(
            got, F.interpolate(x, want.shape[2:], mode=mode, **options), rtol=0, atol=3e-5
        )


@pytest.mark.parametrize(
    ("kind", "function"), enumerate([F.pixel_shuffle, F.pixel_unshuffle, F.channel_shuffle])
)
def test_shuffles(kind, function):
    for factor, planar in itertools.product([2, 3, 4], [False, True]):
        x, grid = scrambled(2, 144, 12, 24), grid_of(144)
        assert torch.equal(
            ops.shuffle(x, None, 2, kind, factor, *epilogue(planar=planar)), function(x, factor)
        )
        q = ops.elementwise(x, None, 2, *epilogue(grid))
        got = ops.shuffle(
            q, grid, 2, kind, factor, *epilogue(planar=planar, steps=[("operand", 0), ("neg", 0)])
        )
        torch.testing.assert_close(got, -function(dequantized(q, grid), factor))
    with pytest.raises(RuntimeError, match="cannot be shuffled"):
        ops.shuffle(x, None, 2, kind, 5, *epilogue())


def test_a_norm_over_the_channels_of_an_image():
    for channels in (5, 96):
        grid, affine = grid_of(channels), torch.randn(2, channels)
        q = ops.elementwise(torch.randn(2, channels, 9, 7), None, 2, *epilogue(grid))
        want = F.layer_norm(dequantized(q, grid).movedim(1, -1), [channels], *affine).movedim(-1, 1)
        torch.testing.assert_close(ops.norm(q, grid, 2, 1, affine, 1e-5, *epilogue()), want)


def test_matmul():
    for left, right in itertools.product([[], [3], [2, 1]], [[], [1], [3], [2, 3]]):
        for m, k, n in [any_sizes(3), any_sizes(3), (70, 100, 130), (2, 0, 3), (0, 2, 3)]:
            a, b = scrambled(*left, m, k), scrambled(*right, k, n)
            torch.testing.assert_close(ops.matmul(a, b, *epilogue()), a @ b, rtol=0, atol=1e-4)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ops.matmul(torch.ones(2, 3), torch.ones(4, 2), *epilogue())


def test_softmax_and_reductions():
    for rank in [0, 1, 2, 3, 4] * 20:
        x = scrambled(*any_sizes(rank)) * 5
        x = x.masked_fill(x < -12, -math.inf).masked_fill(x > 18, math.nan)
        dim, keeps = int(torch.randint(-max(rank, 1), max(rank, 1), ())), rank % 2 == 0
        torch.testing.assert_close(ops.softmax(x, dim, False), x.softmax(dim), equal_nan=True)
        torch.testing.assert_close(ops.softmax(x, dim, True), x.log_softmax(dim), equal_nan=True)
        dims = torch.randperm(rank)[: dim % 3].tolist()
        for kind, function in enumerate([torch.sum, torch.mean, torch.amax, torch.amin]):
            got, want = ops.reduce(x, kind, dims, keeps), function(x, dims, keeps)
            torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-3, equal_nan=True)
    assert ops.reduce(torch.ones(3, 0), 0, [1], False).tolist() == [0, 0, 0]
    with pytest.raises(RuntimeError, match="no maximum"):
        ops.reduce(torch.ones(3, 0), 2, [1], False)


@pytest.mark.parametrize(("queries", "keys"), [(1, 30), (49, 49), (130, 200)])
def test_attention_adds_biases_before_its_mask(queries, keys):
    q, k, v = (torch.randn(2, 3, length, 32) for length in (queries, keys, keys))
    bias, second, hidden = (
        torch.randn(3, queries, keys),
        torch.randn(2, 1, 1, keys),
        torch.rand(queries, keys) < 0.3,
    )
    want = (q @ k.mT * 0.2 + bias + second).masked_fill(hidden, -2).softmax(-1) @ v
    got = ops.attention(q, k, v, hidden, 2, -2.0, 0.2, False, 1, True, bias, second, True)
    assert got.is_contiguous() and (got - want).norm() < (0.03 if queries > 128 else 1e-4) * want.norm()
