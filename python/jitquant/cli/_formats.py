"""The kinds of file that `quantize` writes. Each writer loads its file back."""

from __future__ import annotations

import importlib.util
import io
import warnings
from collections.abc import Mapping
from enum import Enum
from pathlib import Path

import torch
from torch.jit import ScriptModule
from torch.jit.mobile import _load_for_lite_interpreter

import jitquant
from jitquant._base.errors import QuantizationError, gist
from jitquant._files.models import write_model
from jitquant.cli._signature import Arguments


class Format(str, Enum):
    torchscript = "torchscript"
    mobile = "mobile"
    ondevice = "ondevice"
    exported = "exported"
    onnx = "onnx"


_BY_SUFFIX = {".ptl": Format.mobile, ".pt2": Format.exported, ".onnx": Format.onnx}
_EXTRAS = {Format.exported: ("fx", ["torchao"]), Format.onnx: ("onnx", ["torchao", "onnx", "onnxscript"])}


def choose_format(given: Format | None, output: Path, has_inputs: bool) -> Format:
    """The format to write. Raises now if writing it could only fail after the long work."""
    chosen = given or _BY_SUFFIX.get(output.suffix.lower(), Format.torchscript)
    if chosen in _EXTRAS:
        extra, packages = _EXTRAS[chosen]
        if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
            raise QuantizationError(
                f"--format {chosen.value} needs {' and '.join(missing)}: install jitquant's [{extra}] extra"
            )
        if not has_inputs:
            raise QuantizationError(f"--format {chosen.value} needs --inputs, to export the model with")
    return chosen


def write(
    chosen: Format, result: jitquant.Result, example: Arguments, path: Path, extra_files: Mapping[str, bytes]
) -> None:
    if chosen is Format.mobile:
        write_mobile(result.module, path, extra_files)
    elif chosen is Format.exported:
        _write_exported(result.qdq_module(), example, path, extra_files)
    elif chosen is Format.onnx:
        _write_onnx(result.qdq_module(), example, path, extra_files)
    else:
        write_model(result.module, path, extra_files)


def write_mobile(module: ScriptModule, path: Path, extra_files: Mapping[str, bytes]) -> None:
    try:
        content = module._save_to_buffer_for_lite_interpreter(_extra_files=dict(extra_files))
    except RuntimeError as error:
        raise QuantizationError(f"the lite interpreter cannot run this model: {gist(error)}") from None
    path.write_bytes(content)
    _load_for_lite_interpreter(path)


def _write_exported(qdq: ScriptModule, example: Arguments, path: Path, extra: Mapping[str, bytes]) -> None:
    from jitquant.fx import to_exported_program

    # As for TorchScript, torch's writer is kept away from a disk that may be full.
    buffer = io.BytesIO()
    torch.export.save(to_exported_program(qdq, example), buffer, extra_files=_as_text(extra))
    path.write_bytes(buffer.getbuffer())
    with path.open("rb") as file:
        torch.export.load(file)


def _write_onnx(qdq: ScriptModule, example: Arguments, path: Path, extra: Mapping[str, bytes]) -> None:
    import onnx

    jitquant.export_onnx(qdq, example, path)
    if extra:
        model = onnx.load_model(path, "protobuf")
        for key, value in _as_text(extra).items():
            model.metadata_props.add(key=key, value=value)
        onnx.save_model(model, path, "protobuf")
    onnx.checker.check_model(path)


def _as_text(extra_files: Mapping[str, bytes]) -> dict[str, str]:
    texts = {}
    for name, content in extra_files.items():
        try:
            texts[name] = content.decode()
        except UnicodeDecodeError:
            warnings.warn(f"the extra file {name} is left out: this format holds only text", stacklevel=1)
    return texts
