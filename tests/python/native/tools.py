"""Short ways to quantize for the native backend."""

import torch
from pipeline.tools import tracks, tuned
from support import function, kernels, kinds, module, nodes

# They change only sizes and strides, or work on numbers and lists.
_FREE_OPS = (
    "Int", "Float", "__getitem__", "chunk", "dim", "expand", "flatten", "floor_divide", "permute", "reshape",
    "select", "size", "slice", "split_with_sizes", "split", "transpose", "unbind", "unflatten", "unsqueeze",
)  # fmt: skip


def calls(model, method="forward"):
    """How often each op of the runtime is called. There must be no other kernels."""
    found = kernels(model, method)
    assert all(kind.startswith("jitquant::") for kind in found)
    return {kind.removeprefix("jitquant::"): count for kind, count in found.items()}


def torch_ops(model):
    """The ops of torch that still compute or copy. A `contiguous` is there for the caller."""
    names = {kind.removeprefix("aten::") for kind in kinds(model) if kind.startswith("aten::")}
    return names - {*_FREE_OPS, "contiguous"}


def rounded_results(model):
    """For each call with an epilogue, whether it gives int8."""
    found = []
    for node in nodes(model.graph):
        if "output_grid" in node.schema():
            names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
            found.append(node.inputsAt(names.index("output_grid")).type().kind() == "TensorType")
    return found


def traced(body, example, **attributes):
    """A traced module whose forward has these statements."""
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    return torch.jit.trace(module(function(f"def forward(self, x):\n{lines}"), **attributes), example)


def native(model, inputs, min_sqnr=28, **options):
    """The result, saved and loaded, which must be close to the model."""
    return tracks(model, tuned(model, inputs, backend="native", **options), inputs, min_sqnr)
