"""For each row of the op table: random arguments and shapes, not all of which float accepts."""

import math
from dataclasses import dataclass, field

import torch


@dataclass
class Draw:
    """`code` computes z from y and v. Those are int8 where they can be; x and u are the raw arguments."""

    code: str
    calls: list  # of (x, u), or of their shapes
    weights: dict = field(default_factory=dict)


class Dice:
    """Fills in a template: each `{name}` is a new throw of that method."""

    def __init__(self, rng, schema):
        self.rng = rng
        self.dims = next((n for n in (1, 2, 3) if f"{n}d" in schema), None) or rng.choice([1, 2, 2, 3])

    def __getitem__(self, name):
        return getattr(self, name)()

    def pick(self, *options):
        return self.rng.choice(options)

    def flag(self):
        return self.pick(True, False)

    def dim(self):
        return self.pick(0, 1, 1, 2, -1, -1, -2, 3)

    def count(self):
        return self.pick(1, 2, 2, 3)

    def index(self):
        return self.pick(-2, -1, 0, 0, 1, 2)

    def number(self):
        return self.pick(-3, -1.5, -0.4, 0, 0.3, 0.75, 1, 2, 20.0)

    def bound(self):
        return self.pick(None, -1.0, -0.3, 0, 0.5, 1.2, 6)

    def each(self, *options):
        """One value for each spatial dimension, or now and then one for all."""
        values = [self.pick(*options) for _ in range(self.dims)]
        return self.pick(values, values, values, values[:1] * self.dims, values[:1] * self.dims, values[:1])

    def window(self):
        return self.each(1, 2, 2, 3, 3)

    def stride(self):
        return self.each(1, 1, 2, 3)

    def padding(self):
        return self.each(0, 0, 1)

    def dilation(self):
        return self.each(1, 1, 2)

    def extent(self):
        return [self.pick(1, 2, 3, 5, 8) for _ in range(self.dims)]

    def factors(self):
        return [self.pick(1.0, 2.0, 2.0, 3.0, 0.5, 1.1, 1.5, 2.2) for _ in range(self.dims)]

    def resizing(self, between):
        """A size, and perhaps the factors that gave it, as older files have them."""
        factors = self.factors()
        sizes = ", ".join(f"int(y.size({d - self.dims}) * {factor})" for d, factor in enumerate(factors))
        return self.pick(f"{self.extent()}, {between}", f"[{sizes}], {between}{', '.join(map(str, factors))}")

    def margins(self):
        return [self.pick(0, 0, 1, 2, -1) for _ in range(self.pick(2, 4, 6))]

    def channels(self):
        return self.pick(1, 3, 4, 8, 16)

    def shapes(self, channels=None):
        """An ordinary batch first, and then what is unusual in one way each."""
        c = channels or self.channels()
        space, other = ([self.pick(4, 5, 6, 7, 9) for _ in range(self.dims)] for _ in range(2))
        small = [[self.pick(1, 1, 2, 3) for _ in space] for _ in range(2)]
        return [
            (2, c, *space),
            (1, c, *other),
            (c, *space),
            (0, c, *space),
            (2, c, *[1] * self.dims),
            *((self.count(), c, *extent) for extent in small),
            (1, c, 1, *space[1:]),
            (2, c, *space[:-1], 1),
            (2, c, *space[:-1], 0),
            (2, c + 1, *space),
            (2, c - 1, *space),
            (2, c, 2, *space),
            (3, c),
            (c,),
            (),
        ]


def alone(shapes):
    return [(shape, shape) for shape in shapes]


def weight(*shape):
    return torch.randn(shape) / math.prod(shape[1:]) ** 0.5


def optional(dice, weights, name, *shape):
    """The code for a vector that may be left out."""
    if dice.pick(True, False, False):
        return "None"
    weights[name] = torch.rand(shape) + 0.5
    return f"self.{name}"


# Layers with a weight


def linear(dice):
    width, outputs = dice.pick(1, 3, 8, 33), dice.pick(1, 5, 16)
    weights = {"w": weight(outputs, width)}
    leading = [(4,), (), (2, 3), (0,), (2, 0), (2, 1, 3, 2)]
    shapes = [(*sizes, width) for sizes in leading] + [(4, width - 1), (4, 2 * width), (width, 2), ()]
    return Draw(f"F.linear(y, self.w, {optional(dice, weights, 'b', outputs)})", alone(shapes), weights)


