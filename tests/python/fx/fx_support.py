"""Models, quantizers and measurements that the FX tests share."""

import contextlib
import dataclasses

import torch
from torch import nn
from torch.export import Dim
from torchao.quantization.pt2e import MinMaxObserver, ObserverBase, PerChannelMinMaxObserver
from torchao.quantization.pt2e import quantizer as pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

from jitquant import fx

KEY = "quantization_annotation"
AFFINE = pt2e.QuantizationSpec(torch.int8, MinMaxObserver, -128, 127, torch.per_tensor_affine)
SYMMETRIC = pt2e.QuantizationSpec(torch.int8, MinMaxObserver, -127, 127, torch.per_tensor_symmetric)
WEIGHT = pt2e.QuantizationSpec(
    torch.int8, PerChannelMinMaxObserver, -127, 127, torch.per_channel_symmetric, ch_axis=0
)
HEALTHY_DB = 28


def config(activation=AFFINE, weight=WEIGHT, bias=None):
    return pt2e.QuantizationConfig(activation, activation, weight, bias)


class AnnotateEverything(pt2e.Quantizer):
    """Puts a spec on every node and every edge, whatever it holds."""

    def annotate(self, model):
        for node in model.graph.nodes:
            inputs = dict.fromkeys(node.all_input_nodes, SYMMETRIC)
            node.meta[KEY] = pt2e.QuantizationAnnotation(inputs, SYMMETRIC, _annotated=True)
        return model

    def validate(self, model):
        pass


def x86_quantizer(**activation_changes):
    stock = x86.get_default_x86_inductor_quantization_config()
    activation = dataclasses.replace(stock.input_activation, **activation_changes)
    changed = dataclasses.replace(stock, input_activation=activation, output_activation=activation)
    return x86.X86InductorQuantizer().set_global(changed)


STOCK_QUANTIZERS = {"ours": fx.Quantizer, "x86": x86_quantizer, "everything": AnnotateEverything}
# The same annotations with min-max observers, which convert faster than histograms and forgive no outlier.
QUANTIZERS = STOCK_QUANTIZERS | {
    "ours": lambda: fx.Quantizer(config()),
    "x86": lambda: x86_quantizer(observer_or_fake_quant_ctr=MinMaxObserver),
}


class Net(nn.Module):
    """Runs `function(self, *inputs)`. It has the linear layers `a` and `b`, and any further `parts`."""

    def __init__(self, function, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)
        self.eval().requires_grad_(False)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def export(model, *inputs, dynamic_batch=False):
    shapes = torch.export.ShapesCollection()
    for tensor in inputs if dynamic_batch else ():
        shapes[tensor] = {0: Dim.DYNAMIC}
    return torch.export.export(model, inputs, dynamic_shapes=shapes if dynamic_batch else None)


@contextlib.contextmanager
def nan_in_empty_tensors():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def calibrate(prepared, *calls):
    """Runs each tuple of inputs, and returns every tensor that an observer saw."""
    seen = []
    hooks = [
        module.register_forward_pre_hook(lambda _, args: seen.extend(filter(torch.is_tensor, args)))
        for module in prepared.modules()
        if isinstance(module, ObserverBase) and module.dtype != torch.float32
    ]
    with nan_in_empty_tensors():
        for inputs in calls:
            prepared(*inputs)
    for hook in hooks:
        hook.remove()
    return seen


def quantize(model, quantizer, *calls):
    """Prepares, calibrates and converts, and holds every observed tensor to be sane."""
    example_inputs = None if isinstance(model, torch.export.ExportedProgram) else calls[0]
    prepared = fx.prepare(model, quantizer, example_inputs=example_inputs)
    for tensor in calibrate(prepared, *calls):
        assert tensor.dtype == torch.float32
        assert tensor.abs().max() < 100
    return convert_pt2e(prepared)


def sqnr(expected, actual):
    assert expected.shape == actual.shape
    noise = (expected.double() - actual.double()).norm()
    return float("inf") if noise == 0 else float(20 * torch.log10(expected.detach().norm() / noise.detach()))


def name_of(node):
    return getattr(node.target, "__name__", "").split(".")[0]


def nodes(module, *names):
    """The nodes that call one of these ops, in bodies too."""
    found = []
    for node in module.graph.nodes:
        if name_of(node) in names:
            found.append(node)
        elif node.op == "get_attr" and isinstance(
            body := getattr(module, node.target, 0), torch.fx.GraphModule
        ):
            found += nodes(body, *names)
    return found


def is_dequantized(node):
    return name_of(node).startswith("dequantize")


def int8_layers(module):
    """For each conv and linear layer, whether its input and its weight both come from int8."""
    layers = nodes(module, "linear", "conv1d", "conv2d", "conv3d", "conv_transpose2d")
    return [is_dequantized(layer.args[0]) and is_dequantized(layer.args[1]) for layer in layers]


def observer_of(node):
    """The observer that `node` calls, if it calls one."""
    is_call = isinstance(node, torch.fx.Node) and node.op == "call_module"
    module = node.graph.owning_module.get_submodule(node.target) if is_call else None
    return module if isinstance(module, ObserverBase) else None


def input_observers(node):
    return [observer for source in node.all_input_nodes if (observer := observer_of(source))]


def output_observer(node):
    annotation = node.meta.get(KEY)
    return observer_of(next(iter(node.users))) if annotation and annotation.output_qspec else None
