"""How the default quantizer treats each op. An op that is not here runs in float."""

from __future__ import annotations

from enum import Enum, auto

from jitquant.fx._aten import ops
from jitquant.fx._aten.ops import names


class Rule(Enum):
    WEIGHTED = auto()  # Input, weight and bias specs; may fuse with what follows.
    OWN = auto()  # Each input and the output are observed apart.
    SHARED = auto()  # The inputs and a float output have one set of qparams.
    NEGATE = auto()  # SHARED if the range is symmetric, else OWN.
    INHERIT = auto()  # Takes its producer's qparams, or else is SHARED.
    ITEM = auto()  # Takes the qparams of the op that made the tuple, or else nothing.
    OUTPUT = auto()  # Only the output is observed.


_ROWS = {
    Rule.WEIGHTED: ops.WEIGHTED,
    Rule.OWN: names("""
        abs ceil floor round trunc sign exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal square erf
        sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh logit
        sigmoid hardsigmoid hardswish silu gelu elu selu celu leaky_relu mish softplus glu
        softmax _softmax log_softmax _log_softmax sum cumsum pow
        add sub rsub mul div mm bmm matmul addmm baddbmm minimum maximum
    """),
    Rule.SHARED: ops.RESHAPE
    | ops.JOIN
    | names("""
        repeat repeat_interleave tile flip roll gather index index_select amax amin
        pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d
        upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
        clamp clip clamp_min clamp_max
        index_put masked_fill slice_scatter select_scatter
        eq ne lt le gt ge
    """),
    Rule.NEGATE: names("neg"),
    Rule.INHERIT: ops.COPY
    | names("""
        relu relu6 hardtanh mean dropout feature_dropout pixel_shuffle pixel_unshuffle copy
        max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices
        avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
        _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    """),
    Rule.ITEM: names("getitem"),
    Rule.OUTPUT: ops.CONSTANT_FACTORY,
}

RULES = {name: rule for rule, row in _ROWS.items() for name in row}
