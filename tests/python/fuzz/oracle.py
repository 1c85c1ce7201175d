"""How far a correctly quantized program may be from float.

The eager program is run with every operand and result rounded to 7 bits, over the range that its place
in the source sees in all calls. That is more rounding than any quantizer does. A quantized result may
be MARGIN worse than the worst of a few such runs. A program that rounding hurts so much that a fault
could hide in the allowance is not used.
"""

import copy
import math
import sys
from collections import defaultdict

from support import compare, run
from torch import Tensor
from torch.overrides import TorchFunctionMode

LEVELS = 127
TRIALS = 3
MARGIN = 9  # dB
HEADROOM = 1.25  # of a range, where some inputs are not among those that it was taken from
LEAST, MOST = 8, 25  # the bounds of a threshold, in dB

# These return their operand's memory or do not read it, so a rounded copy must not stand in for it.
UNROUNDED = {
    *("__get__", "__getitem__", "size", "view", "reshape", "flatten", "transpose", "permute", "t", "chunk"),
    *("squeeze", "unsqueeze", "contiguous", "detach", "dropout", "empty_like", "__deepcopy__"),
}
# The result of these may be kept on the operand's grid, or on a fixed one, however small it is.
INHERITING = ("pool", "mean", "relu", "clamp", "hardtanh", "stack")
FIXED_SPANS = {"sigmoid": 1.0, "hardsigmoid": 1.0, "tanh": 2.0}


def place():
    """The line of the generated source that is running, and the module that runs it."""
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<generated"):
        frame = frame.f_back
    return frame and (frame.f_lineno, getattr(frame.f_locals["self"], "path", ""))


class Rounding(TorchFunctionMode):
    """Records ranges until `rng` is set, and rounds to them from then on."""

    def __init__(self, clips):
        super().__init__()
        self.clips = clips
        self.ranges = defaultdict(lambda: (0.0, 0.0))
        self.rng = None

    def span(self, key):
        low, high = self.ranges[key]
        return high - low

    def round(self, value, key, least_span=0.0):
        if isinstance(value, list):
            return [self.round(item, (*key, i)) for i, item in enumerate(value)]
        if not isinstance(value, Tensor) or value.numel() < 2:
            return value
        if not value.is_floating_point() or value.min() == -math.inf:  # a mask, or masked scores
            return value
        if self.rng is None:
            (low, high), (least, most) = self.ranges[key], value.aminmax()
            self.ranges[key] = min(low, least.item()), max(high, most.item())
            return value
        # The same grid for all elements, so that equal values get equal errors, which do not average out.
        step = max(self.span(key), least_span, 1e-12) / LEVELS * self.rng.uniform(1, 1.2)
        if self.clips:
            value = value.clamp(*(end * HEADROOM for end in self.ranges[key]))
        return value.div(step).round_().mul_(step)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        where = None if name in UNROUNDED else place()
        if where is None:
            return func(*args, **kwargs)
        key = (*where, name)
        in_place = kwargs.get("inplace") or name == "__setitem__" or name.endswith("_") != name.endswith("__")
        # A batch norm's statistics and all biases stay in float.
        operands = 1 if "norm" in name else 3 if name == "__setitem__" else 2
        rounded = [self.round(arg, (*key, i)) if i < operands else arg for i, arg in enumerate(args)]
        if in_place:
            args[0].copy_(rounded[0])
            rounded[0] = args[0]
        result = func(*rounded, **kwargs)
        if isinstance(result, Tensor):
            inherits = any(word in name for word in INHERITING)
            least = self.span((*key, 0)) if inherits else FIXED_SPANS.get(name.rstrip("_"), 0.0)
            result.copy_(self.round(result, (*key, "result"), least))
        return result


def thresholds(model, inputs, want, rng, calibration=None, trials=TRIALS):
    """The least SQNR for each tensor in `want`, or None if the program is too sensitive to rounding."""
    model = copy.deepcopy(model)
    for path, sub in model.named_modules():
        sub.path = path
    worst = defaultdict(lambda: math.inf)
    with Rounding(clips=calibration is not None) as rounding:
        run(model, calibration or inputs)
    rounding.rng = rng
    for _ in range(trials):
        with rounding:
            got = run(model, inputs)
        for ratio, path in compare(want, got):
            worst[path] = min(worst[path], ratio)
        if min(worst.values()) - MARGIN < LEAST:
            return None
    # An argument that the program does not write to must come back exactly as it was.
    return {
        path: math.inf if "args" in path and ratio == math.inf else min(ratio - MARGIN, MOST)
        for path, ratio in worst.items()
    }
