"""Exports many cases as one module, and runs each by itself at every draw."""

import ast
import functools
import io
import math
import re
import traceback
import warnings
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from jitquant import fx
from jitquant.fx._onnx.convert import to_onnx
from jitquant.fx._onnx.swept_ops import ops_in
from onnx_sweep.inputs import DRAWS, EXAMPLE, NAMES, make_inputs

RELATIVE_ERROR = 2e-4
# A pointwise result may be off by this much.
POINTWISE_ERROR = 2e-6
# A sum may be off by this share of the largest result.
SUM_ERROR = 3e-5


@functools.cache
def weight(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@functools.cache
def layer(name, *args, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return getattr(nn, name)(*args, **options).eval().requires_grad_(False)


def assigned(tensor, key, value):
    result = tensor.clone()
    result[key] = value
    return result


SCOPE = {
    "torch": torch,
    "F": nn.functional,
    "aten": torch.ops.aten,
    "inf": math.inf,
    "w": weight,
    "layer": layer,
    "assigned": assigned,
    "ALL": slice(None),
}


@functools.cache
def names_in(case):
    used = {node.id for node in ast.walk(ast.parse(case.text)) if isinstance(node, ast.Name)}
    return [name for name in NAMES if name in used]


@functools.cache
def function_of(case):
    """Its file's name is the case's number, which torch's errors then carry."""
    arguments = ", ".join(names_in(case))
    if case.family.is_scripted:
        return torch.jit.CompilationUnit(f"def run({arguments}):\n    return {case.text}\n").run
    return eval(compile(f"lambda {arguments}: ({case.text})", f"case_{case.number}", "eval"), SCOPE)


@functools.cache
def inputs_at(draw, seed):
    return make_inputs(draw, seed)


def in_torch(case, draw, seed):
    return tree_leaves(function_of(case)(*(inputs_at(draw, seed)[name].clone() for name in names_in(case))))


class Cases(nn.Module):
    """Shared inputs export faster. A case that fixes sizes has its own, as it would fix them for all."""

    def __init__(self, cases):
        super().__init__()
        self.keys = {
            case: [(name, case if case.fixes_sizes else None) for name in names_in(case)] for case in cases
        }
        self.inputs = list(dict.fromkeys(key for keys in self.keys.values() for key in keys))

    def forward(self, *inputs):
        given = dict(zip(self.inputs, inputs, strict=True))
        return tuple(
            tree_leaves([function_of(case)(*map(given.get, keys)) for case, keys in self.keys.items()])
        )


@dataclass
class Sweep:
    seeds: range
    faults: dict = field(default_factory=dict)
    refusals: dict = field(default_factory=dict)
    ops: set = field(default_factory=set)  # Those of the cases that were exported.
    comparisons: int = 0

    def run(self, cases):
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # The tracer's, and those for ops that are not yet listed.
            self._run([case for case in cases if self._is_valid(case)])

    def _is_valid(self, case):
        try:
            in_torch(case, EXAMPLE, 0)
        except Exception as error:
            self.faults[case] = f"torch rejects the case: {error}"
        return case not in self.faults

    def _run(self, cases):
        if not cases:
            return
        module = Cases(cases)
        try:
            model, ops = export(module)
        except Exception as error:  # Also from the tracer.
            blamed = cases[0] if len(cases) == 1 else culprit(error, cases)
            if blamed is None:
                self._run(cases[: len(cases) // 2])
                self._run(cases[len(cases) // 2 :])
            else:
                self._refuse(blamed, error)
                self._run([case for case in cases if case is not blamed])
            return
        self.ops |= ops
        feeds = {value.name: name for value, (name, _) in zip(model.graph.inputs, module.inputs, strict=True)}
        outputs = iter(model.graph.outputs)
        for case in cases:
            own = [next(outputs) for _ in in_torch(case, EXAMPLE, 0)]
            try:
                session = load(model, own)
            except Exception as error:  # ONNX Runtime's errors have no common class.
                self._refuse(case, error)
                continue
            if faults := list(self._differences(case, session, feeds)):
                self.faults[case] = "; ".join(faults)

    def _refuse(self, case, error):
        (self.refusals if case.may_be_refused else self.faults)[case] = f"refused: {error}"

    def _differences(self, case, session, feeds):
        for draw in DRAWS:
            # ONNX Runtime's layers can end the process on an empty tensor.
            if (draw.values == "infinite" or 0 in draw.sizes) and not case.family.takes_inf_and_empty:
                continue
            for seed in self.seeds:
                if fault := self._difference(case, session, feeds, draw, seed):
                    yield f"on {draw.name}, {fault}"
                    break

    def _difference(self, case, session, feeds, draw, seed):
        try:
            expected = in_torch(case, draw, seed)
        except (RuntimeError, IndexError, ValueError, AssertionError, torch.jit.Error):
            return None
        feed = {
            formal.name: inputs_at(draw, seed)[feeds[formal.name]].numpy() for formal in session.get_inputs()
        }
        try:
            actual = session.run(None, feed)
        except Exception as error:
            is_rejected = (
                case.fixes_sizes and "invalid dimensions" in str(error) and draw.sizes != EXAMPLE.sizes
            )
            return None if is_rejected or draw.may_fail else " ".join(str(error).split())[-200:]
        self.comparisons += 1
        pairs = zip(expected, map(torch.from_numpy, actual), strict=True)
        return next(filter(None, (difference(case.family, *pair) for pair in pairs)), None)


def export(cases):
    """As users' files are, the module is saved and loaded first."""
    example = tuple(inputs_at(EXAMPLE, 0)[name].clone() for name, _ in cases.inputs)
    file = io.BytesIO()
    traced = torch.jit.trace(cases.eval(), example, check_trace=False)
    torch._C._jit_pass_inline(traced.graph)  # The functions of scripted cases cannot be saved.
    torch.jit.save(traced, file)
    module = torch.jit.load(io.BytesIO(file.getvalue()))
    program = fx.to_exported_program(module, example)
    ops = ops_in(program)
    with torch.jit.optimized_execution(False):
        content = to_onnx(program, module, example, {})
    return ir.from_proto(onnx.load_from_string(content)), ops


def culprit(error, cases):
    """The case that an error came from, if it says so. That spares a search by halves."""
    texts = []
    while error is not None:
        texts.append(str(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            nodes = (value for value in frame.f_locals.values() if isinstance(value, torch.fx.Node))
            texts += [node.stack_trace or "" for node in nodes]
        error = error.__cause__
    numbers = re.findall(r'File "case_(\d+)"', "\n".join(texts))
    return next((case for case in cases if set(numbers) == {str(case.number)}), None)


def load(model, outputs):
    """The part of the model that computes `outputs`."""
    graph = ir.convenience.extract(model.graph, list(model.graph.inputs), outputs)
    for value in list(graph.inputs):
        if not value.uses():
            graph.inputs.remove(value)
    part = ir.Model(graph, ir_version=model.ir_version)
    part.functions.update(model.functions)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(ir.to_proto(part).SerializeToString(), options)


def difference(family, want, got):
    """Where torch gives NaN, any value will do, except in the ops that exist to handle it."""
    want = torch.view_as_real(want.resolve_conj()) if want.is_complex() else want
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
    if family.is_random:
        return difference_in_distribution(want.double(), got.double())
    wrong = want != got
    if want.is_floating_point() and wrong.any():
        coarseness = 1 if want.dtype != torch.float16 else 100
        want, got = want.double(), got.double()
        peak = want.nan_to_num(0, 0, 0).abs().max().item()
        slack = POINTWISE_ERROR if family.is_pointwise else SUM_ERROR * peak
        wrong = ~torch.isclose(got, want, RELATIVE_ERROR * coarseness, slack * coarseness + 1e-30)
        wrong &= ~(want.isnan() & (got.isnan() | (not family.handles_nan)))
    if wrong.any():
        return (
            f"{got[wrong][0].item():.7g} for {want[wrong][0].item():.7g} ({wrong.sum()} of {wrong.numel()})"
        )
    return None


def difference_in_distribution(want, got):
    if want.numel() < 300:
        return None
    spread = want.std()
    if abs(got.mean() - want.mean()) > 0.5 * spread or abs(got.std() - spread) > 0.4 * spread:
        return f"{got.mean():.3g} ± {got.std():.3g} for {want.mean():.3g} ± {spread:.3g}"
    return None
