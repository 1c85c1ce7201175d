"""A seed's program: its source, its TorchScript form, its inputs and its right answers."""

import copy
import itertools
import random
from dataclasses import dataclass

import torch
from support import compare, function, reloaded, run

from fuzz.generate import Writer
from fuzz.oracle import thresholds

FORMS = {
    "scripted": 5,
    "traced": 2,
    "scripted frozen": 1,
    "traced frozen": 0.5,
    "scripted reloaded": 1.5,
    "traced reloaded": 0.5,
}
CALLS = [(0.0, True, 2), (0.5, False, 1), (0.5, True, 0), (0.5, False, 3)]  # keep, flag, n


@dataclass
class Program:
    seed: int
    source: str
    form: str
    features: set
    model: torch.jit.ScriptModule
    inputs: list
    want: dict
    thresholds: dict

    def __str__(self):
        shapes = dict.fromkeys(str(tuple(args[0].shape)) for args in self.inputs)
        return f"# seed {self.seed}, {self.form}; the inputs are {', '.join(shapes)}\n{self.source}"

    def check(self, results):
        for ratio, path in compare({key: self.want[key] for key in results}, results):
            least = self.thresholds[path]
            assert ratio >= least, f"{path}: {ratio:.1f} dB, expected at least {least:.1f}"


@torch.no_grad()
def capture(eager, form, inputs):
    if "traced" in form:
        model = torch.jit.trace(eager, copy.deepcopy(inputs[0]), check_trace=False, strict=False)
    else:
        model = torch.jit.script(eager)
    if "frozen" in form:
        model = torch.jit.freeze(model)
    return reloaded(model) if "reloaded" in form else model


def attempt(seed, rng, form):
    writer = Writer(rng, control_flow="scripted" in form)
    source = writer.write()
    torch.manual_seed(rng.getrandbits(32))
    eager = function(source)().eval()
    inputs = [
        (torch.randn(writer.shape), torch.randn(writer.shape), torch.tensor([keep]), flag, n)
        for keep, flag, n in CALLS
    ]
    if not writer.control_flow:
        inputs = [args[:3] for args in inputs[:3]]
    want = run(eager, inputs)
    least = thresholds(eager, inputs, want, rng)
    if least is None:
        return None
    # TorchScript has faults of its own, in freezing above all. They are not the quantizer's.
    try:
        model = capture(eager, form, inputs)
        with torch.jit.optimized_execution(False):
            captured = run(reloaded(model), inputs)
    except RuntimeError:
        if "frozen" in form:
            return None
        raise
    if min(compare(want, captured))[0] < 80:
        return None
    return Program(seed, source, form, writer.features, model, inputs, want, least)


def program(seed):
    rng = random.Random(seed)
    (form,) = rng.choices(list(FORMS), list(FORMS.values()))
    return next(filter(None, (attempt(seed, rng, form) for _ in itertools.count())))
