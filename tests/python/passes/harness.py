"""Run our pass or torch's on a module that torch prepared, and compare what comes out."""

import copy
import functools
import textwrap
from collections import Counter

import torch
from support import (
    assert_close,
    assert_identical,
    function,
    kernels,
    module,
    nodes,
    reloaded,
    run,
    unchanged,
    unoptimized,
)
from torch.ao import quantization as aq
from torch.jit._recursive import wrap_cpp_module

from jitquant import passes

STATIC, DYNAMIC = aq.QuantType.STATIC, aq.QuantType.DYNAMIC
OURS, TORCHS = passes.insert_quant_dequant, torch._C._jit_pass_insert_quant_dequant
CAPTURES = ("scripted", "traced")

Q, Q_CHANNEL, DQ = "aten::quantize_per_tensor", "aten::quantize_per_channel", "aten::dequantize"
CHOOSE, FP16 = "aten::_choose_qparams_per_tensor", "aten::_saturate_weight_to_fp16"
QDQ = (Q, Q_CHANNEL, DQ, CHOOSE, FP16)

# Sums of these cannot saturate on any CPU, even after an op that fills all 8 bits.
SEVEN_BIT_WEIGHTS = aq.default_qconfig._replace(
    weight=aq.default_weight_observer.with_args(quant_min=-64, quant_max=63)
)

# Scripting an observer takes longer than all the rest of a test. torch copies them when it inserts them.
_scripted = functools.cache(aq.script_qconfig)


def net(body, arguments="x", **layers):
    """An eager module whose forward has this body."""
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return module(function(f"def forward(self, {arguments}):\n{body}\n"), **layers)


def capture(model, how, inputs):
    if how == "scripted":
        return torch.jit.script(model)
    with torch.no_grad():
        return torch.jit.trace(model, copy.deepcopy(inputs[0]), check_trace=False)


def scripted_qconfigs(qconfig, quant_type):
    if qconfig is None:
        qconfig = aq.default_qconfig if quant_type == STATIC else aq.default_dynamic_qconfig
    by_path = qconfig if isinstance(qconfig, dict) else {"": qconfig}
    return {path: entry and _scripted(entry) for path, entry in by_path.items()}


def prepare(model, inputs=(), qconfig=None, quant_type=STATIC, method="forward"):
    """torch's prepare step, then calibration on `inputs` if it is static."""
    folded = torch._C._jit_pass_fold_convbn(model._c)
    qconfigs = scripted_qconfigs(qconfig, quant_type)
    prepared = wrap_cpp_module(
        torch._C._jit_pass_insert_observers(folded, method, qconfigs, False, quant_type)
    )
    if quant_type == STATIC:
        # With optimization off, torch would cache callees that its pass then fails to inline.
        run(prepared, inputs, [method])
    return prepared


def prepare_ondevice(model, qconfig=None, quant_type=DYNAMIC):
    """torch's on-device prepare step. It inlines the graph that it is given, so it gets a copy."""
    model = reloaded(model)
    torch._C._jit_pass_inline(model.graph)
    insert = torch._C._jit_pass_insert_observer_method_for_ondevice_ptq
    return wrap_cpp_module(
        insert(model._c, "forward", scripted_qconfigs(qconfig, quant_type), False, quant_type)
    )


def convert(insert, prepared, quant_type=STATIC, debug=False, method="forward"):
    """What torch's convert_jit does, with `insert` as its InsertQuantDeQuant."""
    result = insert(prepared._c, method, False, debug, quant_type)
    if not debug:
        result = torch._C._jit_pass_quant_finalize(result, quant_type, [])
    graph = result._get_method(method).graph
    torch._C._jit_pass_constant_propagation(graph)
    torch._C._jit_pass_dce(graph)
    return wrap_cpp_module(result)


