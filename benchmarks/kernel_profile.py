"""Where a quantized model spends its time, and how near its kernels come to this CPU's best."""

import functools
from collections import Counter

import torch
from measure import in_turns, print_header, print_row
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

ATTENTION = "aten::scaled_dot_product_attention"


@functools.cache
def best_rate():
    """The most multiply-adds a second on one thread, among large int8 products and convolutions."""
    ops, rates = torch.ops.quantized, []
    for kernel, pack, weight, x in [
        *((ops.linear, ops.linear_prepack, (n, n), (n, n)) for n in (512, 1024)),
        *((ops.conv2d, pack_conv, (c, c, 3, 3), (1, c, n, n)) for c, n in ((128, 58), (256, 30))),
    ]:
        weight = torch.quantize_per_tensor(torch.randn(weight), 0.1, 0, torch.qint8)
        x = torch.quantize_per_tensor(torch.rand(x).movedim(1, -1).contiguous(), 0.1, 0, torch.quint8)
        args = (x.movedim(-1, 1), pack(weight), 1.0, 128)
        rates.append(kernel(*args).numel() * weight[0].numel() / in_turns({"": kernel}, [args], 1)[""] * 1000)
    return max(rates)


def pack_conv(weight):
    return torch.ops.quantized.conv2d_prepack(weight, None, [1, 1], [0, 0], [1, 1], 1)


def multiply_adds(name, args, result):
    """The work in one call of an op that multiplies matrices, and 0 for other ops."""
    ops = torch.ops.quantized
    if name.startswith("quantized::linear") and "pack" not in name:
        return result.numel() * args[0].size(-1)
    if name.startswith("quantized::conv") and "pack" not in name:
        packed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
        positions = args[0] if "transpose" in name else result
        return positions.numel() * packed.unpack()[0][0].numel()
    if name in ("aten::quantized_lstm", "aten::quantized_gru"):
        cells = next(arg for arg in args if isinstance(arg, list) and isinstance(arg[0], torch.ScriptObject))
        packed = [weights for cell in cells for weights in cell.__getstate__()[0][4]]
        return args[0][..., 0].numel() * sum(ops.linear_unpack(p)[0].numel() for p in packed)
    if name == ATTENTION:
        return 2 * args[0].numel() * args[1].size(-2)
    if name.endswith("_cell_dynamic"):
        return args[0][..., 0].numel() * sum(ops.linear_unpack(p)[0].numel() for p in args[2:4])
    return 0


class CountWork(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = ATTENTION if "scaled_dot_product" in op._schema.name else op._schema.name
        self.work[name] += multiply_adds(name, args, result)
        return result


def print_profile(name, model, inputs, top=8):
    for args in inputs * 3:
        model(*args)
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        for args in inputs:
            model(*args)
    # An op is charged with the ops that it calls, so only those that the graph calls are listed.
    microseconds, calls = Counter(), Counter()
    for event in recording.events():
        parent = event.cpu_parent
        if "::" in event.name and (parent is None or "::" not in parent.name):
            microseconds[event.name] += event.cpu_time_total
            calls[event.name] += 1
    with CountWork() as counter:
        for args in inputs:
            model(*args)

    print_header(
        f"Op in {name}", "Calls", "ms", "Share", "G multiply-adds/s", f"Of {best_rate() / 1e9:.0f} G/s"
    )
    for op, spent in microseconds.most_common(top):
        rate = counter.work[op] / spent * 1e6
        rates = (f"{rate / 1e9:.1f}", f"{rate / best_rate():.0%}") if rate else ("", "")
        share = spent / microseconds.total()
        print_row(op, calls[op] // len(inputs), f"{spent / 1000 / len(inputs):.3f}", f"{share:.0%}", *rates)
