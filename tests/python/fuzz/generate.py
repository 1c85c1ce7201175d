"""Write the source of a random module.

No branch depends on tensor values, so the float and the quantized program always take the same path.
"""

import math
from dataclasses import dataclass

SHAPES = [(8, 8), (8, 16), (2, 4, 8), (2, 4, 6, 6), (2, 4, 8, 8), (2, 8, 7, 6), (2, 64, 8)]
ACTIVATIONS = [
    *("torch.relu({})", "F.relu({})", "F.relu6({})", "{}.sigmoid()", "{}.tanh()", "F.hardswish({})"),
    *("F.elu({})", "F.leaky_relu({}, 0.2)", "F.leaky_relu({}, 2.0)", "F.hardtanh({}, -0.8, 0.9)"),
    *("F.hardsigmoid({})", "{}.clamp(min=-0.3)", "{}.clamp(-1.0, 0.7)", "F.gelu({})", "{}.sin()", "-{}"),
    *("{} + 0.5", "{} * -1.5", "{} / 2.0", "{} - 2", "{}.clone()", "{}.softmax(-1)"),
]
CHANGES = [
    *("{}.relu_()", "{}.neg_()", "{}.tanh_()", "{}.sigmoid_()", "{}.mul_(-2.0)", "{}.add_(1.5)"),
    *("{}.clamp_(-0.5, 0.5)", "F.relu({}, inplace=True)", "F.hardtanh_({}, 0.0, 6.0)", "{}[0].zero_()"),
    *("{}[..., :2] = 1.0", "{}[1].neg_()", "{} *= -1.0", "{}.transpose(0, 1)[0].fill_(-1.0)"),
]
BINARY = ["{} + {}", "{} + {}", "{} * {}", "{} - {}", "torch.add({}, {}, alpha=2)", "torch.max({}, {})"]
BINARY_CHANGES = ["{}.add_({})", "{} += {}", "{}.mul_({})", "{}.sub_({})", "{}.copy_({})", "{}[0] = {}[1]"]
LIKE_OPS = [
    *("{0} + torch.ones_like({0})", "torch.zeros_like({0}) - {0}", "{0} * torch.full_like({0}, 3.0)"),
    *("{0}.new_ones({0}.shape) - {0}", "{0} + torch.ones({0}.size(-1), dtype={0}.dtype)"),
    "torch.empty_like({0}).copy_({0})",
]
BLOCK = """
class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.act = layer, nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.layer(x)
        y += x
        return self.act(y)

"""


@dataclass
class Value:
    name: str
    shape: tuple
    storage: frozenset  # the values whose memory it may share
    dense: bool = True  # surely contiguous, so that `view` works
    read: bool = False

    def __str__(self):
        self.read = True
        return self.name


