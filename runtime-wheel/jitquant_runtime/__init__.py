"""Importing this lets the process load and run the files of jitquant's native backend."""

from pathlib import Path

import torch

__all__ = ["isa", "library_path"]


def library_path() -> str:
    """The shared library, for a host that is not Python: it can be linked, or named in `LD_PRELOAD`."""
    return str(Path(__file__).with_name("libjitquant_runtime.so"))


def isa() -> str:
    """The instruction set that the kernels use in this process, such as `avx2`."""
    return str(torch.ops.jitquant.isa())


def _load() -> None:
    # The process may have a copy already: that of jitquant itself, or one that was built for an older torch.
    if hasattr(torch.ops.jitquant, "isa"):
        return
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):
        raise ImportError(
            f"jitquant_runtime needs torch 2.10 or later, but torch {torch.__version__} is installed: "
            "install torch>=2.10, or build the runtime for this release with "
            f"`cmake -S csrc/runtime -DJITQUANT_TORCH_DIR={Path(torch.__file__).parent}` "
            "in a checkout of jitquant"
        )
    torch.ops.load_library(library_path())


_load()
