"""Write the source of a random network from the parts that the backends fuse, each in several spellings.

Only channel counts are written into it, so it runs at other batch sizes, lengths and image sizes too.
"""

from dataclasses import dataclass, replace

from fuzz.generate import packed

# How a tensor's dimensions are laid out, and where its channels are.
IMAGE, PIXELS, LINE, TOKENS, ROWS = "BCHW", "BHWC", "BCT", "BTC", "BC"
CHANNELS = [4, 8, 8, 12, 16, 24, 32]

# {0} and {1} are tensors of one shape, {c} and {d} constants with a value for each channel.
FORMULAS = [
    *("{0}.relu()", "F.gelu({0})", "F.gelu({0}, approximate='tanh')", "F.silu({0})", "F.mish({0})"),
    *("F.softplus({0})", "F.elu({0}, 0.7)", "F.leaky_relu({0}, 0.1)", "F.hardswish({0})", "{0}.abs()"),
    *("{0} * {0}.sigmoid()", "{0} * F.relu6({0} + 3) / 6", "{0} * torch.tanh(F.softplus({0}))"),
    "0.5 * {0} * (1 + torch.erf({0} / 1.41421356))",
    "0.5 * {0} * (1 + torch.tanh(0.79788456 * ({0} + 0.044715 * {0} ** 3)))",
    *("{0} + torch.sin({c} * {0}) ** 2 / ({c} + 1e-9)", "torch.where({0} > 0, {0}, {c} * {0})"),
    *("torch.log({0}.relu() + 0.5)", "torch.sqrt({0} * {0} + 0.1)", "torch.rsqrt({0}.square() + 1.0)"),
    *("torch.exp(-{0}.abs())", "1 - {0}.tanh()", "{0}.clamp(-0.6, 0.8) * {c}", "{0} / (1 + {0}.abs())"),
    *(
        "{0} + {1}",
        "{0} + {1}",
        "({0} + {1}).relu()",
        "{0} - {1}",
        "{0} * {1}.sigmoid()",
        "F.silu({0}) * {1}",
    ),
    *("{1} + {c} * {0}", "{1} + 0.5 * {0}", "torch.maximum({0}, {1})", "torch.add({0}, {1}, alpha=-0.5)"),
    *("torch.where({0} < {1}, {0}, {1})", "{0}.masked_fill({0} < -0.2, -0.2)", "{0} * ({0} > 0)"),
    *("torch.addcmul({1}, {0}, {c})", "({0} + 0) * 1", "{0}.clone().mul_({c}).add_({1}).relu_()"),
]
AFFINE_MAPS = [
    *(
        "{0} * {c} + {d}",
        "({0} - {d}) / {c}",
        "{c} * {0}",
        "{d} - {0} * {c}",
        "-({0} + {d})",
        "{0} / 1.7 + 0.3",
    ),
    *("torch.addcmul({d}, {0}, {c})", "torch.sub({0}, {d}, alpha=2)", "2 - {0}"),
    "{0} * ({c} * ({d} + 1e-5).rsqrt()) + ({d} - {c})",
]
RESIZINGS = {
    LINE: ["'nearest'", "'linear'", "'linear', align_corners=True", "'nearest-exact'"],
    IMAGE: ["'nearest'", "'bilinear'", "'bilinear', align_corners=True", "'bicubic'", "'nearest-exact'"],
}


@dataclass(frozen=True)
class Value:
    name: str
    layout: str
    channels: int
    grid: int  # values with the same one have the same positions
    scale: int = 0  # how often its sides were doubled, less how often they were halved

    def __str__(self):
        return self.name

    @property
    def dim(self):
        return self.layout.index("C")

    @property
    def spatial(self):
        return {IMAGE: 2, LINE: 1}.get(self.layout, 0)


