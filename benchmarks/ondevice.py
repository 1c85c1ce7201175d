"""Models that quantize themselves in the lite interpreter: size, memory and latency, before and after.

    python benchmarks/ondevice.py [--data FOLDER] [--engine qnnpack] [MODEL ...]

The defaults are minilm (dynamic) and resnet18 (static). The device is a fresh process that never imports
jitquant, on one thread. Memory is its resident size over that before it loaded the file (Linux only).
The lite interpreter cannot save from Python, so the size afterwards is that of the same module
quantized and saved by full TorchScript.
"""

import argparse
import ctypes
import json
import tempfile
import time
import warnings
from pathlib import Path

import torch
import zoo
from measure import (
    in_fresh_process,
    in_turns,
    machine,
    megabytes,
    print_header,
    print_row,
    resident_megabytes,
    sqnr,
)
from torch.jit.mobile import _load_for_lite_interpreter


def inputs_of(name, part, count):
    """Copies, so that pages of the mapped data file do not come in while memory is measured."""
    return [tuple(t.clone() for t in args) for args in zoo.data(name)[part][:count]]


def quantize(call, calibration):
    call("reset_observers_forward")
    for args in calibration:
        call("observe_forward", *args)
    call("quantize_forward", *calibration[0])


def memory_in_use():
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps freed blocks otherwise
    return resident_megabytes()


def device(name, path):
    calibration = inputs_of(name, "calib", zoo.N_CALIB if zoo.ZOO[name].mode == "static" else 1)
    inputs = inputs_of(name, "eval", 8)
    empty = memory_in_use()
    model = _load_for_lite_interpreter(path)

    def state(method):
        def call(*args):
            return model.run_method(method, *args)

        latency = in_turns({method: call}, inputs, 2)[method]
        return [call(*args) for args in inputs], {"ms": latency, "memory": memory_in_use() - empty}

    want, before = state("forward")
    start = time.process_time()
    quantize(model.run_method, calibration)
    seconds = time.process_time() - start
    got, after = state("quantized_forward")
    peak = resident_megabytes(peak=True) - empty
    return {"before": before, "after": after, "peak": peak, "seconds": seconds, "sqnr": sqnr(want, got)}


def report(name, options, folder):
    import jitquant.ondevice

    mode, shipped, kept = zoo.ZOO[name].mode, folder / "prepared.ptl", folder / "quantized.ptl"
    model = jitquant.ondevice.prepare(torch.jit.load(zoo.build(name, options.data)), mode=mode)
    model._save_for_lite_interpreter(str(shipped))
    result = in_fresh_process(__file__, "--engine", options.engine, "--child", shipped, name)
    quantize(lambda method, *args: getattr(model, method)(*args), inputs_of(name, "calib", 1))
    model._save_for_lite_interpreter(str(kept))
    before, after = result["before"], result["after"]
    print_row(
        name,
        mode,
        f"{megabytes(shipped):.1f} -> {megabytes(kept):.1f}",
        f"{before['memory']:.0f} -> {after['memory']:.0f}",
        f"{result['peak']:.0f}",
        f"{before['ms']:.1f} -> {after['ms']:.1f}",
        f"{result['seconds']:.1f}",
        f"{result['sqnr']:.1f}",
    )


@torch.no_grad()
def main():
    engines = torch.backends.quantized
    parser = zoo.argument_parser(__doc__)
    parser.add_argument("--engine", choices=engines.supported_engines, default=engines.engine)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message="(?s).*deprecated")
    torch.set_num_threads(1)
    engines.engine = options.engine
    if options.child:
        print(json.dumps(device(*options.models, options.child)))
        return
    print(f"{machine()}, {options.engine} engine")
    print_header("Model", "Mode", "File, MB", "Memory, MB", "Peak, MB", "Latency, ms", "To quantize, s", "dB")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models or ["minilm", "resnet18"]:
            report(name, options, Path(folder))


if __name__ == "__main__":
    main()
