"""Small TorchScript models that are easy to quantize wrongly, each with its right answer.

A case returns (float module, list of input tuples[, qconfig_dict]), and check.py judges it.
Anything without a stock quantized kernel may stay in float, but must still be right.
"""

from conformance import (  # noqa: F401 (importing a topic registers its cases)
    control_flow,
    controls,
    embeddings,
    library,
    mutation,
    operators,
    sharing,
    weights,
    workflow,
)
from conformance.cases import CASES

__all__ = ["CASES"]
