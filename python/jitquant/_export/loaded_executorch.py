"""An ExecuTorch file, loaded back into ExecuTorch's runtime, and called as the module was."""

from __future__ import annotations

import copy
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from typing import IO, Any

import torch
from torch import Tensor
from torch.jit import ScriptModule
from torch.utils._pytree import tree_map_only

from jitquant._base.errors import QuantizationError, gist
from jitquant._export.loaded import Export
from jitquant.fx import to_exported_program
from jitquant.fx._aten.aliases import find_state
from jitquant.fx._aten.flat_calls import FlatCalls
from jitquant.fx._executorch.convert import to_executorch

_STDERR = 2


class ExecuTorchExport(Export):
    has_int8_kernels = True

    def __init__(
        self, qdq: ScriptModule, example: tuple[Any, ...], dynamic_shapes: Any, extra_files: Mapping[str, str]
    ) -> None:
        super().__init__()
        example = tree_map_only(Tensor, Tensor.contiguous, example)
        if dynamic_shapes is None:
            dynamic_shapes = {}  # every size is fixed
        texts = dict(extra_files)
        if texts.pop("forward", None) is not None:
            warnings.warn(
                "the extra file forward is left out: it would be a method of that name", stacklevel=1
            )
        program = to_exported_program(qdq, example, dynamic_shapes)
        self._calls = FlatCalls(program, example)
        self._has_state = bool(find_state(program.module(check_guards=False)))
        self.content, self._inputs, self.delegation = to_executorch(program, example, texts)
        self.runtime = f"ExecuTorch {metadata.version('executorch')}"
        self._method: Any = None
        self._loaded()

    def __deepcopy__(self, memo: dict[int, Any]) -> ExecuTorchExport:
        """A copy starts from the state in the file."""
        if not self._has_state:
            return self
        fresh = copy.copy(self)
        fresh._method = None
        return fresh

    def _run(self, args: tuple[Any, ...]) -> Any:
        tensors = [x.detach().contiguous() for x in self._calls.inputs(args)]
        for shape, tensor in zip(self._inputs, tensors, strict=True):
            if not shape.takes(tensor):  # the runtime would give only a code
                raise ValueError(f"it takes {shape}")
        return self._calls.result(self._loaded().execute(tensors))

    def _loaded(self) -> Any:
        from executorch.runtime import Runtime

        if self._method is None:
            with _runtime_log() as log:
                try:
                    self._program = Runtime.get().load_program(self.content)
                    self._method = self._program.load_method("forward")
                except RuntimeError as error:
                    log.seek(0)
                    lines = [line for line in log if not line.startswith("[cpuinfo")]
                    cause = lines[0].partition("] ")[2].strip() if lines else gist(error)
                    raise QuantizationError(f"{self.runtime} cannot load the export: {cause}") from None
        return self._method


def use_torchs_thread_count() -> None:
    """For a fair timing. It breaks programs that are already loaded, so only a command may call it."""
    from executorch.extension.pybindings import portable_lib

    with _runtime_log():
        if portable_lib._threadpool_get_thread_count() != torch.get_num_threads():
            portable_lib._unsafe_reset_threadpool(torch.get_num_threads())


@contextmanager
def _runtime_log() -> Iterator[IO[str]]:
    """The runtime's errors have only a code. It writes their cause, and much else, to stderr."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        stderr = os.dup(_STDERR)
        os.dup2(log.fileno(), _STDERR)
        try:
            yield log
        finally:
            os.dup2(stderr, _STDERR)
            os.close(stderr)