class Architect:
    def __init__(self, rng):
        self.rng = rng
        self.layout = rng.choice([IMAGE, IMAGE, IMAGE, LINE, TOKENS, TOKENS, TOKENS, ROWS])
        self.channels = rng.choice([3, *CHANNELS] if self.layout in (IMAGE, LINE) else CHANNELS)
        self.values = [Value("x", self.layout, self.channels, 0)]
        self.init, self.body, self.features, self.count = [], [], set(), 0

    def shapes(self):
        """That of calibration, then two others. A long sequence is where attention turns to int8."""

        def draw(batches, sides, lengths):
            sizes = {"B": batches, "C": [self.channels], "H": sides, "W": sides, "T": lengths}
            return tuple(self.rng.choice(sizes[axis]) for axis in self.layout)

        return [
            draw([32 if self.layout == ROWS else 3], [8, 9, 12], [24, 33, 33, 130]),
            draw([1], [8, 10, 11, 17], [8, 9, 17, 70]),
            draw([2, 5], [8, 9, 13], [11, 16, 40, 129]),
        ]

    # Bookkeeping

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def local(self, expression):
        name = self.fresh("t")
        self.body.append(f"{name} = {expression}")
        return name

    def define(self, expression, like, **changes):
        """`scale` says that the positions are others."""
        if "scale" in changes:
            changes.setdefault("grid", self.count + 1)
        self.values.append(replace(like, name=self.local(expression), **changes))
        return self.values[-1]

    def module(self, constructor):
        name = self.fresh("self.m")
        self.init.append(f"{name} = {constructor}")
        return name

    def constant(self, *shape, draw="torch.rand({}) + 0.5"):
        return self.module(f"nn.Parameter({draw.format(list(shape))})")

    def per_channel(self, v):
        shape = [v.channels] + [1] * v.spatial
        return self.constant(*[1] * self.rng.choice([0, len(v.layout) - len(shape)]), *shape)

    def choose(self, *options):
        return self.rng.choice(options)

    def partners(self, v, same_channels=True):
        return [
            other
            for other in self.values
            if (other.layout, other.grid) == (v.layout, v.grid)
            and (other.channels == v.channels or not same_channels)
        ]

    # Layers

    def linear(self, v, width):
        if self.rng.random() < 0.85:
            return f"{self.module(f'linear({v.channels}, {width}, {self.rng.random() < 0.8})')}({v})"
        weight = self.constant(width, v.channels, draw=f"torch.randn({{}}) / {v.channels**0.5:.1f}")
        rows = v.layout[:-1].lower()
        equation = self.choose("...i,oi->...o", f"{rows}i,oi->{rows}o")
        return f"torch.einsum('{equation}', [{v}, {weight}])"

    def layer(self, v, width=None):
        width = width or self.choose(v.channels, v.channels, *CHANNELS)
        if not v.spatial:
            return self.define(self.linear(v, width), v, channels=width)
        window, options, source = self.choose(1, 1, 3, 3, 5), "", v
        if width == v.channels and self.rng.random() < 0.3:
            options = f", groups={self.choose(width, width, 2 - width % 2)}"
        # Its sides stay above the padding, which reflection needs.
        mode = self.choose("zeros", "zeros", "reflect", "replicate", "circular") if v.scale >= -1 else "zeros"
        if self.rng.random() < 0.3:
            margins = self.choose([window // 2] * 2, [window - 1, 0] if window < 5 else [1, 3]) * v.spatial
            source = f"F.pad({v}, {margins}, '{mode.replace('zeros', 'constant')}')"
        else:
            options += f", padding={window // 2}, padding_mode='{mode}'"
        halves = v.scale > -1 and self.rng.random() < 0.12
        conv = self.module(f"conv({v.spatial}, {v.channels}, {width}, {window}, {1 + halves}{options})")
        return self.define(f"{conv}({source})", v, channels=width, **{"scale": v.scale - 1} if halves else {})

    def transposed(self, v):
        layer = self.module(f"nn.ConvTranspose{v.spatial}d({v.channels}, {v.channels}, 4, 2, 1)")
        return self.define(f"{layer}({v})", v, scale=v.scale + 1)

    # Pointwise

    def formula(self, v, forms=FORMULAS):
        form = self.rng.choice(forms)
        constants = {name: self.per_channel(v) for name in "cd" if f"{{{name}}}" in form}
        return self.define(form.format(v, self.rng.choice(self.partners(v)), **constants), v)

    def affine(self, v):
        if self.rng.random() < 0.6 or v.layout == PIXELS:
            return self.formula(v, AFFINE_MAPS)
        norm = self.module(f"bn(nn.BatchNorm{max(v.spatial, 1)}d, {v.channels})")
        form = "{}({}.transpose(1, 2)).transpose(1, 2)" if v.layout == TOKENS else "{}({})"
        return self.define(form.format(norm, v), v)

    def prelu(self, v):
        slopes = self.choose(1, v.channels) if v.layout != TOKENS else 1
        return self.define(f"{self.module(f'sloped({slopes})')}({v})", v)

    def gate(self, v):
        wide = self.layer(v, 2 * v.channels)
        if self.rng.random() < 0.3:
            return self.define(f"F.glu({wide}, {v.dim})", wide, channels=v.channels)
        first, second = self.halves(wide)
        return self.define(f"{self.choose('F.silu', 'F.gelu', 'torch.sigmoid')}({first}) * {second}", first)

    def excite(self, v):
        pooled = self.choose(
            f"{v}.mean({list(range(2, 2 + v.spatial))}, keepdim=True)",
            f"F.adaptive_avg_pool{v.spatial}d({v}, {[1] * v.spatial})",
        )
        conv = self.module(f"conv({v.spatial}, {v.channels}, {v.channels}, 1, 1)")
        return self.define(f"{v} * {conv}({pooled}).sigmoid()", v)

    # Moving data

    def halves(self, v):
        half, dim = v.channels // 2, self.choose(v.dim, v.dim - len(v.layout))
        before = ":, " * v.dim
        both = self.choose(
            f"{v}.chunk(2, {dim})",
            f"{v}.split([{half}, {half}], {dim})",
            f"{v}.unflatten({dim}, [2, {half}]).unbind({v.dim})",
            f"{v}[{before}:{half}], {v}[{before}{half}:]",
            f"{v}[{before}::2], {v}[{before}1::2]",
            f"{v}.narrow({dim}, 0, {half}), {v}.narrow({dim}, {half}, {half})",
        )
        parts = [replace(v, name=self.fresh("t"), channels=half) for _ in range(2)]
        self.body.append(f"{parts[0]}, {parts[1]} = {both}")
        self.values += parts
        return parts

    def split(self, v):
        first, second = self.halves(v)
        changed = self.formula(self.layer(second))
        return self.cat(changed, [first, second] if changed.grid == v.grid else [])

    def cat(self, v, others=None):
        others = others or self.rng.choices(self.partners(v, False), k=self.choose(1, 1, 2))
        parts = self.rng.sample([v, *others], 1 + len(others))
        joined = f"torch.cat([{', '.join(map(str, parts))}], {self.choose(v.dim, v.dim - len(v.layout))})"
        return self.define(joined, v, channels=sum(part.channels for part in parts))

    def rearrange(self, v):
        """Something that keeps the shape."""
        forms = [f"{v}.contiguous()", f"{v}.flip([-1])", f"torch.roll({v}, [1], [{self.choose(1, -1)}])"]
        forms.append(f"{v}.transpose(1, -1).contiguous().transpose(1, -1)")
        forms.append(f"{v}.reshape({v}.size(0), -1).view({v}.size())")
        if v.channels % 2 == 0:
            pair = f"{v.dim}, {v.dim + 1}"
            forms += [f"{v}.unflatten({v.dim}, [2, -1]).transpose({pair}).flatten({pair})"] * 2
            forms += [f"F.channel_shuffle({v}, 2)"] * bool(v.spatial)
        return self.define(self.rng.choice(forms), v)

    def as_tokens(self, v):
        """Channels last for some steps, and back."""
        if v.layout == TOKENS:
            inner = self.unit(self.define(f"{v}.transpose(1, 2)", v, layout=LINE))
            return self.define(
                self.choose("{}.transpose(1, 2)", "{}.permute(0, 2, 1)").format(inner), inner, layout=TOKENS
            )
        if v.layout == IMAGE and self.rng.random() < 0.5:
            last = Value(self.local(f"{v}.permute(0, 2, 3, 1)"), PIXELS, v.channels, self.count)
            self.values.append(last)
            last = self.formula(self.layer(self.norm(last), v.channels), AFFINE_MAPS + FORMULAS[:9])
            return self.define(f"{last}.permute(0, 3, 1, 2)", v)
        tokens = self.define(f"{v}.flatten(2).transpose(1, 2)", v, layout=TOKENS, scale=v.scale)
        tokens = self.attention(tokens) if v.channels % 4 == 0 else self.layer(tokens, v.channels)
        sides = ", ".join(f"{v}.size({2 + i})" for i in range(v.spatial))
        return self.define(f"{tokens}.transpose(1, 2).reshape({v}.size(0), -1, {sides})", v)

    def shuffle_pixels(self, v):
        channels = self.choose(1, 3, 4, 8)
        wide = self.layer(v, 4 * channels)
        return self.define(f"F.pixel_shuffle({wide}, 2)", wide, channels=channels, scale=wide.scale + 1)

    # Pools, resizing and norms

    def pool(self, v):
        kind = f"F.{self.choose('max', 'avg')}_pool{v.spatial}d"
        if v.scale < 0 or self.rng.random() < 0.4:
            return self.define(f"{kind}({v}, 3, 1, 1)", v)
        forms = [f"{kind}({v}, 2)", f"{kind}({v}, 3, 2, 1)", f"{kind}({v}, 2, ceil_mode=True)"]
        forms.append(f"F.avg_pool{v.spatial}d({v}, 3, 2, 1, count_include_pad=False)")
        forms.append(f"F.adaptive_avg_pool{v.spatial}d({v}, {[4, 5][: v.spatial]})")
        return self.define(self.rng.choice(forms), v, scale=-1)

    def resize(self, v):
        mode = self.rng.choice(RESIZINGS[v.layout])
        target = self.rng.choice([other for other in self.values if other.layout == v.layout])
        if v.scale < 1 and target.grid == v.grid:
            factor = 2.0 if "nearest" in mode else self.choose(2.0, 1.5)
            return self.define(
                f"F.interpolate({v}, scale_factor={factor}, mode={mode})", v, scale=v.scale + 1
            )
        sides = ", ".join(f"{target}.size({2 + i})" for i in range(v.spatial))
        resized = f"F.interpolate({v}, size=[{sides}], mode={mode})"
        return self.define(resized, v, grid=target.grid, scale=target.scale)

    def norm(self, v):
        if v.channels < 8:
            return self.affine(v)
        if v.spatial and self.rng.random() < 0.75:
            constructor = self.choose(
                f"nn.InstanceNorm{v.spatial}d({v.channels}, affine={self.choose(True, False)})",
                f"nn.GroupNorm({self.choose(1, 2 - v.channels % 2)}, {v.channels})",
            )
            return self.define(f"{self.module(f'varied({constructor})')}({v})", v)
        if not v.spatial and self.rng.random() < 0.6:
            constructor = f"nn.{self.choose('LayerNorm', 'LayerNorm', 'RMSNorm')}({v.channels}, eps=1e-5)"
            return self.define(f"{self.module(f'varied({constructor})')}({v})", v)
        dim = v.dim if v.spatial else -1
        centred = self.choose(v.name, None) or self.local(f"{v} - {v}.mean({dim}, keepdim=True)")
        variance = self.local(f"{centred}.pow(2).mean({dim}, keepdim=True) + 1e-2")
        normed = self.choose(f"{centred} * torch.rsqrt({variance})", f"{centred} / torch.sqrt({variance})")
        return self.define(f"{self.per_channel(v)} * ({normed})", v)

    def softmax(self, v):
        return self.define(f"{v}.{self.choose('softmax', 'log_softmax')}({self.choose(v.dim, -1, 1)})", v)

    def summarize(self, v):
        dims = [i for i, axis in enumerate(v.layout) if axis in "HWT"]
        pooled = self.choose(f"{v}.mean({dims})", f"{v}.amax({dims})")
        return self.layer(self.define(pooled, v, layout=ROWS, scale=0))

    # Attention

    def heads(self, v, count):
        """The query, key and value, each [batch, heads, tokens, width]."""
        names, width = [self.fresh("t") for _ in range(3)], v.channels // count
        if self.rng.random() < 0.4:
            for name in names:
                split = self.choose(
                    f"view({v}.size(0), {v}.size(1), {count}, -1)", f"unflatten(-1, [{count}, {width}])"
                )
                self.body.append(f"{name} = {self.linear(v, v.channels)}.{split}.transpose(1, 2)")
            return names
        whole = self.local(self.linear(v, 3 * v.channels))
        stacked = f"{whole}.reshape({v}.size(0), {v}.size(1), 3, {count}, {width}).permute(2, 0, 3, 1, 4)"
        if self.rng.random() < 0.3:
            stacked = self.local(stacked)
            parts = ", ".join(f"{stacked}[{i}]" for i in range(3))
        else:
            by_head = f"{whole}.view({v}.size(0), -1, {count}, {3 * width}).transpose(1, 2).chunk(3, -1)"
            parts = self.choose(f"{stacked}.unbind(0)", by_head)
        self.body.append(f"{', '.join(names)} = {parts}")
        return names

    def bias(self, v, count):
        """Something to add to the scores, or None."""
        kind = self.choose(None, None, "distance", "table", "causal")
        if not kind:
            return None
        positions = self.local(f"torch.arange({v}.size(1))")
        offsets = self.local(f"{positions}[None, :] - {positions}[:, None]")
        if kind == "table":
            return f"{self.constant(7, count)}[{offsets}.clamp(-3, 3) + 3].permute(2, 0, 1)"
        return (
            f"{offsets}.abs().float() * -0.05"
            if kind == "distance"
            else f"({offsets}.float() * 0).masked_fill({offsets} > 0, -torch.inf)"
        )

    def attention(self, v):
        count = self.choose(1, 2, 2, 4) if v.channels > 4 else 1
        if self.rng.random() < 0.12:
            layer = self.module(f"nn.MultiheadAttention({v.channels}, {count}, batch_first=True)")
            return self.define(f"{layer}({v}, {v}, {v}{self.choose('', ', need_weights=False')})[0]", v)
        (q, k, values), bias = self.heads(v, count), self.bias(v, count)
        scale = self.choose(
            "* 0.4", "/ 2.5", f"* {q}.size(-1) ** -0.5", f"/ torch.tensor({v.channels}.0).sqrt()"
        )
        form = self.choose("fused", "matmul", "matmul", "einsum", "bmm", "baddbmm")
        plus = f" + {bias}" if bias else ""
        if form == "fused":
            mixed = f"F.scaled_dot_product_attention({q}, {k}, {values}, {bias})"
        elif form == "einsum":
            weights = self.local(f"(torch.einsum('bhid,bhjd->bhij', [{q}, {k}]) {scale}{plus}).softmax(-1)")
            mixed = f"torch.einsum('bhij,bhjd->bhid', [{weights}, {values}])"
        elif form == "matmul":
            scores = self.choose(
                f"({q} {scale}) @ {k}.transpose(-2, -1)", f"{q} @ {k}.transpose(2, 3) {scale}"
            )
            weights = self.local(f"({scores}{plus}).softmax({self.choose(-1, 3)})")
            mixed = f"({weights} @ {values})"
        else:
            factors = f"{q}.flatten(0, 1), {k}.flatten(0, 1).transpose(1, 2)"
            if form == "baddbmm":
                scores = (
                    f"torch.baddbmm({v}[:1, None, :, 0], {factors}, beta={self.choose(0, 1, 0.5)}, alpha=0.4)"
                )
            elif bias:
                scores = f"(torch.bmm({factors}).unflatten(0, [-1, {count}]) {scale}{plus}).flatten(0, 1)"
            else:
                scores = f"torch.bmm({factors}) {scale}"
            weights = self.local(f"({scores}).softmax(-1)")
            mixed = f"torch.bmm({weights}, {values}.flatten(0, 1)).unflatten(0, [-1, {count}])"
        joined = self.choose(
            "flatten(2)", f"reshape({v}.size())", f"contiguous().view({v}.size(0), -1, {v.channels})"
        )
        return self.define(f"{mixed}.transpose(1, 2).{joined}", v)

    def product(self, v):
        """Batched products that are no attention."""
        other = self.rng.choice(self.partners(v))
        gram = self.choose(f"torch.einsum('btc,btd->bcd', [{v}, {other}])", f"{v}.transpose(1, 2) @ {other}")
        gram = self.local(f"{gram} / {v}.size(1)")
        forms = [
            "torch.bmm({}, {})",
            "torch.einsum('btc,bcd->btd', [{}, {}])",
            "torch.einsum('...tc,...dc->...td', [{}, {}])",
        ]
        return self.define(self.rng.choice(forms).format(v, gram), v)

    # The whole module

    def unit(self, v):
        v = self.layer(v)
        for step, chance in ((self.affine, 0.3), (self.norm, 0.15), (self.formula, 0.55)):
            v = step(v) if self.rng.random() < chance else v
        return v

    def steps_for(self, v):
        """Each with its weight."""
        narrow, grows = v.channels <= 32, v.scale < 1
        steps = {self.unit: 8, self.formula: 3, self.affine: 1.5, self.norm: 1.5, self.rearrange: 1.5}
        steps |= {self.prelu: 0.7, self.softmax: 0.4, self.gate: narrow, self.cat: 1.5 * narrow}
        steps[self.split] = 1.5 * (narrow and v.channels % 2 == 0)
        if v.layout != ROWS:
            steps |= {self.as_tokens: 1.5 * grows, self.summarize: 0.4}
        if v.spatial:
            steps |= {self.pool: 2, self.resize: 2, self.excite: 0.7, self.transposed: 0.5 * grows}
            steps[self.shuffle_pixels] = v.layout == IMAGE and grows
        if v.layout == TOKENS:
            steps |= {self.attention: 6 * (v.channels % 4 == 0), self.product: 0.7}
        return steps

    def write(self):
        v = self.values[0] if self.rng.random() < 0.3 else self.unit(self.values[0])
        for _ in range(self.rng.randint(2, 5)):
            steps = self.steps_for(v)
            (step,) = self.rng.choices(list(steps), list(steps.values()))
            self.features.add(step.__name__)
            v = step(v)
        results = [self.layer(v) if self.rng.random() < 0.6 or len(self.init) < 2 else v]
        if self.rng.random() < 0.2:
            results.append(self.rng.choice(self.values))
        lines = [*self.body, f"return {packed('tuple', [value.name for value in results])}"]
        init, body = ("\n".join(f"        {line}" for line in part) for part in (self.init, lines))
        return (
            "import torch\nimport torch.nn.functional as F\n"
            "from fuzz.parts import conv, linear, sloped, varied\n"
            "from support import bn\nfrom torch import nn\n\n\n"
            f"class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n{init}\n\n"
            f"    def forward(self, x):\n{body}\n"
        )
