"""The one exception that bad input raises."""


class QuantizationError(RuntimeError, ValueError):
    """Bad input. The message names the cause, and the input is as it was.

    It has both bases because torch's quantization raises either, and callers catch those.
    """

    __module__ = "jitquant"


def gist(error: BaseException) -> str:
    """The cause of an error from torch, without the TorchScript traceback that precedes it."""
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        text = text.rpartition("<--- HERE")[2].rpartition("Error: ")[2].strip()
    return text.splitlines()[0].strip() if text else type(error).__name__
