"""Importing this lets the process load and run files of the native backend."""

from jitquant._backend import native

__all__ = ["isa", "library_path"]

native.load()


def library_path() -> str:
    """The shared library, which can be copied to wherever a native file is to run."""
    return str(native.library_path())


def isa() -> str:
    """The instruction set that the kernels use in this process, such as `avx2`."""
    return native.isa()
