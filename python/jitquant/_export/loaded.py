"""An export, loaded back from its bytes into what will run it, and called as the module was."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.graph_signature import ConstantArgument
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves, tree_unflatten

from jitquant._base.errors import QuantizationError, gist
from jitquant._base.trees import tensors_in
from jitquant._reports.delegation import Delegation
from jitquant.fx import to_exported_program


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

        from jitquant.fx._onnx.convert import output_arguments, to_onnx

        super().__init__()
        program = to_exported_program(qdq, example)
        self.content = to_onnx(program, qdq, example, extra_files)
        self.runtime = f"ONNX Runtime {onnxruntime.__version__}"
        self._fixed = _non_tensors(tree_leaves(example))
        self._outputs, self._spec = output_arguments(program), program.call_spec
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
        given = self._spec.in_spec.flatten_up_to((args, {}))  # with keys in the example's order
        if _non_tensors(given) != self._fixed:
            raise ValueError(f"the arguments that are no tensors are fixed at {self._fixed}")
        feed = {
            formal.name: (torch.view_as_real(x) if x.is_complex() else x).numpy(force=True)
            for formal, x in zip(self._session.get_inputs(), tensors_in(given), strict=True)
        }
        results = map(torch.from_numpy, self._session.run(None, feed))
        leaves: list[Any] = [
            arg.value if isinstance(arg, ConstantArgument) else next(results) for arg in self._outputs
        ]
        leaves = [
            torch.view_as_complex(leaf) if arg.name in self._complex else leaf
            for arg, leaf in zip(self._outputs, leaves, strict=True)
        ]
        return tree_unflatten(leaves, self._spec.out_spec)


def _non_tensors(leaves: list[Any]) -> list[Any]:
    return [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