def conv(template, transposed=False):
    def draw(dice):
        flipped = dice.flag() if transposed is None else transposed
        groups = dice.pick(1, 1, 1, 2, 8, 16)
        inputs, outputs = (groups * dice.pick(1, 1, 2, 8 if groups < 8 else 1) for _ in range(2))
        window = (dice.each(1, 2, 3, 3, 5) * 3)[: dice.dims]
        rows, columns = (inputs, outputs) if flipped else (outputs, inputs)
        weights = {"w": weight(rows, columns // groups, *window)}
        operands = f"y, self.w, {optional(dice, weights, 'b', outputs)}"
        code = template.format(
            n=dice.dims,
            operands=operands,
            stride=dice.stride(),
            padding=dice.each(0, 0, 1, 1, 2),
            mode=dice.pick("[1], 'same'", f"{dice.stride()}, 'valid'"),
            dilation=dice.dilation(),
            transposed=flipped,
            extra=dice.each(0, 0, 1) if flipped else [0] * dice.dims,
            groups=groups,
        )
        if dice.pick(True, False, False):
            code = f"y = F.pad(y, {[dice.pick(0, 1, 1, 2) for _ in range(2 * dice.dims)]}); z = {code}"
        # This spelling becomes F.conv, which also takes an input without a batch.
        shapes = [
            shape for shape in dice.shapes(inputs) if "_mode" not in code or len(shape) != dice.dims + 1
        ]
        return Draw(code + dice.pick("", ".relu()", ".clamp(0, 1)"), alone(shapes), weights)

    return draw


def gates(count, width, hidden, suffix=""):
    weights = {f"i{suffix}": weight(count * hidden, width), f"h{suffix}": weight(count * hidden, hidden)}
    return weights | {f"{name}{suffix}": weight(count * hidden) / 2 for name in "bc"}


def recurrent(name, count, packed):
    def draw(dice):
        width, hidden, depth, ways = dice.pick(1, 6, 8), dice.pick(3, 8), dice.pick(1, 2), dice.pick(1, 2)
        biased, batch_first, weights = dice.flag(), dice.flag(), {}
        for cell in range(depth * ways):
            weights |= gates(count, width if cell < ways else ways * hidden, hidden, cell)
        listed = ", ".join(f"self.{key}" for key in weights if biased or key[0] in "ih")
        state = "[u, u]" if name == "lstm" else "u"
        options = f"{state}, [{listed}], {biased}, {depth}, 0.0, False, {ways == 2}"
        code = f"y, torch.tensor([3, 2, 1]), {options}" if packed else f"y, {options}, {batch_first}"
        rows = (6,) if packed else (3, 4) if batch_first else (4, 3)
        x, u = (*rows, width), (depth * ways, 3, hidden)
        calls = [(x, u), ((*rows, width + 2), u), ((*rows, width - 1), u), (x, u[1:])]
        calls += [((9, width), u)] * (batch_first and not packed)
        calls += [(x, (*u[:2], size)) for size in (1, hidden + 1)]
        calls += [(x, (u[0], size, hidden)) for size in (1, 2)] + [(x, (u[0] + 1, *u[1:]))]
        return Draw(f"torch.{name}({code})[{dice.pick(0, 1)}]", calls, weights)

    return draw


def cell(name, count):
    def draw(dice):
        width, hidden = dice.pick(1, 6, 8), dice.pick(3, 8)
        state, result = ("[u, u]", "[0]") if name == "lstm_cell" else ("u", "")
        code = f"torch.{name}(y, {state}, self.i, self.h, {dice.pick('self.b, self.c', 'None, None')})"
        calls = [((rows, width), (rows, hidden)) for rows in (4, 1, 0)]
        calls += [((4, width + extra), (4, hidden)) for extra in (2, -1)]
        calls += [((4, width), state) for state in ((4, 1), (4, hidden + 1), (1, hidden), (hidden,))]
        calls += [((width,), (hidden,)), ((2, 4, width), (2, 4, hidden))]
        return Draw(code + result, calls, gates(count, width, hidden))

    return draw


def ids(*shape):
    return torch.randint(10, shape)


def embedding(dice):
    indices = [ids(3, 4), ids(5).int(), ids(), ids(0, 2), ids(4, 3).t(), ids(8)[::2], ids(3).float()]
    indices += [torch.tensor([1, 10]), torch.tensor([-1]), ids(3).byte()]
    code = f"torch.embedding(self.table, x, {dice.pick(-1, 2)})"
    return Draw(code, alone(indices), {"table": torch.randn(10, dice.pick(1, 3, 8, 34))})


def bag(padding):
    def draw(dice):
        mode, includes_last = dice.pick(0, 0, 1, 1, 2), dice.flag()
        weighted = "torch.arange(x.numel()).cos()" if mode == 0 and dice.flag() else None
        code = f"torch.embedding_bag(self.table, x, u, False, {mode}, False, {weighted}, {includes_last}"
        starts = [[0, 2, 6], [0, 0, 3, 6, 6], [0, 6], [0, 7], [1, 3, 6]]
        calls = [(ids(6), torch.tensor(offsets)) for offsets in starts]
        x, u = calls[0]
        calls += [(x.int(), u.int()), (x.int(), u), (x, u.int()), (ids(12)[::2], u), (x[:0], u * 0)]
        calls += [(x + 10, u), (x - 10, u), (x.float(), u), (x, u[None])]
        code += f", {dice.pick(None, None, 2)})[0]" if padding else ")[0]"
        return Draw(code, calls, {"table": torch.randn(10, dice.pick(1, 3, 8, 34))})

    return draw


# Other layers


def broadcast(*templates):
    def draw(dice):
        shapes = dice.shapes()
        whole = shapes[0]
        thinned = [tuple(dice.pick(size, 1) for size in whole) for _ in range(2)]
        parts = [*thinned, (*whole[:2], *[1] * dice.dims), whole[1:], (3, *whole), whole[-1:], (), (0,)]
        calls = [*alone(shapes), tuple(thinned)]
        calls += [pair for part in parts for pair in ((whole, part), (part, whole))]
        return Draw(dice.pick(*templates).format_map(dice) + dice.pick("", ".relu()"), calls)

    return draw


def norm(template):
    def draw(dice):
        c, weights = dice.pick(1, 2, 4, 6, 16), {}
        weights |= {"mean": torch.randn(c) / 2, "var": torch.rand(c) + 0.5}
        affine = f"{optional(dice, weights, 'w', c)}, {optional(dice, weights, 'b', c)}"
        code = template.format(affine=affine, groups=dice.pick(1, 2, c), eps=dice.pick(0.1, 0.5))
        # Folded into a convolution, a batch norm also takes an input without a batch.
        batched = [shape for shape in dice.shapes(c) if shape[1:2] == (c,) or shape[:1] != (c,)]
        return Draw(code + dice.pick("", ".relu()"), alone(batched), weights)

    return draw


def layer_norm(dice):
    shapes, weights = dice.shapes(), {}
    tail = shapes[0][-dice.count() :]
    affine = f"{optional(dice, weights, 'w', *tail)}, {optional(dice, weights, 'b', *tail)}"
    return Draw(f"torch.layer_norm(y, {list(tail)}, {affine}, 0.1)", alone([*shapes, tail]), weights)


def plain(*templates):
    return lambda dice: Draw(dice.pick(*templates).format_map(dice), alone(dice.shapes()))


def upsample(name):
    def draw(dice):
        corners = f"{dice.flag()}, " * ("linear" in name)
        return Draw(f"{NN}.upsample_{name}(y, {dice.resizing(corners)})", alone(dice.shapes()))

    return draw


GENERAL = "({operands}, {stride}, {padding}, {dilation}, {transposed}, {extra}, {groups}"
NN = "torch._C._nn"

DRAWS = {
    "linear": linear,
    **{f"conv{n}d": conv("F.conv{n}d({operands}, {stride}, {padding}, {dilation}, {groups})") for n in "123"},
    **{f"conv{n}d.padding": conv("F.conv{n}d({operands}, {mode}, {dilation}, {groups})") for n in "123"},
    **{
        f"conv_transpose{name}": conv(
            "F.conv_transpose{n}d({operands}, {stride}, {padding}, {extra}, {groups}, {dilation})", True
        )
        for name in ("1d", "2d.input", "3d.input")
    },
    "convolution": conv(f"torch.convolution{GENERAL})", None),
    "_convolution": conv(f"torch._convolution{GENERAL}, False, False, True, True)", None),
    "_convolution.deprecated": conv(f"torch._convolution{GENERAL}, False, False, True)", None),
    "_convolution_mode": conv("torch._convolution_mode({operands}, {mode}, {dilation}, {groups})"),
    **{
        f"{name}.{form}": recurrent(name, count, form == "data")
        for name, count in (("lstm", 4), ("gru", 3))
        for form in ("input", "data")
    },
    **{
        name: cell(name, count)
        for name, count in (("lstm_cell", 4), ("gru_cell", 3), ("rnn_tanh_cell", 1), ("rnn_relu_cell", 1))
    },
    "embedding": embedding,
    "embedding_bag": bag(padding=False),
    "embedding_bag.padding_idx": bag(padding=True),
    "add.Tensor": broadcast("(y + v)", "(y + v)", "y.add(v, alpha={count})"),
    "mul.Tensor": broadcast("(y * v)", "(y * v)"),
    **{
        name: broadcast(f"torch.{name}([y, v], {{dim}})", f"torch.{name}([y, v, y], {{dim}})")
        for name in ("cat", "concat", "concatenate")
    },
    "batch_norm": norm("torch.batch_norm(y, {affine}, self.mean, self.var, False, 0.1, {eps}, False)"),
    "layer_norm": layer_norm,
    "group_norm": norm("torch.group_norm(y, {groups}, {affine}, {eps})"),
    "instance_norm": norm("torch.instance_norm(y, {affine}, None, None, True, 0.1, {eps}, False)"),
    "hardswish": plain("F.hardswish(y * 2, {flag})"),
    "elu": plain("F.elu(y, float({number}), {flag})", f"{NN}.elu(y, {{number}}, {{count}}, {{count}})"),
    "add.Scalar": plain("y + {number}", "(y + {number}).relu()", "y.add_({number}, alpha={count})"),
    "mul.Scalar": plain("y * {number}", "(y * {number}).relu()", "y.mul_({number})"),
    **{
        f"max_pool{n}d": plain(
            *[f"torch.max_pool{n}d(y, {{window}}, {{stride}}, {{padding}}, {{dilation}}, {{flag}})"] * 3,
            f"torch.max_pool{n}d(y, {{window}})",
            f"torch.max_pool{n}d(y, y.size()[-{n}:])",
        )
        for n in "123"
    },
    **{
        f"avg_pool{n}d": plain(
            *[f"F.avg_pool{n}d(y, {{window}}, {{stride}}, {{padding}}, {{flag}}, {{flag}})"] * 3,
            f"F.avg_pool{n}d(y, {{window}})",
        )
        for n in "123"
    },
    **{f"adaptive_avg_pool{n}d": plain(f"F.adaptive_avg_pool{n}d(y, {{extent}})") for n in "123"},
    **{name: plain(f"torch.{name}(y, 0.5, False)") for name in ("dropout", "feature_dropout")},
    **{name: plain(f"y.{name}()") for name in ("max", "min", "relu", "squeeze", "detach", "t", "mean")},
    **{f"{name}.dim": plain(f"y.{name}({{dim}}, {{flag}})[0]") for name in ("max", "min")},
    "sort": plain("y.sort({dim}, {flag})[0]"),
    "flatten.using_ints": plain("y.flatten({dim})", "y.flatten({dim}, {dim})"),
    **{name: plain(f"y.{name}(-1, {{count}})", f"y.{name}(y.size(0), -1)") for name in ("reshape", "view")},
    "resize": plain("y.contiguous().resize_([y.numel() // {count}])"),
    "transpose.int": plain("y.transpose({dim}, {dim})"),
    "permute": plain("y.permute(0, 2, 3, 1)", "y.permute(2, 0, 1)"),
    "contiguous": plain("y.contiguous()", "y.contiguous(memory_format=torch.channels_last)"),
    "squeeze.dim": plain("y.squeeze({dim})"),
    "squeeze.dims": plain("y.squeeze([{dim}, {dim}])"),
    "unsqueeze": plain("y.unsqueeze({dim})"),
    "chunk": plain("y.chunk({count}, {dim})[{index}]"),
    "repeat": plain("y.repeat({count}, 1, {count}, {index})", "y.repeat(1, {count}, 1, 1, {count})"),
    "repeat_interleave.self_int": plain("y.repeat_interleave({index}, {dim})", "y.repeat_interleave(2)"),
    "repeat_interleave.self_Tensor": plain("y.repeat_interleave(torch.tensor([{count}, {index}]), {dim})"),
    "stack": broadcast("torch.stack([y, v], {dim})", "torch.stack([y, y.relu()], {dim})"),
    "__getitem__.t": plain("y.split(1, {dim})[y.dim() - 3]"),
    "prim::ListUnpack": plain("_, z = y.chunk(2, {dim})"),
    "prim::ListConstruct": broadcast("[y, v][y.dim() % 2]"),
    "add.t": plain("torch.stack(y.chunk(2, {dim}) + y.chunk(2, {dim}))", "(y.chunk(2) + v.chunk(2))[-1]"),
    "slice.Tensor": plain("y[..., {index}::{count}]", "y[:, :{index}]"),
    "select.int": plain("y.select({dim}, {index})"),
    "narrow": plain("y.narrow({dim}, {index}, {count})"),
    "split.Tensor": plain("y.split({count}, {dim})[{index}]"),
    **{
        name: plain(f"torch.{name.partition('.')[0]}(y, [1, y.size(-1) - {{count}}], -1)[{{index}}]")
        for name in ("split_with_sizes", "split.sizes", "split")
    },
    "unflatten.int": plain("y.unflatten({dim}, [{count}, -1])"),
    **{name: plain(f"torch.{name}(y, {{count}})") for name in ("pixel_shuffle", "pixel_unshuffle")},
    "pad": plain(
        "F.pad(y, {margins})", "F.pad(y, {margins}, value=float({number}))", "F.pad(y, [1, 2], 'reflect')"
    ),
    "constant_pad_nd": plain("torch.constant_pad_nd(y, {margins})"),
    "mean.dim": plain("y.mean([{dim}], {flag})", "y.mean([-2, -1], {flag})"),
    **{
        f"upsample_{name}": upsample(name)
        for name in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d")
    },
    **{
        f"upsample_{name}.vec": plain(
            f"F.interpolate(y, {{extent}}, None, {options})",
            *[f"F.interpolate(y, None, {{factors}}, {options})"] * 2,
            f"F.interpolate(y, None, float({{count}}), {options})",
        )
        for name, options in (
            *((f"nearest{n}d", "'nearest'") for n in "123"),
            ("linear1d", "'linear', {flag}"),
            ("bilinear2d", "'bilinear', {flag}"),
        )
    },
    "clamp": plain("y.clamp({bound}, {bound})", "y.clamp_({bound}, {bound})"),
    "relu6": plain("F.relu6(y * 4, {flag})"),
    "hardtanh": plain(f"{NN}.hardtanh(y, {{number}}, {{number}})"),
    "leaky_relu": plain("F.leaky_relu(y, float({number}), {flag})", "F.leaky_relu(y, 0.1, {flag})"),
    **{name: plain(f"F.{name}(y)") for name in ("hardsigmoid", "sigmoid", "tanh")},
    "size": plain("y.reshape(y.size()[{index}], -1)"),
    "size.int": plain("y.reshape(y.size({dim}), -1)"),
    "dim": plain("y.unsqueeze(y.dim() - {count})"),
    "len.Tensor": plain("y.reshape(len(y), -1)"),
    "len.t": plain("y.reshape(len(y.split({count}, {dim})), -1)"),
    "numel": plain("y.reshape(y.numel() // {count}, -1)"),
    **{
        name: plain(f"y + {code}")
        for name, code in {
            "empty_like": "torch.empty_like(y).fill_({number})",
            "zeros_like": "torch.zeros_like(y).cos()",
            "ones_like": "torch.ones_like(y)",
            "full_like": "torch.full_like(y, {number})",
            "rand_like": "torch.rand_like(y).floor()",
            "randn_like": "torch.randn_like(y).sign().abs()",
            "randint_like": "torch.randint_like(y, 1)",
            "randint_like.low_dtype": "torch.randint_like(y, 1, 2)",
            "new_empty": "y.new_empty([{count}]).fill_({number})",
            "new_zeros": "y.new_zeros([{count}]).cos()",
            "new_ones": "y.new_ones([{count}])",
            "new_full": "y.new_full([{count}], {number})",
            "prim::dtype": "torch.full([{count}], 0.3, dtype=y.dtype)",
            "prim::device": "torch.full([{count}], 0.3, device=y.device)",
        }.items()
    },
}
DRAWS = {name if "::" in name else f"aten::{name}": draw for name, draw in DRAWS.items()}
