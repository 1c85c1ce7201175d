"""One op between two layers that change nothing, on many shapes: a result is right, or raises as float does.

A seed names the row, the engine that quantizes, and all that is drawn. The file then runs under every engine.
"""

import io
import itertools
import random
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass

import torch
from pipeline.tools import ENGINES, dynamic, static
from support import engine, function, module, reloaded, saved, unoptimized
from torch import Tensor, nn

from fuzz.draws import DRAWS, Dice
from fuzz.flows import QUANTIZE_OPTIONS, in_onnx_runtime, quantized
from jitquant import QuantizationError

ROWS = list(DRAWS)
FLOWS = ["dropin", *QUANTIZE_OPTIONS, "onnx"]
TOLERANCE = 0.07  # of the largest value; that is half a step of a 4-bit table
CLIPPING = 0.08  # of each value, as a calibrated range may leave out the very largest
REFUSALS = (RuntimeError, torch.jit.Error, IndexError, ValueError)

# Each gives its argument back as an int8 tensor, which lies in memory in its own way.
ANY_SHAPE = [
    "self.same({0}.unsqueeze(-1)).squeeze(-1)",
    "self.same({0}.transpose(0, -1).unsqueeze(-1)).squeeze(-1).transpose(0, -1)",
    "self.same({0}.transpose(1, -1).unsqueeze(-1)).squeeze(-1).transpose(1, -1)",
]
IMAGES = [
    "self.conv({0})",
    "self.conv({0})",
    "self.conv({0} / 2) + {0} / 2",
    "self.conv({0}.transpose(-1, 2)).transpose(-1, 2)",
    "self.conv({0}.repeat_interleave(2, -1))[..., ::2]",
]


@dataclass
class Case:
    seed: int
    source: str
    model: torch.jit.ScriptModule
    calls: list  # of arguments, and float's result or None
    engine: str

    def __str__(self):
        weights = {name: list(tensor.shape) for name, tensor in self.model.named_buffers()}
        return f"# seed {self.seed}, {row_of(self.seed)}, {self.engine}, {weights}\n{self.source}"

    @property
    def accepted(self):
        return [args for args, want in self.calls if want is not None]


def row_of(seed):
    return ROWS[seed % len(ROWS)]


def identity(layer):
    (nn.init.eye_ if isinstance(layer, nn.Linear) else nn.init.dirac_)(layer.weight)
    return layer


def outcome(model, args, for_strides=None):
    try:
        # Float's kernels from MKL-DNN leave out some checks.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return model(*(arg.clone() if arg.is_floating_point() else arg for arg in args))
    except REFUSALS as error:
        return (
            for_strides
            if re.search("view size is not compatible|Unsupported memory format", str(error))
            else None
        )


def same_in_any_layout(calls, source, members):
    """By a fraction, float's own upsampling picks other inputs from a channels-last tensor."""
    dense = module(function(re.sub(r"( y = )(.*)", r"\1(\2).contiguous()", source, count=1)), **members)
    return [(args, want) for args, want in calls if want is None or want.equal(dense(*args))]


