"""Imports the C++ extension, once it is known to fit the installed torch."""

import importlib
from pathlib import Path

# The extension has no search path of its own: it uses the libraries that this import loads.
import torch

# setup.py writes this file. A development build has none.
_BUILT_FOR = Path(__file__).parents[1] / "_built_for.txt"
_REBUILD = "reinstall jitquant from source with `pip install --force-reinstall --no-deps --no-cache-dir`"


def _load() -> None:
    # The CPU and CUDA builds of one release differ in the local label only, and share an ABI.
    running = torch.__version__.partition("+")[0]
    built_for = _BUILT_FOR.read_text().strip() if _BUILT_FOR.exists() else running
    if built_for != running:
        raise ImportError(
            f"jitquant was built for torch {built_for}, but torch {running} is installed: "
            f"install torch=={built_for}, or {_REBUILD}"
        )
    try:
        importlib.import_module("jitquant._C")
    except ModuleNotFoundError:
        raise ImportError(
            "jitquant's C++ extension is not built: run `pip install .` or `make build` in the checkout"
        ) from None
    except ImportError as error:
        raise ImportError(f"jitquant's C++ extension does not fit torch {running}: {_REBUILD}") from error


_load()

from jitquant import _C as core  # noqa: E402

__all__ = ["core"]
