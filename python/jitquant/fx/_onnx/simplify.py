"""Constant folding and tidying of an ONNX model, without a change to its arithmetic.

The exporter's own optimizer takes a constant near 0 or 1 for that number: `log(x + 1e-9)` loses its 1e-9.
"""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

# ONNX Runtime finds its int8 kernels only where nothing idle stands between a layer and its Q/DQ.
_EXACT_RULES = (
    rules.collapse_slice_rule,
    rules.dropout_inference_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.remove_optional_bias_from_conv_rule,
    rules.remove_optional_bias_from_conv_transpose_rule,
    rules.remove_optional_bias_from_gemm_rule,
    rules.reshape_reshape_rule,
    rules.squeeze_reshape_1d_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
)


def simplify(model: ir.Model) -> None:
    optimizer.inline(model)
    for _ in range(2):  # Each step leaves work for the other.
        optimizer.fold_constants(model, onnx_shape_inference=True)
        rewriter.rewrite(model, _EXACT_RULES)
    ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)
