"""Helpers that the TorchScript test suites share."""

import copy
import functools
import io
import linecache
import math
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch import Tensor, nn
from torch.ao import quantization as aq
from torch.utils._pytree import tree_map_only

# Comparing results


def sqnr(want, got):
    """Signal to quantization noise ratio in dB. NaN in either tensor gives minus infinity."""
    want, got = want.detach().double(), got.detach().double()
    power, noise = want.norm().item(), (want - got).norm().item()
    if noise == 0:
        return math.inf
    return 20 * math.log10(power / noise) if power > 0 and math.isfinite(noise) else -math.inf


def compare(want, got, path=""):
    """Yield (SQNR, path) for each float tensor in two results, and assert that all else is equal."""
    assert isinstance(got, type(want)), f"{path}: {type(got).__name__}, expected {type(want).__name__}"
    if isinstance(want, dict):
        assert want.keys() == got.keys(), f"{path}: keys differ"
        for key in want:
            yield from compare(want[key], got[key], f"{path}[{key}]" if path else key)
    elif isinstance(want, (list, tuple)):
        assert len(want) == len(got), f"{path}: lengths differ"
        for i, pair in enumerate(zip(want, got, strict=True)):
            yield from compare(*pair, f"{path}[{i}]")
    elif isinstance(want, float):
        yield from compare(torch.tensor(want), torch.tensor(got), path)
    elif not isinstance(want, Tensor):
        assert want == got, f"{path}: {got!r}, expected {want!r}"
    else:
        assert want.dtype == got.dtype, f"{path}: dtype {got.dtype}, expected {want.dtype}"
        assert want.shape == got.shape, f"{path}: shape {list(got.shape)}, expected {list(want.shape)}"
        if want.is_floating_point():
            special = ~(want.isfinite() & got.isfinite())
            same = torch.allclose(want[special], got[special], equal_nan=True)
            assert same, f"{path}: NaN or Inf values differ"
            yield sqnr(want[~special], got[~special]), path
        else:
            assert torch.equal(want, got), f"{path}: {int((want != got).sum())} values differ"


def assert_close(want, got, min_sqnr=20):
    worst, path = min(compare(want, got), default=(math.inf, ""))
    assert worst >= min_sqnr, f"{path}: {worst:.1f} dB, expected at least {min_sqnr}"


def assert_identical(want, got):
    assert_close(want, got, math.inf)


@torch.no_grad()
def run(model, inputs, methods=("forward",)):
    """The result of each call, and its arguments afterwards, because a method may change them."""
    results = {}
    for i, args in enumerate(inputs):
        for method in methods:
            mine = copy.deepcopy(args)
            call = model if method == "forward" else getattr(model, method)  # with the hooks
            # Scripted modules of one class share an executor. If another test's module first ran it with
            # gradients on, its results have a grad_fn even here, and such a tensor cannot be deep-copied.
            results[f"{method}#{i}"] = copy.deepcopy(tree_map_only(Tensor, Tensor.detach, call(*mine)))
            results[f"{method}#{i} args"] = mine
    return results


# Looking at modules


def saved(model):
    buffer = io.BytesIO()
    torch.jit.save(model, buffer)
    buffer.seek(0)
    return buffer


def reloaded(model):
    return torch.jit.load(saved(model))


def nodes(block):
    """The nodes of a graph or block in order, those of inner blocks included."""
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from nodes(inner)


def kinds(model, method="forward"):
    """How often each kind of node occurs in a method's inlined graph."""
    graph = model._c._get_method(method).inlined_graph
    return Counter(node.kind() for node in nodes(graph))


def kernels(model, method="forward"):
    """The quantized kernels among `kinds`, without the ops that pack and unpack their weights."""
    prefixes = ("quantized::", "aten::quantized_", "jitquant::")
    found = kinds(model, method).items()
    return Counter({kind: n for kind, n in found if kind.startswith(prefixes) and "pack" not in kind})


def fingerprint(model):
    """The code, tensors and training flags of a module tree, to show that a call left it alone."""
    parts = {name: t.detach().double().numpy().tobytes() for name, t in model.state_dict().items()}
    for path, sub in model.named_modules():
        parts[f"{path}.training"] = getattr(sub, "training", None)
        parts[f"{path}.children"] = [name for name, _ in torch._C.ModuleDict(sub._c).items()]
        for method in sub._c._method_names():
            parts[f"{path}.{method}()"] = sub._c._get_method(method).code
    return parts


@contextmanager
def unchanged(model):
    before = fingerprint(model)
    yield
    after = fingerprint(model)
    changed = sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))
    assert not changed, "the input module was changed"


def unoptimized(model):
    """Turns the executor's optimization off. A function that first ran so would never inline its own calls,
    in any later test, so those that the model reaches are inlined first."""
    for sub in model.modules():
        for method in sub._c._method_names():
            _ = sub._c._get_method(method).inlined_graph
    return torch.jit.optimized_execution(False)


@contextmanager
def engine(name):
    if name not in torch.backends.quantized.supported_engines:
        pytest.skip(f"this build of torch has no {name} engine")
    previous, torch.backends.quantized.engine = torch.backends.quantized.engine, name
    try:
        yield
    finally:
        torch.backends.quantized.engine = previous


# Building small modules


def module(*methods, **attributes):
    """An eager module with these functions as methods; self.a and self.b default to Linear layers."""
    instance = type("Net", (nn.Module,), {fn.__name__: fn for fn in methods})()
    defaults = {name: fc() for name in "ab" if any(name in fn.__code__.co_names for fn in methods)}
    for name, value in {**defaults, **attributes}.items():
        if type(value) is Tensor:
            instance.register_buffer(name, value)
        else:
            setattr(instance, name, value)
    return instance.eval()


def script(*methods, **attributes):
    return torch.jit.script(module(*methods, **attributes))


def chain(*layers):
    return torch.jit.script(nn.Sequential(*layers).eval())


@functools.cache
def function(source):
    """The function that `source` defines, in a form whose text TorchScript can find."""
    filename = f"<generated {len(source)} {hash(source):x}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {"__name__": "generated", "torch": torch, "F": nn.functional, "Tensor": Tensor}
    known = set(scope) | {"__builtins__"}
    exec(compile(source, filename, "exec"), scope)
    return [value for name, value in scope.items() if name not in known][-1]


def fc():
    return nn.Linear(8, 8)


def conv(kernel=3, padding=1, **options):
    return nn.Conv2d(4, 4, kernel, padding=padding, **options)


def bn(kind=nn.BatchNorm2d, channels=4, **options):
    """A batch norm that is far from the identity."""
    layer = kind(channels, **options)
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.3, 1.5)
    return layer


def bag_qconfig(op="embedding_bag_byte"):
    placeholder = aq.PlaceholderObserver.with_args
    return aq.QConfig(placeholder(dtype=torch.float, custom_op_name=op), placeholder(custom_op_name=op))


def recipe_of(layers):
    return {"format": "jitquant-recipe", "version": 1, "layers": layers}


# Inputs, as lists of argument tuples


def batches(*shape):
    return [(torch.randn(*shape),) for _ in range(3)]


def rows():
    return batches(16, 8)


def images():
    return batches(2, 4, 8, 8)


def with_each(inputs, *values):
    return [(*args, value) for value in values for args in inputs[:2]]


def bag_inputs(offsets=(0, 4, 9), dtype=torch.int64):
    return [(torch.randint(10, (12,), dtype=dtype), torch.tensor(offsets, dtype=dtype)) for _ in range(3)]
