"""`jitquant quantize --format ondevice`."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Literal

from torch.jit import ScriptModule

from jitquant import ondevice
from jitquant._backend import native
from jitquant._base.calls import public_methods
from jitquant._files.writing import staged
from jitquant._reports import text
from jitquant.cli._formats import write_mobile
from jitquant.cli._inputs import Inputs
from jitquant.cli._terminal import Terminal

_BUNDLED_INPUTS = 4


def write_for_device(
    term: Terminal,
    module: ScriptModule,
    extra_files: dict[str, bytes],
    is_static: bool,
    backend: Literal["torch", "native"],
    samples: Inputs | None,
    output: Path,
    force: bool,
) -> None:
    # The device calibrates on its own data, and every bundled input makes the file larger.
    examples = list(itertools.islice(samples, _BUNDLED_INPUTS)) if samples else None
    mode: Literal["static", "dynamic"] = "static" if is_static else "dynamic"
    own = [name for name in public_methods(module._c) if "." not in name]
    prepared = ondevice.prepare(
        module,
        None,
        "forward" if "forward" in own or not own else own,
        mode=mode,
        example_inputs=examples,
        backend=backend,
    )
    with staged(output, force=force) as temporary:
        write_mobile(prepared, temporary, extra_files)
    methods = [name for name in prepared._c._method_names() if name != native.FORMAT_METHOD]
    term.json({"output": str(output), "mode": mode, "methods": methods})
    term.line(f"Wrote {output} ({text.size(output.stat().st_size)}), ready for {mode} quantization.")
    term.line(f"Methods: {', '.join(methods)}")
