"""Where a native model spends its time, and how near its kernels come to this CPU's limit."""

import math
from collections import Counter

from limits import limits
from measure import print_header, print_row
from torch.utils._python_dispatch import TorchDispatchMode

import jitquant


def block_multiply_adds(sizes, geometries):
    """The work of convolutions that feed each other."""
    work = 0
    for _, _, groups, inputs, outputs, *windows in filter(None, geometries):
        axes = [windows[first : first + 5] for first in range(0, len(windows), 5)]
        extents = [
            (extent + before + after - dilation * (size - 1) - 1) // stride + 1
            for extent, (size, stride, dilation, before, after) in zip(sizes[-len(axes) :], axes, strict=True)
        ]
        sizes = [*sizes[: -len(axes) - 1], outputs, *extents]
        work += math.prod(sizes) * inputs // groups * math.prod(windows[::5])
    return work


def multiply_adds(name, args, result):
    """The work in one call of an op that multiplies matrices, and 0 for other ops."""
    if name == "jitquant::linear":
        return result.numel() * args[5]
    if name == "jitquant::matmul":
        return result.numel() * args[0].size(-1)
    if name == "jitquant::conv":
        transposed, _, groups, _, outputs, *windows = args[5]
        if transposed:
            return args[0].numel() * outputs // groups * math.prod(windows[::5])
        return block_multiply_adds(args[0].shape, [args[5]])
    if name == "jitquant::conv_block":
        return block_multiply_adds(args[0].shape, args[5:20:7])
    if name == "jitquant::attention":
        return (args[0].numel() + result.numel()) * args[1].size(-2)
    if name in ("jitquant::recurrent", "jitquant::cell"):
        return args[0][..., 0].numel() * args[4 if name == "jitquant::recurrent" else 3].numel()
    return 0


class CountWork(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.work[op._schema.name] += multiply_adds(op._schema.name, args, result)
        return result


def work_of(model, inputs):
    """The multiply-adds of each op."""
    with CountWork() as counter:
        for args in inputs:
            model(*args)
    return counter.work


def share_in_torch(model, inputs):
    return jitquant.profile(model, inputs).share_outside_kernels


def print_profile(name, model, inputs, top=8):
    work, peak = work_of(model, inputs), limits().multiply_adds

    print_header(f"Op in {name}", "Calls", "ms", "Share", "G multiply-adds/s", f"Of {peak / 1e9:.0f} G/s")
    for op in jitquant.profile(model, inputs).ops[:top]:
        rate = work[op.op] / len(inputs) / op.ms * 1e3
        rates = (f"{rate / 1e9:.1f}", f"{rate / peak:.0%}") if rate else ("", "")
        print_row(op.op, f"{op.calls:.0f}", f"{op.ms:.3f}", f"{op.share:.0%}", *rates)
