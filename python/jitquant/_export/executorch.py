"""Writes a TorchScript module as an ExecuTorch file."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch

from jitquant._files.writing import check_destination, staged
from jitquant._reports.delegation import Delegation

_NEEDED = ("torchao", "executorch")


def export_executorch(
    script_module: torch.jit.ScriptModule,
    example_inputs: tuple[Any, ...] | list[Any] | torch.Tensor,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
) -> Delegation:
    """Writes a Q/DQ or float module as a `.pte` file for XNNPACK, and returns how much of it that runs.

    The file is run on the example in ExecuTorch's runtime, and compared with the module, before it replaces
    one at `path`. Its `forward` takes the tensors among the arguments, and returns a flat list.

    Args:
        script_module: A module from `qdq_module()`, best with `backend="xnnpack"`, one from `debug=True`,
            or a float one. It is not changed.
        example_inputs: The positional arguments of one call.
        path: Where to write.
        dynamic_shapes: As for `torch.export.export`, with a `max` for each dimension. By default, the file
            takes only the example's sizes.

    Raises:
        ImportError: The extra `jitquant[executorch]` is not installed.
        QuantizationError: The module is finalized or does what ExecuTorch cannot, the file's results differ
            from the module's, or `path` cannot be written.
    """
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise ImportError(f"export_executorch needs {' and '.join(missing)}: install jitquant[executorch]")
    from jitquant._export.check import check_on_example
    from jitquant._export.loaded_executorch import ExecuTorchExport
    from jitquant.fx._aten.export import as_arguments

    check_destination(Path(path), force=True)
    example = as_arguments(example_inputs)
    export = ExecuTorchExport(script_module, example, dynamic_shapes, {})
    check_on_example(export, script_module, example)
    with staged(Path(path), force=True) as temporary:
        temporary.write_bytes(export.content)
    assert export.delegation is not None
    return export.delegation
