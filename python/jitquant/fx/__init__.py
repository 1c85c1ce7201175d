"""Safe int8 quantization of torch.export graphs, on torchao's PT2E, and a way there from TorchScript."""

try:
    import torchao.quantization.pt2e  # noqa: F401
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("torchao"):
        raise
    raise ImportError("jitquant.fx needs torchao 0.18: install jitquant[fx]") from error

from ._check import check
from ._from_script import to_exported_program
from ._lower import lower_like_ops
from ._prepare import prepare
from ._quantizer import Quantizer

__all__ = ["Quantizer", "check", "lower_like_ops", "prepare", "to_exported_program"]