def wiring(model, method="forward"):
    """Every edge into or out of a Q/DQ node, with its depth in blocks. The order of nodes plays no part."""
    edges = Counter()

    def walk(block, depth):
        for node in [*block.nodes(), block.returnNode()]:
            for index, value in enumerate(node.inputs()):
                source = value.node().kind()
                if source in QDQ or (node.kind() in QDQ and index == 0):
                    edges[f"{source} -> {node.kind()}[{index}] at depth {depth}"] += 1
            for inner in node.blocks():
                walk(inner, depth + 1)

    graph = model._c._get_method(method).inlined_graph
    walk(graph.block(), 0)
    return edges


def objects(model):
    """(path, C++ module) for the whole tree."""

    def walk(path, owner):
        yield path, owner
        for name, child in torch._C.ModuleDict(owner).items():
            yield from walk(f"{path}.{name}".lstrip("."), child)

    return dict(walk("", model._c))


def attribute_names(owner):
    section = owner.dump_to_str(False, False, False).split("attributes {", 1)[1].split("}", 1)[0]
    return [line.split("=")[0].strip() for line in section.splitlines() if "=" in line]


def qparams(model):
    """The qparam attributes of every module in the tree, by path."""
    marks = ("_scale_", "_zero_point_", "_axis_", "_scalar_type_")
    return {
        f"{path}/{name}": owner.getattr(name)
        for path, owner in objects(model).items()
        for name in attribute_names(owner)
        if any(mark in name for mark in marks)
    }


def type_groups(model):
    """The paths of the tree, grouped by class type."""
    groups = {}
    for path, owner in objects(model).items():
        groups.setdefault(owner._type().qualified_name(), []).append(path)
    return sorted(groups.values())


def observers(model):
    return [path for path in objects(model) if path.rpartition(".")[2].startswith("_observer_")]


def sequence(model, method="forward"):
    """The kinds of the tensor ops in a method, in order."""
    graph = model._c._get_method(method).graph
    return [node.kind() for node in nodes(graph) if node.kind().startswith(("aten::", "quantized::"))]


def assert_has(model, expected):
    found = kernels(model)
    assert {kind: found[f"quantized::{kind}"] for kind in expected} == expected, f"kernels: {dict(found)}"


def assert_like_torch(model, inputs, expected, qconfig=None, quant_type=STATIC, min_sqnr=20):
    """Both passes give the same debug graph and final model, which has these kernels and is right."""
    prepared = prepare(model, inputs, qconfig, quant_type)
    assert observers(prepared)
    with unchanged(prepared):
        ours, debug = (convert(OURS, prepared, quant_type, debug) for debug in (False, True))
    torchs, torchs_debug = (convert(TORCHS, prepared, quant_type, debug) for debug in (False, True))

    with unoptimized(model):
        got = run(reloaded(ours), inputs)
        assert_close(run(model, inputs), got, min_sqnr)
        assert_has(ours, expected)
        assert kernels(ours) == kernels(torchs)
        assert_identical(run(torchs, inputs), got)
        assert_identical(run(torchs_debug, inputs), run(debug, inputs))

    assert wiring(debug) == wiring(torchs_debug)
    assert not observers(debug)
    assert type_groups(debug) == type_groups(torchs_debug)
    assert qparams(debug).keys() == qparams(torchs_debug).keys()
    assert_identical(qparams(torchs_debug), qparams(debug))
    return ours, debug


def assert_right(model, inputs, at_least, qconfig=None, quant_type=STATIC, min_sqnr=20):
    """For modules that torch's pass gets wrong: ours tracks float, before and after torch's finalize.

    `at_least` counts kernels by the start of their names, so that fused forms count too.
    """
    want = run(reloaded(model), inputs)
    prepared = prepare(reloaded(model), inputs, qconfig, quant_type)
    for debug in (True, False):
        result = reloaded(convert(OURS, prepared, quant_type, debug))
        assert_close(want, run(result, inputs), min_sqnr)
    found = kernels(result)
    for prefix, least in at_least.items():
        count = sum(n for kind, n in found.items() if kind.startswith(f"quantized::{prefix}"))
        assert count >= least, f"too few {prefix} in {dict(found)}"
    return result
