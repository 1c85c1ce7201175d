"""Elementwise and shape operators."""

import torch
import torch.nn.functional as F
from support import batches, chain, conv, fc, images, module, rows, script, with_each
from torch import nn

from conformance.cases import ADD, CAT, CONV2D, LINEAR, MUL, case, traced


@case(kernels={LINEAR: 1})
def clamp_min_only():
    """clamp with no upper bound works."""

    def forward(self, x):
        return self.a(x).clamp(min=0.1)

    return script(forward), rows()


@case(kernels={LINEAR: 1})
def clamp_max_only_traced():
    """A traced clamp with no lower bound works."""

    def forward(self, x):
        return self.a(x).clamp(max=0.5)

    return traced(module(forward), rows())


@case(kernels={LINEAR: 1})
def clamp_epsilon_before_log():
    """A small lower bound is not rounded to zero, so the log stays finite."""

    def forward(self, x):
        return self.a(x).sigmoid().clamp(1e-4, 1.0).log().isfinite()

    return script(forward), [(20 * x,) for (x,) in rows()]


@case(kernels={CONV2D: 2})
def hardtanh_and_relu6():
    """Hardtanh and in-place ReLU6 between convs are right."""
    return chain(conv(), nn.ReLU6(inplace=True), conv(), nn.Hardtanh(-0.5, 0.5)), images()


@case(kernels={LINEAR: 1, ADD: 1, MUL: 1, CAT: 1})
def same_tensor_twice():
    """add, mul and cat accept the same tensor on both sides."""

    def forward(self, x):
        y = self.a(x)
        return [y + y, y * y, torch.cat([y, y])]

    return script(forward), rows()


@case(kernels={LINEAR: 2})
def add_alpha():
    """The alpha of torch.add is honoured."""

    def forward(self, x):
        y = self.a(x)
        return [torch.add(y, self.b(x), alpha=3), torch.add(y, 1.0, alpha=-2)]

    return script(forward), rows()


def scalar_arithmetic():
    def forward(self, x):
        y = self.a(x)
        return [self.b(y * -0.5 + 3.0), y * 0.0]

    return module(forward), rows()


@case(kernels={LINEAR: 2})
def scalar_add_mul():
    """Adding and multiplying by scalars, negative and zero included, is right."""
    model, inputs = scalar_arithmetic()
    return torch.jit.script(model), inputs


@case(kernels={CONV2D: 2})
def broadcast_small_operand_first():
    """add and mul broadcast their first operand, as in a squeeze-excite gate."""

    def forward(self, x):
        y = self.a(x)
        gate = self.b(F.adaptive_avg_pool2d(y, 1)).sigmoid()
        return [gate * y, gate + y]

    return script(forward, a=conv(), b=conv(1, 0)), images()


@case(kernels={LINEAR: 1})
def integer_arithmetic():
    """Integer tensors pass through add, mul and cat exactly."""

    def forward(self, x, ids):
        return self.a(x), torch.cat([ids + ids, ids * ids])

    return script(forward), with_each(rows(), torch.arange(300))


@case(kernels={LINEAR: 1})
def integer_shape_math_traced():
    """Traced arithmetic on sizes is not quantized."""

    def forward(self, x):
        return self.a(x.view(x.size(0) * x.size(1), 8))

    return traced(module(forward), batches(3, 5, 8))


@case(kernels={LINEAR: 2})
def bool_mask_multiply():
    """An activation can be multiplied by a boolean mask."""

    def forward(self, x, keep):
        return self.b(self.a(x) * keep)

    return script(forward), with_each(rows(), torch.rand(16, 1) > 0.3)


def masked_softmax(fill):
    def forward(self, x, mask):
        return self.b((self.a(x) + mask).softmax(-1))

    return script(forward), with_each(batches(8, 8), torch.full((8, 8), fill).triu(1))


@case(kernels={LINEAR: 2})
def mask_minus_infinity():
    """An additive -inf mask before softmax is applied in float."""
    return masked_softmax(float("-inf"))


@case(kernels={LINEAR: 2})
def mask_minus_10000():
    """An additive -10000 mask before softmax does not flatten the scores."""
    return masked_softmax(-1e4)


@case(kernels={LINEAR: 1})
def float64_side_path():
    """float64 and float16 tensors elsewhere in the model keep their type."""

    def forward(self, x):
        y = self.a(x)
        return y + x.double(), torch.cat([x.half(), x.half()])

    return script(forward), rows()


@case(expects="either", word="float32")
def float64_model():
    """A float64 model gives float64 results or is refused."""
    return chain(fc().double()), [(x.double(),) for (x,) in rows()]


@case(kernels={LINEAR: 1})
def like_factories():
    """The *_like factories give float tensors for a quantized value."""

    def forward(self, x):
        y = self.a(x)
        noise = torch.randn_like(y).abs() >= 0
        return (
            torch.zeros_like(y),
            torch.ones_like(y),
            torch.full_like(y, 9.0),
            torch.empty_like(y).fill_(7.0),
            noise,
        )

    return script(forward), rows()


@case(kernels={CONV2D: 1, LINEAR: 1})
def view_after_conv():
    """view works after a conv although the quantized kernel returns channels-last memory."""

    def forward(self, x):
        y = F.max_pool2d(self.a(x).relu(), 2)
        return self.b(y.view(y.size(0), -1))

    return script(forward, a=conv(), b=nn.Linear(64, 8)), images()


@case(kernels={LINEAR: 2})
def maximum_of_two():
    """torch.max of two activations (maxout) works."""

    def forward(self, x):
        return torch.max(self.a(x), self.b(x))

    return script(forward), rows()


@case(kernels={LINEAR: 2})
def chunk_and_stack():
    """Tensors with different ranges can be split and stacked."""

    def forward(self, x):
        p, q = self.a(x).chunk(2, 1)
        return [torch.stack([p, q]), torch.stack([self.b(x * 20), x])]

    return script(forward), rows()


@case(kernels={LINEAR: 2})
def stack_different_ranges():
    """stack does not force the first input's range on the others."""

    def forward(self, x, y):
        return torch.stack([self.a(x), self.b(y)])

    return script(forward), with_each(rows(), 10 * torch.randn(16, 8))


@case(kernels={LINEAR: 1})
def mean_of_many():
    """A mean far smaller than its inputs is not rounded to their step."""

    def forward(self, x):
        return self.a(x).mean(0)

    return script(forward, a=nn.Linear(8, 8, bias=False)), batches(1024, 8)


@case(kernels={CONV2D: 2})
def upsample_nearest():
    """A scripted nearest-neighbour Upsample between two convs works."""
    return chain(conv(), nn.Upsample(scale_factor=2.0), conv()), images()


@case(kernels={CONV2D: 1})
def upsample_bicubic():
    """Bicubic upsampling has no quantized kernel and runs in float."""
    return chain(conv(), nn.Upsample(scale_factor=2.0, mode="bicubic")), images()


@case(kernels={CONV2D: 1})
def pool_divisor_override():
    """Sum pooling (divisor_override=1) can exceed its input's range."""
    return chain(conv(), nn.ReLU(), nn.AvgPool2d(4, divisor_override=1)), images()


@case(kernels={LINEAR: 2})
def activations():
    """ELU, leaky ReLU, Hardswish and LayerNorm between layers are right."""
    return chain(fc(), nn.ELU(), nn.LeakyReLU(0.2), nn.Hardswish(), nn.LayerNorm(8), fc()), rows()
