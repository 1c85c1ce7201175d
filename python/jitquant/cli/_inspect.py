"""`jitquant inspect`."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from torch.jit import ScriptModule

import jitquant
from jitquant._backend import native
from jitquant._base.calls import public_methods
from jitquant._base.errors import QuantizationError
from jitquant._base.weights import bytes_by_module
from jitquant._files.archive import Archive, is_flatbuffer, traced_inputs
from jitquant._files.models import load_model
from jitquant._quantizing.quantize import preview
from jitquant._reports import text
from jitquant._reports.repeats import split_repeats
from jitquant._reports.report import Layer
from jitquant._reports.tables import LAYER_COLUMNS, layer_row
from jitquant.cli import _options
from jitquant.cli._quantize import BackendName
from jitquant.cli._signature import describe, method_signature
from jitquant.cli._tables import count_precisions
from jitquant.cli._terminal import log, terminal

_PARTS = {"data": "attributes", "constants": "constants", "code": "code", "extra": "extra files"}
_MODULES_SHOWN = 8


def inspect(
    model: _options.ModelArgument,
    backend: Annotated[
        BackendName, typer.Option("--backend", metavar="BACKEND", help="Plan for torch, or for native.")
    ] = BackendName.torch,
    as_json: _options.JsonOption = False,
) -> None:
    """Show a model's methods, where its bytes are, and what would be quantized.

    For a model that jitquant quantized, show what was done.
    """
    with terminal(as_json) as term:
        log.info("Loading %s", model)
        module, extra_files = load_model(model)
        schemas = {name: module._c._get_method(name).schema for name in module._c._method_names()}
        is_native = schemas.pop(native.FORMAT_METHOD, None) is not None
        if "forward" not in schemas:  # then its children are what is called
            schemas |= {
                name: m.schema for name, m in public_methods(module._c).items() if name.count(".") == 1
            }
        methods = {
            name: f"{name.removesuffix(s.name)}{method_signature(s)} -> {s.returns[0].type.annotation_str}"
            for name, s in schemas.items()
        }
        traced = describe(traced_inputs(model)) or None
        total = model.stat().st_size
        parts, modules = _bytes_by_part(model), dict(bytes_by_module(module._c).most_common())
        log.info("Planning")
        try:
            layers, quantized = _layers(module, backend)
            refusal = None
        except QuantizationError as error:  # the methods and sizes are still worth showing
            layers, quantized, refusal = [], False, str(error)

        term.json(
            {
                "format": "jitquant-inspection",
                "version": 1,
                "methods": methods,
                "traced_with": traced,
                "extra_files": list(extra_files),
                "bytes": total,
                "bytes_by_part": parts,
                "bytes_by_module": modules,
                "quantized": quantized,
                "backend": "native" if is_native else "torch" if quantized else None,
                "planned_for": None if quantized or refusal else backend.value,
                "refusal": refusal,
                "layers": [asdict(layer) for layer in layers],
            }
        )
        term.table(["Methods"], [[line] for line in methods.values()])
        if traced:
            term.line(f"Traced with {traced}")
        if extra_files:
            term.line(f"Extra files: {', '.join(extra_files)}")
        if is_native:
            term.line(f"Needs the native runtime: {native.library_path().name}")
        if traced or extra_files or is_native:
            term.line()
        shares = [*parts.items(), ("total", total)]
        term.table(("Part of the file", "Size", "Share"), _share_rows(shares, total), right=(1, 2))
        if largest := [(path or "(root)", size) for path, size in modules.items()][:_MODULES_SHOWN]:
            term.table(("Largest modules", "Size", "Share"), _share_rows(largest, total), right=(1, 2))
        if refusal:
            term.line(f"It cannot be quantized: {refusal}")
            return
        if not layers:
            term.line("No layer of this model has a quantized kernel.")
            return
        # Nothing was measured, so the SQNR column is left out.
        header, *rows = ((*row[:4], row[5]) for row in (LAYER_COLUMNS, *map(layer_row, layers)))
        if not quantized:  # kernels are chosen after calibration
            header = (*header[:-1], "Why it stays in float")
        term.table(header, rows, right=(3,))
        plan = f"With --inputs on the {backend.value} backend, and before accuracy is checked"
        lead = "Quantized by jitquant" if quantized else plan
        term.line(f"{lead}: {count_precisions(layers)}.")


def _layers(module: ScriptModule, backend: BackendName) -> tuple[list[Layer], bool]:
    try:
        return split_repeats(jitquant.explain(module), called=())[0], True
    except QuantizationError:
        return preview(module, backend.value), False


def _bytes_by_part(path: Path) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    if is_flatbuffer(path):
        return {}
    for name, size in Archive(path).bytes_in_file().items():
        if part := _PARTS.get(name.partition("/")[0].removesuffix(".pkl")):
            sizes[part] += size
    sizes["other"] = path.stat().st_size - sizes.total()
    return dict(sizes.most_common())


def _share_rows(sizes: list[tuple[str, int]], total: int) -> list[tuple[str, str, str]]:
    return [(name, text.size(size), f"{size / total:.0%}") for name, size in sizes]
