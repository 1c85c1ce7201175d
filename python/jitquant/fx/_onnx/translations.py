"""ONNX for the ops that torch's exporter lacks, gets wrong, or leaves to float kernels."""

from jitquant.fx._onnx.factories import FACTORIES
from jitquant.fx._onnx.indexing import INDEXING
from jitquant.fx._onnx.layers import LAYERS
from jitquant.fx._onnx.pointwise import POINTWISE
from jitquant.fx._onnx.pooling import POOLING
from jitquant.fx._onnx.quantized import QUANTIZED
from jitquant.fx._onnx.reductions import REDUCTIONS
from jitquant.fx._onnx.resizing import RESIZINGS
from jitquant.fx._onnx.sizes import SIZES

TRANSLATIONS = (
    FACTORIES | INDEXING | LAYERS | POINTWISE | POOLING | QUANTIZED | REDUCTIONS | RESIZINGS | SIZES
)
