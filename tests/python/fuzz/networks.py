"""Random networks of the parts that fuse. Each is calibrated at one size, and run at others too."""

import itertools
import math
import random
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from support import compare, function, kernels, reloaded, run, unoptimized
from torch.utils._pytree import tree_leaves

from fuzz.architectures import Architect
from fuzz.flows import QUANTIZE_OPTIONS, quantized
from fuzz.oracle import thresholds
from fuzz.program import Program, capture

FORMS = {"traced": 5, "scripted": 3, "traced frozen": 0.5, "scripted frozen": 0.5, "traced reloaded": 1}
FLOWS = QUANTIZE_OPTIONS | {"native_dynamic": {"backend": "native", "mode": "dynamic"}}
CALIBRATION_INPUTS = 2
# For the inputs that calibration has not seen.
MAX_UNSEEN_THRESHOLD = 22  # dB
# The native backend leaves ops on small tensors to torch, so most calibrations have this many positions.
LARGE = 2500


@dataclass
class Network(Program):
    layout: str


def attempt(seed, rng, form):
    architect = Architect(rng)
    source = architect.write()
    torch.manual_seed(rng.getrandbits(32))
    eager = function(source)().eval()
    first, *others = architect.shapes()
    inputs = [(torch.randn(first),) for _ in range(CALIBRATION_INPUTS)]
    inputs += [(torch.randn(shape) * 0.8,) for shape in others]
    want = run(eager, inputs)
    try:
        least = thresholds(eager, inputs, want, rng, inputs[:CALIBRATION_INPUTS], trials=1)
    except AssertionError:  # rounding took an epsilon away, and gave NaN
        return None
    if least is None:
        return None
    for path in least:
        if "args" not in path and int(path.partition("#")[2][0]) >= CALIBRATION_INPUTS:
            least[path] = min(least[path], MAX_UNSEEN_THRESHOLD)
    model = capture(eager, form, inputs)
    with unoptimized(model):
        if min(compare(want, run(model, inputs)))[0] < 80:  # the trace holds for its own sizes only
            return None
    return Network(seed, source, form, architect.features, model, inputs, want, least, architect.layout)


def network(seed):
    rng = random.Random(seed)
    (form,) = rng.choices(list(FORMS), list(FORMS.values()))
    return next(filter(None, (attempt(seed, rng, form) for _ in itertools.count())))


def flows_for(seed):
    others = {0: "auto", 1: "native_dynamic", 2: "forced_static"}
    return ["native" if seed % 4 else "native_static", *filter(None, [others.get(seed % 7)])]


def calibration(network):
    """Repeating the batch changes no range."""
    inputs = [x for (x,) in network.inputs[:CALIBRATION_INPUTS]]
    positions = inputs[0].numel() // inputs[0].size(network.layout.index("C"))
    copies = math.ceil(LARGE / positions) if network.seed % 5 else 1
    return [torch.cat([x] * copies) for x in inputs]


def nearly_like(x, network):
    """The same values with one more sample, and one more position along each axis."""
    for dim, axis in enumerate(network.layout):
        x = x if axis == "C" else torch.cat([x, x.narrow(dim, 0, 1)], dim)
    return x


def quantize(network, inputs, flow):
    return reloaded(quantized(network.model, inputs, validation=network.inputs[:1], **FLOWS[flow]).module)


@torch.no_grad()
def check(network, flow):
    # The optimizing executor takes most of the time otherwise, so only some networks meet it.
    with nullcontext() if network.seed % 11 == 0 else unoptimized(network.model):
        result = quantize(network, calibration(network), flow)
        results = run(result, network.inputs)
        network.check({f"forward#{i}": results[f"forward#{i}"] for i in range(CALIBRATION_INPUTS)})
        try:
            network.check(results)
        except AssertionError:
            # A maximum, a mean or a softmax over positions has another range at another length, which ranges
            # for each channel clip. Then sizes near those of the test must be enough to calibrate on.
            nearby = [nearly_like(x, network) for (x,) in network.inputs[CALIBRATION_INPUTS:]]
            result = quantize(network, calibration(network) + nearby, flow)
            network.check(run(result, network.inputs))
        for args in network.inputs[1:]:
            for want, got in zip(
                *(tree_leaves(model(*args)) for model in (network.model, result)), strict=True
            ):
                assert got.is_contiguous() or not want.is_contiguous(), "only float's result is contiguous"
    if flow.startswith("native"):
        assert all(kind.startswith("jitquant::") for kind in kernels(result))
