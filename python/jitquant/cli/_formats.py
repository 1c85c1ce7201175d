"""The kinds of file that `quantize` writes. Each is loaded back before it gets its name."""

from __future__ import annotations

import importlib.util
import io
import itertools
import warnings
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from torch.jit import ScriptModule
from torch.jit.mobile import _load_for_lite_interpreter

from jitquant._backend.choice import Backend
from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError, gist
from jitquant._base.weights import require_room_to_save
from jitquant.cli._signature import Arguments

if TYPE_CHECKING:
    from jitquant._export.loaded import Export


class Format(str, Enum):
    torchscript = "torchscript"
    mobile = "mobile"
    ondevice = "ondevice"
    exported = "exported"
    onnx = "onnx"
    executorch = "executorch"

    @property
    def is_export(self) -> bool:
        return self in _EXTRAS

    def planning_backend(self, chosen: Literal["torch", "native"]) -> Literal["torch", "native", "xnnpack"]:
        return "xnnpack" if self is Format.executorch else chosen


_BY_SUFFIX = {".ptl": Format.mobile, ".pt2": Format.exported, ".onnx": Format.onnx, ".pte": Format.executorch}
_EXTRAS = {
    Format.exported: ("fx", ["torchao"]),
    Format.onnx: ("onnx", ["torchao", "onnx", "onnxscript", "onnxruntime"]),
    Format.executorch: ("executorch", ["torchao", "executorch"]),
}


def choose_format(given: Format | None, output: Path, has_inputs: bool, backend: Backend) -> Format:
    """The format to write. Raises now if writing it could only fail after the long work."""
    chosen = given or _BY_SUFFIX.get(output.suffix.lower(), Format.torchscript)
    if chosen is Format.ondevice and backend.weight_bits != 8:
        raise QuantizationError(
            "--format ondevice has only 8-bit weights, as no accuracy is checked on the device"
        )
    if chosen is Format.ondevice and backend.cache_in_place:
        raise QuantizationError(
            "--format ondevice leaves attention to torch, so --cache-in-place does not apply"
        )
    if chosen.is_export:
        if backend.is_native:
            raise QuantizationError(
                f"--format {chosen.value} runs on another runtime's kernels: leave out --backend native"
            )
        extra, packages = _EXTRAS[chosen]
        if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
            raise QuantizationError(
                f"--format {chosen.value} needs {' and '.join(missing)}: install jitquant's [{extra}] extra"
            )
        if not has_inputs:
            raise QuantizationError(f"--format {chosen.value} needs --inputs, to export the model with")
    return chosen


def write_mobile(module: ScriptModule, path: Path, extra_files: Mapping[str, bytes]) -> None:
    require_room_to_save(module._c)
    try:
        content = module._save_to_buffer_for_lite_interpreter(_extra_files=dict(extra_files))
        _load_for_lite_interpreter(io.BytesIO(content))
    except RuntimeError as error:
        raise QuantizationError(f"the lite interpreter cannot run this model: {gist(error)}") from None
    path.write_bytes(content)


def make_export(
    chosen: Format,
    qdq: ScriptModule,
    example: Arguments,
    extra_files: Mapping[str, bytes],
    samples: Iterable[Sample] = (),
) -> Export:
    """An ExecuTorch file takes the sizes that `samples` show. The others take any that the code allows."""
    from jitquant._export.loaded import OnnxExport, ProgramExport  # they need the extras

    with warnings.catch_warnings(record=True) as caught:
        texts = _as_text(extra_files)
        if chosen is Format.executorch:
            others = (sample.args for sample in samples if sample.method == "forward")
            export = _make_executorch(qdq, itertools.chain([example], others), texts)
        else:
            export = (OnnxExport if chosen is Format.onnx else ProgramExport)(qdq, example, texts)
    export.notes = list(dict.fromkeys(str(warning.message) for warning in caught))
    return export


def _make_executorch(qdq: ScriptModule, calls: Iterable[Arguments], texts: Mapping[str, str]) -> Export:
    from jitquant._export.check import check_on_example
    from jitquant._export.loaded_executorch import ExecuTorchExport, use_torchs_thread_count
    from jitquant.fx._executorch.shapes import shapes_seen_in

    use_torchs_thread_count()
    example, dynamic_shapes = shapes_seen_in(calls)
    export = ExecuTorchExport(qdq, example, dynamic_shapes, texts)
    check_on_example(export, qdq, example)  # which holds even where the user has set no target
    return export


def _as_text(extra_files: Mapping[str, bytes]) -> dict[str, str]:
    texts = {}
    for name, content in extra_files.items():
        try:
            texts[name] = content.decode()
        except UnicodeDecodeError:
            warnings.warn(f"the extra file {name} is left out: this format holds only text", stacklevel=1)
    return texts
