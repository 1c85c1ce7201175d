"""Short ways to quantize a module and to look at the result."""

import functools
import zipfile
from collections import Counter

import torch
from support import assert_close, bag_qconfig, function, module, reloaded, run, saved
from torch.ao import quantization as aq

import jitquant

ENGINES = ("x86", "fbgemm", "onednn", "qnnpack")
_QCONFIGS = {
    "static": aq.default_qconfig,
    "per_channel": aq.default_per_channel_qconfig,
    "dynamic": aq.default_dynamic_qconfig,
    "dynamic_per_channel": aq.per_channel_dynamic_qconfig,
    "float16": aq.float16_dynamic_qconfig,
    "weight_only8": aq.float_qparams_weight_only_qconfig,
    "weight_only4": aq.float_qparams_weight_only_qconfig_4bit,
    "placeholder8": bag_qconfig("embedding_bag_byte"),
    "placeholder4": bag_qconfig("embedding_bag_4bit"),
}


@functools.cache
def qconfig(name):
    """Compiling observers takes longer than most tests do, so it is done once."""
    return jitquant.script_qconfig(_QCONFIGS[name])


def _qconfig_dict(given):
    given = given if isinstance(given, dict) else {"": given}
    return {path: qconfig(value) if isinstance(value, str) else value for path, value in given.items()}


def static(model, inputs, qconfigs="static", methods=("forward",), **options):
    return jitquant.quantize_jit(model, _qconfig_dict(qconfigs), run, [inputs, methods], **options)


def dynamic(model, qconfigs="dynamic", **options):
    return jitquant.quantize_dynamic_jit(model, _qconfig_dict(qconfigs), **options)


def either(mode, model, inputs, **options):
    return static(model, inputs, **options) if mode == "static" else dynamic(model, **options)


def tuned(model, inputs=None, **options):
    quantized = jitquant.quantize(model, inputs, min_sqnr=None, **options).module
    assert_accounted_for(quantized)
    return quantized


def checked(model, inputs=None, **options):
    """With the default target. Returns the result, saved and loaded, and its report."""
    result = jitquant.quantize(model, inputs, **options)
    return reloaded(result.module), result.report


def weighted(report):
    """The precision of each layer that has a weight."""
    return {layer.name: layer.precision for layer in report.layers if layer.weight_bytes}


def edited(model, path, old, new):
    """Saves the model with a change to its code, to imitate a file from another machine."""
    with zipfile.ZipFile(saved(model)) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, data.replace(old, new) if name.endswith(".py") else data)
    return path


def ops_run(model, *args):
    """How often one call runs each op, whichever branches it takes."""
    with torch.profiler.profile() as recording:
        model(*args)
    return Counter(event.name for event in recording.events())


def tracks(model, quantized, inputs, min_sqnr=20, methods=("forward",)):
    """Asserts that the result, saved and loaded, is close to the model. Returns the loaded module."""
    loaded = reloaded(quantized)
    assert_close(run(reloaded(model), inputs, methods), run(loaded, inputs, methods), min_sqnr)
    return loaded


def compiled(body, arguments="x", **attributes):
    """A script module whose forward has these statements, which may be parted by semicolons."""
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    forward = function(f"def forward(self, {arguments}):\n{lines}")
    return torch.jit.script(module(forward, **attributes))


def layers(quantized):
    return {layer.name: layer for layer in jitquant.explain(quantized)}


def precisions(quantized):
    return {layer.name: layer.precision for layer in jitquant.explain(quantized)}


def assert_accounted_for(quantized):
    """Each layer names its kernel, or else says why it has none."""
    found = jitquant.explain(quantized)
    assert found
    for layer in found:
        in_float = layer.precision == "float"
        assert (bool(layer.kernel), bool(layer.reason)) == (not in_float, in_float), layer


def records(model):
    """The contents of the module's file, by record name."""
    with zipfile.ZipFile(saved(model)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def tensor_bytes(model):
    return sum(len(data) for name, data in records(model).items() if name.startswith(("data/", "constants/")))