def attempt(seed, rng):
    schema = row_of(seed)
    dice = Dice(rng, schema)
    torch.manual_seed(rng.getrandbits(32))
    draw = DRAWS[schema](dice)
    calls = [[x if isinstance(x, Tensor) else torch.rand(x) * 4 - 2 for x in call] for call in draw.calls]
    layers = {name: identity(nn.Linear(1, 1, bias=False)) for name in ("same", "last")}
    ways, first = ANY_SHAPE + ["{0}"] * bool(draw.weights), calls[0][0]
    if 3 <= first.dim() <= 5:
        conv = getattr(nn, f"Conv{first.dim() - 2}d")(first.size(1), first.size(1), 1, bias=False)
        ways, layers["conv"] = ways + IMAGES, identity(conv)
    lines = [
        f"{name} = {rng.choice(ways).format(argument)}"
        for name, argument in ("yx", "vu")
        if re.search(rf"\b{name}\b", draw.code)
    ]
    lines += [draw.code if "z = " in draw.code else f"z = {draw.code}", "return self.last(z.unsqueeze(-1))"]
    source = "def forward(self, x, u):\n" + "".join(f"    {line}\n" for line in lines)
    used = {name: value for name, value in (layers | draw.weights).items() if f"self.{name}" in source}
    model = torch.jit.script(module(function(source), **used))
    with unoptimized(model):
        # A result lies in memory in its own way, so it need not refuse what float refuses for its strides.
        calls = [(tuple(args), outcome(model, args, torch.tensor(torch.nan))) for args in calls]
    calls = [(args, want) for args, want in calls if want is None or want.isfinite().all()]
    if "_norm" in draw.code and "self.conv" in source:  # the pair is refused without a batch dimension
        calls = [(args, want) for args, want in calls if want is None or args[0].dim() == first.dim()]
    if "nearest" in draw.code:
        calls = same_in_any_layout(calls, source, used)
    if not any(want is not None and want.numel() for _, want in calls):
        return None
    rng.shuffle(calls)  # a kernel may keep something of its first call
    return Case(seed, source, model, calls, ENGINES[(seed + seed // len(ROWS)) % len(ENGINES)])


@torch.no_grad()
def case(seed):
    rng = random.Random(seed)
    return next(filter(None, (attempt(seed, rng) for _ in itertools.count())))


def flows_for(seed):
    """Two rounds of the drop-in functions, which quantize the most, for each round of another flow."""
    turn = seed // len(ROWS) // len(ENGINES) + seed
    tuned = list(QUANTIZE_OPTIONS)
    return [tuned[turn // 3 % len(tuned)] if turn % 3 == 2 else "dropin"]


def dropin(case):
    rng = random.Random(case.seed)
    if "self.table" in case.source:
        kinds = ["weight_only8", "weight_only4"] + ["placeholder8"] * ("bag" in case.source)
        return dynamic(case.model, {"": rng.choice(kinds), "last": None})
    if "self.h" in case.source or ("F.linear" in case.source and rng.random() < 0.5):
        return dynamic(case.model, rng.choice(["dynamic", "dynamic_per_channel", "float16"]))
    return static(case.model, case.accepted, rng.choice(["static", "per_channel"]))


def differences(case, call, checks_refusals=True):
    largest = max(want.abs().max().item() for _, want in case.calls if want is not None and want.numel())
    for args, want in case.calls:
        if want is None and not checks_refusals:
            continue
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            got = outcome(call, args)
        where = " and ".join(f"{arg.dtype} {list(arg.shape)}" for arg in args).replace("torch.float32 ", "")
        if any("resized" in str(warning.message) for warning in warned):
            yield f"{where}: a kernel resizes its output"
        elif want is None:
            if got is not None and (got.numel() or args[0].numel()):  # nothing in, nothing out
                yield f"{where}: only float raises"
        elif got is None:
            # Some engines refuse a tensor without elements or dimensions.
            if checks_refusals and all(tensor.numel() and tensor.dim() for tensor in (*args, want)):
                yield f"{where}: only int8 raises"
        elif not want.numel() and "pixel_unshuffle" in case.source:
            assert not got.numel()  # float gives an empty input back in the shape that it had
        elif got.shape != want.shape:
            yield f"{where}: shape {list(got.shape)}, expected {list(want.shape)}"
        elif not torch.allclose(got, want, rtol=CLIPPING, atol=TOLERANCE * max(largest, 2)):
            yield f"{where}: off by {(got - want).abs().max():.2f}, where values reach {largest:.2f}"


def faults_under_each_engine(case, result):
    file = saved(result).getvalue()
    for loader in ENGINES:
        if loader == "qnnpack" != case.engine and "pool3d" in case.source:
            continue  # it raises, having no such kernel
        with engine(loader):
            try:
                loaded = torch.jit.load(io.BytesIO(file))
            except RuntimeError:
                assert loader != case.engine, "the file does not load under its own engine"
                continue
            with unoptimized(loaded):
                yield from (f"{loader}, {fault}" for fault in differences(case, loaded))


def faults_in_onnx_runtime(case):
    """An ONNX file takes fewer ranks and sizes than its model, and checks less of them."""
    example = max(
        case.accepted, key=lambda args: [min(arg.shape, default=0) > 1 for arg in args] + [args[0].numel()]
    )
    with suppress(QuantizationError):
        run = in_onnx_runtime(quantized(case.model, case.accepted, mode="static").qdq_module(), example)
        run(*example)
        yield from differences(case, lambda *args: run(*args)[0], checks_refusals=False)


@torch.no_grad()
def check(case, flow):
    if flow == "onnx":
        faults = list(faults_in_onnx_runtime(case))
    elif flow.startswith("native"):
        with unoptimized(case.model):
            loaded = reloaded(quantized(case.model, case.accepted, **QUANTIZE_OPTIONS[flow]).module)
            with unoptimized(loaded):
                faults = list(differences(case, loaded))
    else:
        with engine(case.engine), unoptimized(case.model):
            if flow == "dropin":
                result = dropin(case)
            else:
                result = quantized(case.model, case.accepted, **QUANTIZE_OPTIONS[flow]).module
        faults = list(faults_under_each_engine(case, result))
    assert not faults, "\n".join(faults)
