"""Mutation and aliasing."""

import torch
import torch.nn.functional as F
from support import rows, script, with_each

from conformance.cases import DYNAMIC, LINEAR, case


@case(kernels={LINEAR: 2})
def inplace_add_statement():
    """y.add_(z) as a statement is seen by later readers of y."""

    def forward(self, x):
        y = self.a(x)
        y.add_(self.b(x))
        return y

    return script(forward), rows()


@case(kernels={LINEAR: 2})
def inplace_sigmoid_tanh():
    """sigmoid_ and tanh_ work on a layer's output."""

    def forward(self, x):
        return [self.a(x).sigmoid_(), self.b(x).tanh_()]

    return script(forward), rows()


@case(kernels={LINEAR: 2})
def inplace_slice_assignment():
    """Assigning to a slice between two layers is not lost."""

    def forward(self, x):
        y = self.a(x)
        y[:, :4] = 0.0
        return self.b(y)

    return script(forward), rows()


@case(kernels={LINEAR: 1})
def inplace_on_argument():
    """A change to an argument reaches the caller."""

    def forward(self, x):
        y = self.a(x)
        x.zero_()
        return y

    return script(forward), rows()


def mutated_between_layers():
    def forward(self, x):
        h = x.sin()
        y = self.a(h)
        h.neg_()
        return [y, self.b(h)]

    return script(forward), rows()


@case(kernels={LINEAR: 2})
def inplace_between_uses():
    """A tensor changed between two layers is quantized afresh for the second."""
    return mutated_between_layers()


@case(mode="dynamic", kernels={DYNAMIC: 2})
def inplace_between_uses_dynamic():
    """Dynamic quantization also sees a tensor changed between two layers."""
    return mutated_between_layers()


@case(kernels={LINEAR: 1})
def list_appends_mixed():
    """A list may be appended both quantized and float tensors."""

    def forward(self, x):
        parts = []
        parts.append(self.a(x))
        parts.append(x.sin())
        return torch.cat(parts, 1)

    return script(forward), rows()


@case(kernels={LINEAR: 2})
def state_buffer_accumulates():
    """A buffer updated in place carries state from call to call."""

    def forward(self, x, reset: bool):
        if reset:
            self.total.zero_()
        self.total.add_(self.a(x))
        return self.b(self.total)

    return script(forward, total=torch.zeros(16, 8)), with_each(rows(), True, False)


@case(mode="dynamic", kernels={DYNAMIC: 1})
def state_weight_mutated():
    """A weight that forward changes cannot use a range measured once."""

    def forward(self, x):
        self.w.mul_(2.0)
        return F.linear(self.a(x), self.w)

    return script(forward, w=torch.randn(8, 8)), rows()
