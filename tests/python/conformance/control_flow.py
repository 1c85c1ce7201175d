"""Control flow."""

import torch
from support import rows, script, with_each

from conformance.cases import DYNAMIC, LINEAR, case


@case(kernels={LINEAR: 4})
def if_two_outputs():
    """Layers before and after a branch with two outputs are quantized."""

    def forward(self, x, flag: bool):
        p, q = self.a(x), self.b(x)
        if flag:
            u, v = p.relu(), q
        else:
            u, v = q.relu(), p
        return [self.a(u), self.b(v)]

    return script(forward), with_each(rows(), True, False)


@case(kernels={LINEAR: 2})
def if_output_has_float_user():
    """A branch result feeds both a quantized layer and a float op."""

    def forward(self, x, flag: bool):
        y = self.a(x) if flag else x.sin()
        return self.b(y), y.exp()

    return script(forward), with_each(rows(), True, False)


@case(kernels={LINEAR: 1}, calibrate=slice(2))
def if_branch_never_calibrated():
    """A branch that calibration never took stays right instead of getting scale 1."""

    def forward(self, x, flag: bool):
        return self.a(x) if flag else self.b(x)

    return script(forward), with_each(rows(), True, False)


@case(kernels={LINEAR: 2})
def loop_carried():
    """A layer inside a loop is quantized, for any trip count including zero."""

    def forward(self, x, n: int):
        h = self.a(x)
        for _ in range(n):
            h = self.b(h).tanh()
        return h

    return script(forward), with_each(rows(), 3, 1, 0)


@case(kernels={LINEAR: 2})
def with_no_grad_block():
    """A layer inside a with block is quantized."""

    def forward(self, x):
        with torch.no_grad():
            y = self.a(x)
        return self.b(y)

    return script(forward), rows()


@case(mode="dynamic", kernels={DYNAMIC: 1})
def loop_dynamic():
    """A layer inside a loop is quantized dynamically."""

    def forward(self, x, n: int):
        for _ in range(n):
            x = self.a(x)
        return x

    return script(forward), with_each(rows(), 2, 0)
