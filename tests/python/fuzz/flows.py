"""The ways to quantize a program, and the checks that every result must pass."""

import copy
import functools
import tempfile
from contextlib import nullcontext, suppress
from unittest import mock

import torch
from passes import harness
from support import compare, function, kernels, reloaded, run, script, unchanged, unoptimized
from torch.ao import quantization as aq
from torch.utils._pytree import tree_structure, tree_unflatten

import jitquant
import jitquant.ondevice
from jitquant._base.extension import core
from jitquant._judging import measure

# Each entry is a flow through `jitquant.quantize`, both for programs and for single ops.
QUANTIZE_OPTIONS = {
    "auto": {},
    "forced_static": {"mode": "static"},
    "native": {"backend": "native"},
    "native_static": {"backend": "native", "mode": "static"},
}


def quantized(model, inputs, **options):
    with (
        mock.patch.object(measure, "_SECONDS", 0),  # timing would take longer than all the rest
        mock.patch.object(core, "too_small_for_per_row", return_value=[]),  # or no program would reach it
    ):
        return jitquant.quantize(model, copy.deepcopy(inputs), min_sqnr=None, **options)


def in_onnx_runtime(qdq, example):
    """A function that runs the module's ONNX file, with the runtime's default optimizations."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with tempfile.TemporaryDirectory() as folder:
        jitquant.export_onnx(qdq, copy.deepcopy(example), f"{folder}/model.onnx")
        runtime = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)

    def call(*args):
        tensors = [arg.contiguous().numpy() for arg in args if isinstance(arg, torch.Tensor)]
        feed = {formal.name: x for formal, x in zip(runtime.get_inputs(), tensors, strict=True)}
        try:
            return [torch.from_numpy(result) for result in runtime.run(None, feed)]
        except Exception as error:  # its errors have no common class
            raise RuntimeError(str(error)) from None

    return call


def static(program):
    qconfig = aq.default_per_channel_qconfig if program.seed % 2 else aq.default_qconfig
    return reloaded(jitquant.quantize_jit(program.model, {"": qconfig}, run, [program.inputs]))


def dynamic(program):
    qconfig = [aq.default_dynamic_qconfig, aq.per_channel_dynamic_qconfig, aq.float16_dynamic_qconfig]
    return reloaded(jitquant.quantize_dynamic_jit(program.model, {"": qconfig[program.seed % 3]}))


def through_quantize(program, **options):
    return reloaded(quantized(program.model, program.inputs, **options).module)


def methods(program):
    """The program behind several methods of a root that has attributes and, for most seeds, no forward."""
    names = ["first", "second", "forward"][: 2 + (program.seed % 3 == 0)]
    switches = ", flag: bool, n: int" if len(program.inputs[0]) > 3 else ""
    arguments = "x, y, keep, flag, n" if switches else "x, y, keep"
    bodies = [
        function(f"def {name}(self, x, y, keep{switches}):\n    return self.net({arguments})\n")
        for name in names
    ]
    attributes = {"labels": ["a", "b"], "rate": program.seed}
    root = script(*map(torch.jit.export, bodies), net=reloaded(program.model), **attributes)
    called = [["first"], ["first", "second"], ["net"], ["net", "second"]][program.seed // 5 % 4]
    calls = [jitquant.Call(name, *copy.deepcopy(args)) for name in called for args in program.inputs]
    result = quantized(reloaded(root), calls).module
    assert {name: getattr(reloaded(result), name) for name in attributes} == attributes
    for name in names:
        results = run(reloaded(result), program.inputs, [name])
        program.check({key.replace(name, "forward"): value for key, value in results.items()})
    return reloaded(result).net if "net" in called or "forward" not in names else None


def ondevice(program, backend="torch"):
    mode = "static" if program.seed % 2 else "dynamic"
    model = reloaded(jitquant.ondevice.prepare(program.model, mode=mode, backend=backend))
    model.reset_observers_forward()
    run(model, program.inputs, ["observe_forward"])
    run(model, program.inputs[:1], ["quantize_forward"])
    return reloaded(model)


def torchs_steps(program):
    """Our pass between torch's prepare and finalize, or None where torch's prepare is itself at fault."""
    if "frozen" in program.form or program.features & {"loop", "string padding", "state", "uncalled"}:
        return None
    quant_type = harness.DYNAMIC if program.seed % 3 == 0 else harness.STATIC
    try:
        prepared = harness.prepare(reloaded(program.model), program.inputs, None, quant_type)
        observed = run(reloaded(prepared), program.inputs)
    except RuntimeError:
        return None
    if min(compare(program.want, observed))[0] < 80:  # torch folded a batch norm that it should not have
        return None
    return reloaded(harness.convert(harness.OURS, prepared, quant_type))


def exported(program):
    """An export fixes the flags of its example, so only the first call is checked."""
    from jitquant.fx import to_exported_program

    qdq, example = quantized(program.model, program.inputs).qdq_module(), program.inputs[0]
    with suppress(jitquant.QuantizationError):
        module = to_exported_program(qdq, copy.deepcopy(example)).module()
        program.check(run(module, [example]))


def onnx(program):
    qdq, example = quantized(program.model, program.inputs).qdq_module(), program.inputs[0]
    with suppress(jitquant.QuantizationError):
        results = in_onnx_runtime(qdq, example)(*example)
        program.check({"forward#0": tree_unflatten(results, tree_structure(program.want["forward#0"]))})


FLOWS = {flow.__name__: flow for flow in (static, dynamic, methods, ondevice, torchs_steps, exported, onnx)}
FLOWS |= {name: functools.partial(through_quantize, **options) for name, options in QUANTIZE_OPTIONS.items()}


FLOWS["native_ondevice"] = functools.partial(ondevice, backend="native")


def flows_for(seed):
    return [
        "static",
        "dynamic",
        "auto",
        "native" if seed % 4 else "native_static",
        *{0: ["ondevice"], 1: ["torchs_steps"], 2: ["methods"], 3: ["native_ondevice"]}.get(seed % 5, []),
        *{3: ["exported"], 4: ["onnx"]}.get(seed % 300, []),
    ]


def always_runs_a_linear(model):
    graph = model.inlined_graph.copy()
    # A result that only goes into a list, and is never taken out, is dead too.
    torch._C._jit_pass_remove_mutation(graph)
    torch._C._jit_pass_peephole_list_idioms(graph, False)
    torch._C._jit_pass_dce(graph)
    return any(node.kind() == "aten::linear" for node in graph.nodes())


def check(program, flow):
    # The optimizing executor takes most of the time otherwise, so only some programs meet it.
    with torch.no_grad(), nullcontext() if program.seed % 7 == 0 else unoptimized(program.model):
        with unchanged(program.model):
            result = FLOWS[flow](program)
        if result is None:
            return
        method = "quantized_forward" if flow.endswith("ondevice") else "forward"
        results = run(result, program.inputs, [method])
    program.check({key.replace(method, "forward"): value for key, value in results.items()})
    if flow.startswith("native"):
        assert all(kind.startswith("jitquant::") for kind in kernels(result, method))
    # The other flows are free to find that layers this small are not worth quantizing, or cannot be.
    if flow in ("static", "dynamic", "ondevice", "native_static") and always_runs_a_linear(program.model):
        assert kernels(result, method), "nothing was quantized"
