"""An export, loaded back from its bytes into what will run it, and called as the module was."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from jitquant._base.errors import QuantizationError, gist
from jitquant._reports.delegation import Delegation
from jitquant.fx import to_exported_program
from jitquant.fx._aten.flat_calls import FlatCalls


class Export(nn.Module):
    content: bytes
    runtime: str
    has_int8_kernels: bool
    delegation: Delegation | None = None
    notes: Sequence[str] = ()  # the warnings of making it, for a report

    def forward(self, *args: Any) -> Any:
        try:
            return self._run(args)
        except Exception as error:  # each runtime has its own types, and callers expect TorchScript's
            raise RuntimeError(" ".join(str(error).split())) from error

    def _run(self, args: tuple[Any, ...]) -> Any:
        raise NotImplementedError


class ProgramExport(Export):
    has_int8_kernels = False  # run eagerly, it only simulates them

    def __init__(self, qdq: ScriptModule, example: tuple[Any, ...], extra_files: Mapping[str, str]) -> None:
        super().__init__()
        program, buffer = to_exported_program(qdq, example), io.BytesIO()
        try:
            torch.export.save(program, buffer, extra_files=dict(extra_files))
            self.content, self.runtime = buffer.getvalue(), "torch.export"
            self._module = torch.export.load(io.BytesIO(self.content)).module()
        except Exception as error:  # the serializer raises almost any type
            raise QuantizationError(f"torch cannot save and load this program: {gist(error)}") from None

    def _run(self, args: tuple[Any, ...]) -> Any:
        return self._module(*args)


class OnnxExport(Export):
    has_int8_kernels = True

    def __init__(self, qdq: ScriptModule, example: tuple[Any, ...], extra_files: Mapping[str, str]) -> None:
        import onnxruntime

        from jitquant.fx._onnx.convert import to_onnx

        super().__init__()
        program = to_exported_program(qdq, example)
        self.content = to_onnx(program, qdq, example, extra_files)
        self.runtime = f"ONNX Runtime {onnxruntime.__version__}"
        self._calls = FlatCalls(program, example)
        self._complex = {
            node.name
            for node in program.graph.nodes
            if isinstance(value := node.meta.get("val"), Tensor) and value.is_complex()
        }

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # it raises its errors too
        # Its idle threads would slow the float model, which is timed in turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(self.content, options, ["CPUExecutionProvider"])
        except Exception as error:  # as in forward
            raise QuantizationError(f"{self.runtime} cannot load the export: {gist(error)}") from None

    def __deepcopy__(self, memo: dict[int, Any]) -> OnnxExport:
        return self  # it has no state

    def _run(self, args: tuple[Any, ...]) -> Any:
        feed = {
            formal.name: (torch.view_as_real(x) if x.is_complex() else x).numpy(force=True)
            for formal, x in zip(self._session.get_inputs(), self._calls.inputs(args), strict=True)
        }
        results = map(torch.from_numpy, self._session.run(None, feed))
        return self._calls.result(
            torch.view_as_complex(result) if name in self._complex else result
            for name, result in zip(self._calls.output_names, results, strict=False)
        )
