"""The kinds of model that `prepare` and `check` take, and those that they refuse."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from fx_support import (
    HEALTHY_DB,
    QUANTIZERS,
    AnnotateEverything,
    Net,
    config,
    export,
    int8_layers,
    nodes,
    quantize,
    randn,
    sqnr,
)
from torch import nn

from jitquant import fx

X = randn(32, 8)
IMAGES = randn(4, 3, 6, 6)


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.stem[1].running_var.fill_(0.3)
        self.head = nn.Linear(4, 8)

    def forward(self, x):
        h = self.stem(x)
        out = torch.zeros_like(h)
        out[:, :2].copy_(h[:, 2:])
        return self.head(out.view(x.size(0), 4, -1).transpose(1, 2))


FORMS = {
    "module": lambda model: model,
    "exported module": lambda model: export(model, IMAGES, dynamic_batch=True).module(),
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, IMAGES),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)),
}


def snapshot(model):
    return str(getattr(model, "graph", "")), copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_quantized_with_a_dynamic_batch_and_left_unchanged(form):
    eager = Vision().eval()
    model = FORMS[form](eager)
    graph, state = snapshot(model)
    calls = [(image[None],) for image in IMAGES] if form != "exported module" else [(IMAGES,)]
    converted = quantize(model, fx.Quantizer(config()), *calls)
    assert int8_layers(converted) == [True, True]
    assert sqnr(eager(IMAGES[:3]), converted(IMAGES[:3])) > HEALTHY_DB
    assert sqnr(eager(IMAGES[:1]), converted(IMAGES[:1])) > HEALTHY_DB
    assert snapshot(model)[0] == graph
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_program_is_left_unchanged():
    def function(net, x):
        net.calls.add_(1)
        return torch.cond(x.sum() > 0, lambda x: net.a(x), lambda x: net.b(x), (x,))

    def contents(program):
        graphs = [module.graph for module in program.graph_module.modules()]
        return [(node.format_node(), sorted(node.meta)) for graph in graphs for node in graph.nodes]

    program = export(Net(function, calls=torch.zeros(1)), X)
    before, state = contents(program), copy.deepcopy(program.state_dict)
    fx.check(program)
    quantize(program, AnnotateEverything(), (X,), (-X,))
    assert contents(program) == before
    torch.testing.assert_close(program.state_dict, state, rtol=0, atol=0)


def test_a_shape_that_the_code_fixes_is_checked():
    converted = quantize(Net(lambda net, x: sum(net.a(row) for row in x)), None, (X[:3],))
    with pytest.raises(AssertionError, match="Guard failed"):
        converted(X[:4])


def test_code_that_singles_out_a_batch_of_one_keeps_it_fixed():
    model = Net(lambda net, x: net.a(x) if x.shape[0] == 1 else net.b(x))
    prepared = fx.prepare(model, example_inputs=(X[:1],))
    torch.testing.assert_close(prepared(X[:1]), model(X[:1]))
    with pytest.raises(AssertionError, match="Guard failed"):
        prepared(X)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        if bool(x.sum() > 0):
            return self.a(x)
        return self.b(x)


def test_a_script_keeps_its_data_dependent_branch():
    model = Branching().eval()
    converted = quantize(torch.jit.script(model), fx.Quantizer(config()), (X,), (-X,))
    assert int8_layers(converted) == [True, True]
    assert min(sqnr(model(x), converted(x)) for x in (X, -X)) > HEALTHY_DB


@pytest.mark.parametrize("skip", ["stem", nn.Conv2d])
def test_the_layers_of_a_script_are_skipped_by_name_or_type(skip):
    converted = quantize(torch.jit.script(Vision().eval()), fx.Quantizer(config(), skip=[skip]), (IMAGES,))
    assert int8_layers(converted) == [False, True]


class Symbolic(Net):
    def forward(self, x):
        return self.function(self, x)


def traced(function, **parts):
    model = Symbolic(function, **parts)
    return model, torch.fx.symbolic_trace(model)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_symbolic_trace_non_tensor_arguments_are_not_observed(quantizer):
    def function(net, x):
        h = net.a(x).view(x.size(0), x.shape[1] // 4, -1).permute(0, x.dim(), 1)
        return net.b(h.masked_fill(h.new_ones(h.size()).triu() > 0, 0.5).reshape(x.size()))

    model, graph = traced(function)
    converted = quantize(graph, QUANTIZERS[quantizer](), (X,))
    assert sqnr(model(X[:7]), converted(X[:7])) > HEALTHY_DB


LSTM_USES = {
    "whole": lambda net, result: result,
    "output": lambda net, result: net.b(result[0]),
    "state": lambda net, result: result[1],
    "h and c": lambda net, result: net.b(result[1][0]) + result[1][1],
}


@pytest.mark.parametrize("quantizer", ["ours", "everything"])
@pytest.mark.parametrize("use", LSTM_USES)
@pytest.mark.may_warn("The tensor attributes")
def test_symbolic_trace_lstm_results(use, quantizer):
    lstm = nn.LSTM(8, 8, batch_first=True)
    model, graph = traced(lambda net, x: LSTM_USES[use](net, net.lstm(net.a(x))), lstm=lstm)
    x = randn(8, 2, 8)
    converted = quantize(graph, QUANTIZERS[quantizer](), (x,))
    assert all(int8_layers(converted))
    torch.testing.assert_close(converted(x[:3]), model(x[:3]), rtol=0, atol=0.03)


def test_symbolic_trace_a_tuple_taken_apart_hides_no_pattern():
    model, graph = traced(lambda net, x: net.a(x).relu())
    (relu,) = graph.graph.find_nodes(op="call_method", target="relu")
    with graph.graph.inserting_before(relu):
        pair = graph.graph.call_function(tuple, ([relu.args[0], 1],))
        relu.args = (torch.fx.Proxy(pair)[0].node,)
    graph.recompile()
    converted = quantize(graph, None, (X,))
    assert [nodes(converted, "relu")[0].args[0]] == nodes(converted, "linear")
    assert sqnr(model(X), converted(X)) > HEALTHY_DB


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_symbolic_trace_a_computed_weight_is_folded(quantizer):
    model, graph = traced(lambda net, x: F.linear(x, (net.a.weight * net.b.weight.sigmoid()).t()))
    converted = quantize(graph, QUANTIZERS[quantizer](), (X,))
    assert not nodes(converted, "sigmoid", "mul", "t")
    assert [tensor.dtype for tensor in converted.state_dict().values() if tensor.dim() == 2] == [torch.int8]
    assert sqnr(model(X), converted(X)) > HEALTHY_DB


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x).sigmoid() * x


@pytest.mark.parametrize("skip", ["gate", Gate])
def test_symbolic_trace_a_skipped_module_stays_in_float(skip):
    _, graph = traced(lambda net, x: net.b(net.gate(net.a(x))), gate=Gate())
    converted = quantize(graph, fx.Quantizer(config(), skip=[skip]), (X,))
    assert int8_layers(converted) == [True, False, True]
    assert nodes(converted, "mul")[0].args[0].args[0] in nodes(converted, "linear")


class Hazardous(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(32, 32, 1), nn.BatchNorm1d(32)

    def forward(self, x):
        out = torch.empty_like(x)
        out[:, :4] = x[:, :4]
        mask = torch.full_like(x, -1e9)
        counts = x.new_ones(3, dtype=torch.long)
        h = self.conv(x[None])
        normed = self.norm(h) + h
        return torch.add(out, mask, alpha=x.shape[1]).softmax(-1), counts, normed


def test_check_lists_each_hazard_with_its_source_line():
    found = fx.check(Hazardous().eval(), example_inputs=(X,))
    assert [(hazard.node, hazard.kind) for hazard in found] == [
        ("empty_like", "uninitialized"),
        ("empty_like", "shape_only"),
        ("copy_", "write"),
        ("full_like", "mask"),
        ("full_like", "shape_only"),
        ("full_like", "constant"),
        ("new_ones", "dtype"),
        ("new_ones", "shape_only"),
        ("batch_norm", "batch_norm"),
        (found[-1].node, "keyword"),
    ]
    write, norm = found[2], found[-2]
    assert write.source.startswith(__file__) and write.source.endswith("out[:, :4] = x[:, :4]")
    assert norm.source.endswith("normed = self.norm(h) + h")
    assert write.reason in str(write) and write.source in str(write)


def test_check_takes_a_program_or_its_module():
    program = export(Hazardous().eval(), X)
    assert fx.check(program) == fx.check(program.module()) != []


def test_check_finds_nothing_in_a_sound_model():
    def function(net, x):
        h = net.a(x).relu_()
        h += x
        return net.b(h).softmax(-1)

    assert fx.check(export(Net(function), X)) == []


@pytest.mark.parametrize("entry", [fx.prepare, fx.check])
@pytest.mark.parametrize(
    ("model", "example_inputs", "error", "message"),
    [
        ("model.pt", None, TypeError, "not str"),
        (nn.Linear(8, 8), None, ValueError, "example_inputs"),
        (torch.fx.symbolic_trace(nn.Linear(8, 8)), None, ValueError, "example_inputs"),
        (nn.Linear(8, 8), {"input": X}, TypeError, "tuple"),
        (nn.Linear(7, 8), (X,), ValueError, "could not be exported"),
    ],
)
def test_bad_input(entry, model, example_inputs, error, message):
    with pytest.raises(error, match=message):
        entry(model, example_inputs=example_inputs)


def test_prepare_refuses_what_it_cannot_honour():
    program = export(nn.Linear(8, 8), X)
    with pytest.raises(TypeError, match="instance"):
        fx.prepare(program, fx.Quantizer)
    with pytest.raises(ValueError, match="its own example inputs"):
        fx.prepare(program, example_inputs=(X,))
    with pytest.raises(ValueError, match="already annotated"):
        fx.prepare(fx.prepare(program), example_inputs=(X,))
    with pytest.raises(ValueError, match="already quantized"):
        fx.prepare(quantize(program, None, (X,)), example_inputs=(X,))


def test_a_quantized_script_is_refused():
    class Quantized(nn.Module):
        def forward(self, x):
            return torch.ones_like(torch.quantize_per_tensor(x, 0.1, 0, torch.quint8))

    with pytest.raises(ValueError, match="already quantized"):
        fx.prepare(torch.jit.script(Quantized()), example_inputs=(X,))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(8)], ids=type)
def test_training_mode_is_reported(layer):
    with pytest.warns(UserWarning, match=r"eval\(\)"):
        fx.prepare(layer, example_inputs=(X,))


def test_the_import_says_what_to_install():
    code = "import sys; sys.modules['torchao'] = None; import jitquant.fx"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "ImportError" in result.stderr and "install jitquant[fx]" in result.stderr
