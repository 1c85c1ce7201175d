"""resnet18 from its TorchScript file to an ExportedProgram and to ONNX, beside ONNX Runtime's quantizer.

    python benchmarks/export.py FOLDER

FOLDER is the zoo's cache, with resnet18.pt and resnet18.data.pt. Each result is saved and loaded before it
is measured, on images that calibration did not see. The exit status is 1 if an export loses more than two
points of top-1, or if our ONNX file has less than 0.95 of the speed of ONNX Runtime's own.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from measure import in_turns, machine, megabytes, print_header, print_row, sqnr
from onnxruntime import quantization as oq
from torch import Tensor

import jitquant
from jitquant import fx

Calls = list[tuple[Tensor]]
Model = Callable[[Tensor], Tensor]

EXPORTED, OURS, THEIRS = "ExportedProgram", "export_onnx", "ONNX Runtime's quantizer"
MOST_POINTS_LOST, LEAST_SPEED = 2.0, 0.95


def quantize_with_onnxruntime(model: torch.jit.ScriptModule, calls: Calls, path: Path) -> None:
    class Reader(oq.CalibrationDataReader):  # type: ignore[misc]
        feeds = ({"x": x.numpy()} for (x,) in calls)

        def get_next(self) -> dict[str, Any] | None:
            return next(self.feeds, None)

    exported, tidied = path.with_name("float.onnx"), path.with_name("tidied.onnx")
    torch.onnx.export(model, calls[0], exported, input_names=["x"], dynamo=False)
    oq.quant_pre_process(exported, tidied, skip_symbolic_shape=True)
    # 7-bit weights, like ours: they cannot saturate on a CPU without VNNI.
    options = {"per_channel": True, "reduce_range": True, "activation_type": oq.QuantType.QUInt8}
    oq.quantize_static(tidied, path, Reader(), **options)


def load_onnx(path: Path) -> Model:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    runtime = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = runtime.get_inputs()[0].name
    return lambda x: torch.from_numpy(runtime.run(None, {name: x.numpy()})[0])


def measure(zoo: Path, scratch: Path, seconds: float) -> bool:
    files = {
        "float": zoo / "resnet18.pt",
        EXPORTED: scratch / "ours.pt2",
        OURS: scratch / "ours.onnx",
        THEIRS: scratch / "theirs.onnx",
    }
    data = torch.load(zoo / "resnet18.data.pt", mmap=True)
    model = torch.jit.load(files["float"])
    qdq = jitquant.quantize(model, data["calib"]).qdq_module()
    torch.export.save(fx.to_exported_program(qdq, data["calib"][0]), files[EXPORTED])
    jitquant.export_onnx(qdq, data["calib"][0], files[OURS])
    quantize_with_onnxruntime(torch.jit.load(files["float"]), data["calib"], files[THEIRS])

    timed = {name: load_onnx(files[name]) for name in (OURS, THEIRS)}
    models = {"float": model, EXPORTED: torch.export.load(files[EXPORTED]).module(), **timed}
    outputs = {name: [run(*args) for args in data["eval"]] for name, run in models.items()}
    labels = torch.tensor(data["labels"])
    top1 = {
        name: 100 * int((torch.cat(y).argmax(1) == labels).sum()) / len(labels) for name, y in outputs.items()
    }
    times = in_turns(timed, data["eval"][:4], seconds)

    print(f"{machine()}, ONNX Runtime {onnxruntime.__version__}, {len(labels)} images")
    print_header("Model", "MB", "Top-1", "dB", "ms")
    for name, path in files.items():
        decibels = "" if name == "float" else f"{sqnr(outputs['float'], outputs[name]):.1f}"
        time = f"{times[name]:.2f}" if name in times else ""
        print_row(name, f"{megabytes(path):.1f}", f"{top1[name]:.1f}%", decibels, time)
    speed = float(times[THEIRS] / times[OURS])
    print(f"\n{OURS} has {speed:.2f}x the speed of {THEIRS}")
    return speed >= LEAST_SPEED and top1["float"] - min(top1[EXPORTED], top1[OURS]) <= MOST_POINTS_LOST


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=10, help="how long to time the two ONNX files")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        return 0 if measure(options.folder, Path(scratch), options.seconds) else 1


if __name__ == "__main__":
    sys.exit(main())
