"""How the time to quantize grows with the number of Linear+ReLU layers, beside torch's.

    python benchmarks/scaling.py [--layers 200 400 800] [--tools jitquant torch]

"flat" is one graph that holds every layer, and "nested" a tree of submodules. "pass" is
InsertQuantDeQuant alone on a module that torch prepared; "pipeline" is quantize_jit or
quantize_dynamic_jit. Times are process CPU seconds. Growth is the time per layer at the largest size
over that at the smallest, so 1.0 is linear.
"""

import argparse
import itertools
import time
import warnings

import torch
from measure import machine, print_header, print_row
from torch import nn
from torch.ao import quantization as aq

import jitquant

WIDTH = 16
APIS = {"jitquant": jitquant, "torch": aq}
QCONFIGS = {"static": {"": aq.default_qconfig}, "dynamic": {"": aq.default_dynamic_qconfig}}


class Flat(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers
        for i in range(layers):
            layer = nn.Linear(WIDTH, WIDTH)
            self.register_parameter(f"weight{i}", layer.weight)
            self.register_parameter(f"bias{i}", layer.bias)

    def forward(self, x):
        for i in range(self.layers):
            x = nn.functional.linear(x, getattr(self, f"weight{i}"), getattr(self, f"bias{i}")).relu()
        return x


def build(shape, layers):
    if shape == "flat":
        return torch.jit.trace(Flat(layers).eval(), torch.randn(4, WIDTH), check_trace=False)
    pairs = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(layers)]
    groups = [nn.Sequential(*pairs[i : i + 10]) for i in range(0, layers, 10)]
    return torch.jit.script(nn.Sequential(*groups).eval())


def calibrate(model, x):
    model(x)


def seconds(call, *args):
    start = time.process_time()
    call(*args)
    return time.process_time() - start


def time_pass(model, mode, tools):
    if mode == "static":
        prepared, quant_type = aq.prepare_jit(model, QCONFIGS[mode]), aq.QuantType.STATIC
        calibrate(prepared, torch.randn(4, WIDTH))
    else:
        prepared, quant_type = aq.prepare_dynamic_jit(model, QCONFIGS[mode]), aq.QuantType.DYNAMIC
    passes = {
        "jitquant": jitquant.passes.insert_quant_dequant,
        "torch": torch._C._jit_pass_insert_quant_dequant,
    }
    return {tool: seconds(passes[tool], prepared._c, "forward", False, False, quant_type) for tool in tools}


def time_pipeline(model, mode, tools):
    if mode == "dynamic":
        return {tool: seconds(APIS[tool].quantize_dynamic_jit, model, QCONFIGS[mode]) for tool in tools}
    x = torch.randn(4, WIDTH)
    return {tool: seconds(APIS[tool].quantize_jit, model, QCONFIGS[mode], calibrate, [x]) for tool in tools}


@torch.no_grad()
def main():
    steps = {"pass": time_pass, "pipeline": time_pipeline}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[200, 400, 800])
    for option, choices in (
        ("tools", APIS),
        ("shapes", ["flat", "nested"]),
        ("modes", QCONFIGS),
        ("steps", steps),
    ):
        parser.add_argument(f"--{option}", nargs="+", choices=list(choices), default=list(choices))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sizes = sorted(options.layers)

    print(machine())
    print_header("Step", "Mode", "Shape", "Tool", *(f"{n} layers" for n in sizes), "Growth", "Over torch")
    models = {shape: [build(shape, n) for n in sizes] for shape in options.shapes}
    for step, mode, shape in itertools.product(options.steps, options.modes, options.shapes):
        steps[step](build(shape, 2), mode, options.tools)  # compiles the observers
        times = [steps[step](model, mode, options.tools) for model in models[shape]]
        first, last = times[0], times[-1]
        for tool in options.tools:
            growth = last[tool] / sizes[-1] / (first[tool] / sizes[0])
            lead = f"{last['torch'] / last[tool]:.1f}x" if tool != "torch" and "torch" in last else ""
            print_row(step, mode, shape, tool, *(f"{t[tool]:.2f}" for t in times), f"{growth:.2f}", lead)


if __name__ == "__main__":
    main()
