"""What the exporter would drop without a word, or write as a file that cannot run."""

from __future__ import annotations

from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from jitquant._base.errors import QuantizationError
from jitquant.fx._aten.aliases import find_state
from jitquant.fx._aten.nodes import all_nodes, arguments, op_name
from jitquant.fx._onnx.opset import for_each


def refuse_what_would_be_lost(program: ExportedProgram) -> None:
    for node in find_state(program.module()):
        kind = "attribute" if node.op == "get_attr" else "input"
        raise QuantizationError(
            f"a call changes the {kind} '{node.target}', and an ONNX model has no state: "
            "take the old value as an input, and return the new one"
        )
    for node in all_nodes(program.graph_module):
        if reason := _reason(op_name(node), arguments(node)):
            raise QuantizationError(f"'{node.name}'{_place(node)} {reason}")


def _place(node: Node) -> str:
    lines = (node.stack_trace or "").strip().splitlines()
    return f" ({lines[0].removesuffix(', in forward')})" if lines else ""


def _reason(name: str, given: dict[str, Any]) -> str | None:
    if given.get("divisor_override") is not None:
        return "has a divisor_override, which ONNX pools lack"
    factors = [given.get(each) for each in ("scales", "scales_d", "scales_h", "scales_w")]
    if any(isinstance(factor, float) and not factor.is_integer() for factor in factors):
        return "resizes by both a size and a fraction; ONNX takes one"
    if name.endswith("_aa") and given["align_corners"]:
        return "antialiases with aligned corners, which ONNX does otherwise"
    if _pads_past_its_stride(given):
        return "has an output_padding as large as its stride, which ONNX Runtime refuses"
    if name == "lstm" and _has_projections(given):
        return "has projections (proj_size), which ONNX's LSTM lacks"
    if name == "cross_entropy_loss" and (
        given["label_smoothing"] or _value(given["target"]).is_floating_point()
    ):
        return "has label smoothing or soft targets, which ONNX's loss lacks"
    if name == "multinomial" and not given["replacement"] and given["num_samples"] != 1:
        return "draws without replacement, which ONNX cannot"
    if name == "as_strided" and not _is_as_stored(given):
        return "reads the memory under a view, and ONNX tensors have no views"
    return None


def _value(node: Node) -> Any:
    return node.meta["val"]


def _pads_past_its_stride(given: dict[str, Any]) -> bool:
    if "output_padding" not in given or not given.get("transposed", True):
        return False
    dims = _value(given["weight"]).dim() - 2
    paddings, strides = (for_each(dims, given[name]) for name in ("output_padding", "stride"))
    return any(padding >= stride for padding, stride in zip(paddings, strides, strict=True))


def _has_projections(given: dict[str, Any]) -> bool:
    layers = given["num_layers"] * (2 if given["bidirectional"] else 1)
    return bool(len(given["params"]) > layers * (4 if given["has_biases"] else 2))


def _is_as_stored(given: dict[str, Any]) -> bool:
    source = _value(given["self"])
    is_offset_right = given["storage_offset"] is None or statically_known_true(source.storage_offset() == 0)
    return bool(is_offset_right and source.is_contiguous())
