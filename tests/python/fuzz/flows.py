"""The ways to quantize a program, and the checks that every result must pass."""

import copy
from contextlib import nullcontext

import torch
from passes import harness
from support import compare, function, kernels, reloaded, run, script, unchanged, unoptimized
from torch.ao import quantization as aq

import jitquant
import jitquant.ondevice


def static(program):
    qconfig = aq.default_per_channel_qconfig if program.seed % 2 else aq.default_qconfig
    return reloaded(jitquant.quantize_jit(program.model, {"": qconfig}, run, [program.inputs]))


def dynamic(program):
    qconfig = [aq.default_dynamic_qconfig, aq.per_channel_dynamic_qconfig, aq.float16_dynamic_qconfig]
    return reloaded(jitquant.quantize_dynamic_jit(program.model, {"": qconfig[program.seed % 3]}))


def auto(program):
    return reloaded(jitquant.quantize(program.model, copy.deepcopy(program.inputs), min_sqnr=None).module)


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
    result = jitquant.quantize(reloaded(root), calls, min_sqnr=None).module
    assert {name: getattr(reloaded(result), name) for name in attributes} == attributes
    for name in names:
        results = run(reloaded(result), program.inputs, [name])
        program.check({key.replace(name, "forward"): value for key, value in results.items()})
    return reloaded(result).net if "net" in called or "forward" not in names else None


def ondevice(program):
    model = reloaded(
        jitquant.ondevice.prepare(program.model, mode="static" if program.seed % 2 else "dynamic")
    )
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


FLOWS = {flow.__name__: flow for flow in (static, dynamic, auto, methods, ondevice, torchs_steps)}


def flows_for(seed):
    return [
        "static",
        "dynamic",
        "auto",
        *{0: ["ondevice"], 1: ["torchs_steps"], 2: ["methods"]}.get(seed % 5, []),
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
        method = "quantized_forward" if flow == "ondevice" else "forward"
        results = run(result, program.inputs, [method])
    program.check({key.replace(method, "forward"): value for key, value in results.items()})
    # The other two flows are free to find that layers this small are not worth quantizing, or cannot be.
    if flow in ("static", "dynamic", "ondevice") and always_runs_a_linear(program.model):
        assert kernels(result, method), "nothing was quantized"