class Writer:
    def __init__(self, rng, control_flow):
        self.rng, self.control_flow = rng, control_flow
        self.shape = rng.choice(SHAPES)
        self.values = [Value(name, self.shape, frozenset([name]), read=True) for name in "xy"]
        self.init, self.body, self.layers = [], [], {}
        self.features = set()
        self.depth = self.count = 0

    # Bookkeeping

    def line(self, text):
        self.body.append("    " * self.depth + text)

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def define(self, expression, shape, dense=True, views=()):
        name = self.fresh("v")
        self.line(f"{name} = {expression}")
        storage = frozenset([name]).union(*(value.storage for value in views))
        self.values.append(Value(name, tuple(shape), storage, dense))
        return self.values[-1]

    def pick(self, accept=lambda value: True):
        """Recent values are the likeliest, which makes chains; older ones make fan-out."""
        fitting = [value for value in self.values if accept(value)]
        return self.rng.choices(fitting, [2**i for i in range(len(fitting))])[0] if fitting else None

    def partner(self, v):
        return self.rng.choice([value for value in self.values if value.shape == v.shape])

    def attribute(self, constructor, share=0.25):
        """A new attribute, or sometimes one made by the same constructor before, or one tied to it."""
        earlier = self.layers.setdefault(constructor, [])
        if earlier and self.rng.random() < share:
            self.features.add("shared")
            return self.rng.choice(earlier)
        name = self.fresh("self.m")
        self.init.append(f"{name} = {constructor}")
        if earlier and constructor.startswith(("nn.Linear", "nn.Conv")) and self.rng.random() < share:
            self.features.add("tied")
            self.init.append(f"{name}.weight = {earlier[0]}.weight")
        earlier.append(name)
        return name

    # Steps that keep the shape of v, and return a value of that shape

    def linear(self, v, width=None):
        size = v.shape[-1]
        width = width or size
        shape = (*v.shape[:-1], width)
        if self.rng.random() < 0.8:
            layer = self.attribute(f"nn.Linear({size}, {width}, bias={self.rng.random() < 0.8})")
            return self.define(f"{layer}({v})", shape)
        weight = self.attribute(f"nn.Parameter(torch.randn({width}, {size}) / {size**0.5:.1f})")
        forms = [f"F.linear({v}, {weight})", f"{v} @ {weight}.t()", f"F.linear({v}, {weight} * 2.0)"]
        if width == size:
            forms += [f"F.linear({v}, {weight}.t())", f"torch.matmul({v}, {weight})"]
        self.features.add("functional")
        return self.define(self.rng.choice(forms), shape)

    def conv(self, v):
        rank, channels = len(v.shape) - 2, v.shape[1]
        if rank not in (1, 2):
            return self.linear(v)
        options = self.rng.choice(
            [
                "1",
                "3, padding=1",
                "3, padding=1, bias=False",
                f"3, padding=1, groups={channels}",
                "3, padding='same'",
                "3, padding=2, dilation=2",
            ]
        )
        kind = "ConvTranspose" if "same" not in options and self.rng.random() < 0.1 else "Conv"
        self.features |= {"conv", "string padding"} if "same" in options else {"conv"}
        layer = self.attribute(f"nn.{kind}{rank}d({channels}, {channels}, {options})")
        result = self.define(f"{layer}({v})", v.shape, v.dense)
        return self.norm(result) if self.rng.random() < 0.4 else result

    def layer(self, v):
        result = self.rng.choice([self.linear, self.conv])(v)
        if self.rng.random() < 0.3:
            act = self.attribute(
                self.rng.choice(["nn.ReLU()", "nn.ReLU(inplace=True)", "nn.ReLU6(inplace=True)"]), 0.6
            )
            return self.define(f"{act}({result})", v.shape, result.dense, [result])
        return result

    def block(self, v):
        self.features.add("block")
        size = v.shape[-1]
        return self.define(f"{self.attribute(f'Block(nn.Linear({size}, {size}))')}({v})", v.shape)

    def norm(self, v):
        self.features.add("norm")
        # Over just a few values, a layer norm now and then divides by almost nothing.
        if v.shape[-1] >= 8 and self.rng.random() < 0.25:
            return self.define(f"{self.attribute(f'nn.LayerNorm({v.shape[-1]})')}({v})", v.shape)
        layer = self.attribute(f"bn(nn.BatchNorm{2 if len(v.shape) == 4 else 1}d, {v.shape[1]})")
        return self.define(f"{layer}({v})", v.shape, v.dense)

    def attention(self, v):
        """Three projections of one tensor, which can be merged. From 64 positions up, the rest is fused."""
        if len(v.shape) != 3 or v.shape[-1] % 2:
            return self.layer(v)
        self.features.add("attention")
        batch, length, width = v.shape
        q, k, values, scores = (self.fresh("a") for _ in range(4))
        for name in (q, k, values):
            layer = self.attribute(f"nn.Linear({width}, {width}, bias={self.rng.random() < 0.8})", 0.1)
            self.line(f"{name} = {layer}({v}).view({batch}, {length}, 2, -1).transpose(1, 2)")
        later = f"(torch.ones({length}, {length}).triu(1) > 0)"
        if self.rng.random() < 0.3:
            mask = self.rng.choice(["None", f"~{later}", "is_causal=True"])
            mixed = f"F.scaled_dot_product_attention({q}, {k}, {values}, {mask})"
        else:
            self.line(f"{scores} = {q} @ {k}.transpose(-2, -1) {self.rng.choice(['* 0.5', '/ 2.0', ''])}")
            hiding = f"masked_fill({later}, float('-inf'))"
            masked = self.rng.choice([scores, f"{scores}.{hiding}", f"({scores} + torch.zeros(1).{hiding})"])
            mixed = f"({masked}.softmax(-1) @ {values})"
        joined = self.rng.choice(["reshape", "contiguous().view"])
        return self.define(f"{mixed}.transpose(1, 2).{joined}({batch}, {length}, {width})", v.shape, False)

    def activation(self, v):
        return self.define(self.rng.choice(ACTIVATIONS).format(v), v.shape, v.dense)

    def binary(self, v):
        other = self.partner(v)
        return self.define(self.rng.choice(BINARY).format(v, other), v.shape, v.dense and other.dense)

    def like(self, v):
        self.features.add("like")
        return self.define(self.rng.choice(LIKE_OPS).format(v), v.shape, v.dense)

    def alias(self, v):
        forms = [
            "{}",
            "{}.detach()",
            "{}.contiguous()",
            "F.dropout({}, 0.5, False)",
            "{}.unsqueeze(0).squeeze(0)",
            "{}[:]",
        ]
        return self.define(self.rng.choice(forms).format(v), v.shape, v.dense, [v])

    def change(self, v):
        """Change v in place. The operand never overlaps it, because the result would be undefined."""
        self.features.add("argument changed" if v.storage & {"x", "y"} else "changed")
        other = self.pick(lambda value: value.shape == v.shape and not value.storage & v.storage)
        # Inside a loop, a carried value can come to share memory with one that it did not share before.
        if other and not self.depth and self.rng.random() < 0.5:
            self.line(self.rng.choice(BINARY_CHANGES).format(v.name, other))
        else:
            self.line(self.rng.choice(CHANGES).format(v.name))
        v.read = False
        return v

    def change_through_view(self, v):
        self.features.add("view changed")
        view = self.view(v)
        target, witness = self.rng.sample([v, view], 2)
        self.change(target)
        witness.read = False
        return v

    def state(self, v):
        """A buffer that carries a sum from call to call. `keep` is 0 in the first call of every run."""
        self.features.add("state")
        name = self.fresh("state")
        self.init.append(f"self.register_buffer('{name}', torch.zeros({v.shape}))")
        self.body.insert(0, f"self.{name}.mul_(keep)")
        self.line(f"self.{name}.add_({v})")
        return self.define(f"self.{name} * 0.5", v.shape)

    def container(self, v):
        self.features.add("container")
        other, name = self.partner(v), self.fresh("c")
        forms = [
            (f"{name} = [{other}, {v}]", f"{name}[1]"),
            (f"{name} = ({v}, {other})", f"{name}[0]"),
            (f"{name} = {{'p': {v}, 'q': {other}}}", f"{name}['p']"),
            (f"{name} = [{other}]", f"{name}.append({v})", f"{name}[-1]"),
            (f"{name} = [{other}]", f"{name}.append({v})", f"torch.stack({name}).sum(0)"),
        ]
        *lines, expression = self.rng.choice(forms)
        for line in lines:
            self.line(line)
        return self.define(expression, v.shape, v.dense and other.dense, [v, other])

    def arm(self, starts, names):
        """An indented block that assigns each name something computed from its start."""
        outer = len(self.values)
        self.depth += 1
        ends = []
        for value in starts:
            for _ in range(self.rng.randint(0, 2)):
                value = self.keep_shape(value)
            ends.append(value)
        self.line(f"{', '.join(names)} = {', '.join(map(str, ends))}")
        self.depth -= 1
        del self.values[outer:]
        return ends

    def condition(self):
        return self.rng.choice(["flag", "flag", "not flag", "n > 1", "x.size(0) > 100"])

    def branch(self, v):
        self.features.add("branch")
        starts = [v] if self.rng.random() < 0.7 else [self.pick(), v]
        names = [self.fresh("v") for _ in starts]
        self.line(f"if {self.condition()}:")
        first = self.arm(starts, names)
        self.line("else:")
        second = self.arm([self.partner(start) for start in starts], names)
        for name, p, q in zip(names, first, second, strict=True):
            self.values.append(Value(name, p.shape, p.storage | q.storage, p.dense and q.dense))
        return self.values[-1]

    def loop(self, v):
        self.features.add("loop")
        carried = self.define(str(v), v.shape, False, [v])
        self.line(f"for _ in range({self.rng.choice(['n', 'n', '2'])}):")
        (end,) = self.arm([carried], [carried.name])
        carried.storage |= end.storage
        carried.read = False
        return carried

    def keep_shape(self, v):
        steps = {
            self.layer: 7,
            self.block: 1,
            self.attention: 3 if len(v.shape) == 3 else 0,
            self.norm: 1,
            self.activation: 4,
            self.binary: 3,
            self.like: 1,
            self.alias: 1,
            self.change: 2.5,
            self.change_through_view: 1.5,
            self.state: 0.5,
            self.container: 1,
        }
        if self.control_flow and self.depth < 2:
            steps |= {self.branch: 3, self.loop: 1.5}
        return self.rng.choices(list(steps), list(steps.values()))[0](v)

    # Steps that may give another shape

    def view(self, v):
        self.features.add("view")
        first, *_, last = shape = v.shape
        size = math.prod(shape)
        forms = [(f"{v}.transpose(-1, -2)", (*shape[:-2], last, shape[-2]), False)]
        forms.append((f"{v}.reshape(-1, {last})", (size // last, last), v.dense))
        if size // first <= 64:
            forms.append((f"{v}.flatten(1)", (first, size // first), v.dense))
        if v.dense:
            forms.append((f"{v}.view(-1, {last})", (size // last, last), True))
            forms.append((f"{v}.view({v}.size(0), -1, {last})", (first, size // first // last, last), True))
        if last % 2 == 0 and last >= 8:
            half = (*shape[:-1], last // 2)
            forms += [(f"{v}.chunk(2, -1)[1]", half, False), (f"{v}[..., ::2]", half, False)]
        if len(shape) == 4:
            forms.append((f"{v}.permute(0, 2, 3, 1)", (first, *shape[2:], shape[1]), False))
        return self.define(*self.rng.choice([form for form in forms if min(form[1]) > 1]), [v])

    def pool(self, v):
        rank = len(v.shape) - 2
        if rank not in (1, 2) or min(v.shape[2:]) < 4:
            return self.linear(v, self.rng.choice([4, 8, 12]))
        self.features.add("pool")
        halved = [size // 2 for size in v.shape[2:]]
        forms = [
            f"F.max_pool{rank}d({v}, 2)",
            f"F.avg_pool{rank}d({v}, 2)",
            f"F.adaptive_avg_pool{rank}d({v}, {halved})",
        ]
        if rank == 2:
            forms.append(f"F.avg_pool2d({v}, 2, divisor_override=1)")
            if self.rng.random() < 0.2:
                return self.define(f"{v}.mean(2)", (*v.shape[:2], v.shape[3]), False)
        return self.define(self.rng.choice(forms), (*v.shape[:2], *halved), v.dense)

    def padded_conv(self, v):
        """Zero padding that the convolution can absorb, or a 1-D window that leaves just a few outputs."""
        rank, channels = len(v.shape) - 2, v.shape[1]
        if rank not in (1, 2):
            return self.pool(v)
        window = self.rng.choice([2, 3, 3, 5, *[v.shape[-1]] * 3 * (rank == 1)])
        stride, padding = self.rng.choice([1, 2]), self.rng.choice([0, 0, 1])
        margins = self.rng.choice([[0, 0], [0, 1], [1, 1], [1, 2], [2, 0]])
        sizes = [(size + sum(margins) + 2 * padding - window) // stride + 1 for size in v.shape[2:]]
        if min(sizes) < 2:
            return self.pool(v)
        self.features |= {"conv", "padding"}
        groups = self.rng.choice([1, channels])
        layer = self.attribute(
            f"nn.Conv{rank}d({channels}, {channels}, {window}, {stride}, {padding}, 1, {groups})"
        )
        activation = self.rng.choice(["", ".relu()"])
        return self.define(
            f"{layer}(F.pad({v}, {margins * rank})){activation}", (*v.shape[:2], *sizes), v.dense
        )

    def join(self, v):
        self.features.add("join")
        other = self.partner(v)
        dense = v.dense and other.dense
        if len(v.shape) < 4 and self.rng.random() < 0.3:
            return self.define(f"torch.stack([{v}, {other}])", (2, *v.shape), dense)
        return self.define(f"torch.cat([{v}, {other}], 1)", (v.shape[0], 2 * v.shape[1], *v.shape[2:]), dense)

    # The whole module

    def write(self):
        self.layer(self.values[0])
        early = []
        for _ in range(self.rng.randint(2, 7)):
            steps = {self.keep_shape: 12, self.view: 2, self.pool: 2, self.padded_conv: 2, self.join: 1}
            self.rng.choices(list(steps), list(steps.values()))[0](self.pick())
            if self.control_flow and self.rng.random() < 0.06:
                self.features.add("early return")
                self.line(f"if {self.condition()}:")
                early.append((self.fresh("return "), self.pick().name, self.values[-1].name))
                self.line(f"    {early[-1][0]};")
        if self.rng.random() < 0.15:
            self.features.add("uncalled")
            self.attribute(f"nn.Linear({self.shape[-1]}, {self.shape[-1]}, bias=True)", 0)

        results = [value.name for value in self.values[2:-1] if not value.read] + [self.values[-1].name]
        style = self.rng.choice(
            ["tuple", "list", "dict"] if len(results) > 1 else ["tensor", "tensor", "list"]
        )
        self.features.add(f"returns {style}")
        body = "\n".join(f"        {line}" for line in [*self.body, f"return {packed(style, results)}"])
        for mark, *names in early:
            body = body.replace(f"{mark};", f"return {packed(style, (names * len(results))[: len(results)])}")
        switches = ", flag: bool, n: int" if self.control_flow else ""
        init = "\n".join(f"        {line}" for line in self.init)
        return (
            "import torch\nimport torch.nn.functional as F\nfrom support import bn\nfrom torch import nn\n\n"
            f"{BLOCK if 'block' in self.features else ''}\n"
            f"class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n{init}\n\n"
            f"    def forward(self, x, y, keep{switches}):\n{body}\n"
        )


def packed(style, names):
    if style == "dict":
        return "{" + ", ".join(f"'r{i}': {name}" for i, name in enumerate(names)) + "}"
    return f"[{', '.join(names)}]" if style == "list" else ", ".join(names)
