"""Safe int8 quantization of torch.export graphs, on torchao's PT2E, and a way there from TorchScript."""

from jitquant._base.notes import only_errors_from

try:
    # It reports each of its GPU libraries that does not load, and torch what it registers in an old way.
    with only_errors_from("torchao", "torch.utils._pytree"):
        import torchao.quantization.pt2e  # noqa: F401
except ModuleNotFoundError as error:
    if not (error.name or "").startswith("torchao"):
        raise
    raise ImportError("jitquant.fx needs torchao 0.18: install jitquant[fx]") from error

from jitquant.fx._pt2e.check import check
from jitquant.fx._pt2e.lower import lower_like_ops
from jitquant.fx._pt2e.prepare import prepare
from jitquant.fx._pt2e.quantizer import Quantizer
from jitquant.fx._script.to_exported import to_exported_program

__all__ = ["Quantizer", "check", "lower_like_ops", "prepare", "to_exported_program"]
