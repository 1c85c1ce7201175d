"""The one exception that bad input raises, and what other errors mean."""

import re

_NO_MEMORY = re.compile(
    r"(can't|cannot|could not|failed to) allocate|bad_alloc|failed to map segment", re.IGNORECASE
)


class QuantizationError(RuntimeError, ValueError):
    """Bad input. The message names the cause, and the input is as it was.

    It has both bases because torch's quantization raises either, and callers catch those.
    """

    __module__ = "jitquant"


def lack_of_memory(error: BaseException | None) -> bool:
    """Whether `error` is a failed allocation, or came from one. Torch has no type for those on the CPU."""
    if error is None:
        return False
    is_own = isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))
    return is_own or lack_of_memory(error.__cause__ or error.__context__)


def gist(error: BaseException) -> str:
    """The cause of an error from torch, without the TorchScript traceback that precedes it."""
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        text = text.rpartition("<--- HERE")[2].rpartition("Error: ")[2].strip()
    return text.splitlines()[0].strip() if text else type(error).__name__
