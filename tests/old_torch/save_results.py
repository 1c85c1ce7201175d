"""Step 2, with jitquant: `save_results.py FOLDER` quantizes the models there, and runs each result."""

import io
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
from fuzz import differential
from fuzz.flows import quantized
from pipeline.tools import ENGINES, dynamic, static
from support import engine, reloaded, run, saved, unoptimized
from test_ondevice import quantize as quantize_on_device

import jitquant.ondevice
from jitquant._backend.oldest_torch import why_newer_torch_is_needed

DRAWS_OF_EACH_OP = 4

FLOWS = {
    "torch": lambda model, inputs: quantized(model, inputs).module,
    "native": lambda model, inputs: quantized(model, inputs, backend="native").module,
}
MORE_FLOWS = {
    "quantize_jit": static,
    "quantize_dynamic_jit": lambda model, _: dynamic(model),
    "native-int4": lambda model, inputs: quantized(model, inputs, backend="native", weight_bits=4).module,
    "native-cache": lambda model, inputs: (
        quantized(model, inputs, backend="native", cache_in_place=True).module
    ),
}


def save(model, result, results, path, lite):
    assert not why_newer_torch_is_needed(model._c, result._c), path
    result.save(f"{path}.pt")
    if lite:
        result._save_for_lite_interpreter(f"{path}.ptl")
    torch.save(results, f"{path}.results")


def save_results_of(folder):
    model, is_typical = torch.jit.load(folder / "float.pt"), folder.parent.name == "typical"
    inputs, _ = torch.load(folder / "float.calls", weights_only=False)
    for name, flow in (FLOWS | MORE_FLOWS if is_typical else FLOWS).items():
        with nullcontext() if is_typical else unoptimized(model):  # which saves most of the time
            result = flow(model, inputs)
            save(model, result, run(reloaded(result), inputs), folder / name, is_typical)
    for backend in ("torch", "native") if is_typical else ():
        for mode in ("dynamic", "static"):
            prepared = jitquant.ondevice.prepare(model, mode=mode, backend=backend)
            with torch.jit.optimized_execution(False):
                results = run(quantize_on_device(reloaded(prepared), inputs), inputs)
            save(model, prepared, results, folder / f"ondevice-{backend}-{mode}", lite=True)


def drawn_op(seed):
    """One op's file, and for each engine the calls that it answers or refuses as float does."""
    case = differential.case(seed)
    with engine(case.engine), unoptimized(case.model):
        file = saved(differential.dropin(case)).getvalue()
    calls = {}
    for name in ENGINES:
        with engine(name):
            try:
                loaded = torch.jit.load(io.BytesIO(file))
            except RuntimeError:
                continue
            with unoptimized(loaded):
                answered = [differential.outcome(loaded, args) is not None for args, _ in case.calls]
        pairs = zip(case.calls, answered, strict=True)
        calls[name] = [
            (args, want) for (args, want), is_answered in pairs if is_answered == (want is not None)
        ]
    return {"text": str(case), "float": saved(case.model).getvalue(), "file": file, "calls": calls}


@torch.no_grad()
def main(root):
    for path in sorted(root.glob("*/*/float.pt")):
        save_results_of(path.parent)
    (root / "ops").mkdir(exist_ok=True)
    for seed in range(DRAWS_OF_EACH_OP * len(differential.ROWS)):
        torch.save(drawn_op(seed), root / "ops" / f"{seed}-{differential.row_of(seed).partition('::')[2]}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main(Path(sys.argv[1]))
