"""Float, torch's quantize_jit, ONNX Runtime int8 and jitquant.quantize side by side.

    python benchmarks/peers.py --data FOLDER [--profile] [MODEL ...]

Every model is saved and loaded before it is measured, on inputs that calibration did not see. Speed is
over the frozen float model. "Calibration" is the CPU time of a prepared model over that of the float
model on the same inputs. "Quantize" is the whole jitquant.quantize call, accuracy control included.
The peers' files and outputs are cached.
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import peer_files
import torch
import zoo
from kernel_profile import print_profile
from measure import in_turns, machine, megabytes, print_header, print_row, sqnr
from torch.ao import quantization as aq

import jitquant
from jitquant._base.extension import core
from jitquant._base.modules import MODES, wrap

TOOLS = ("float", "torch", "onnxruntime", "jitquant")
TIMED_INPUTS = {"resnet18": 2, "effnet_lite0": 2, "whisper": 1, "lstm": 2, "dlrm": 100, "silero": 100}


def load(name, tool, path, threads):
    if tool == "onnxruntime":
        return (peer_files.OnnxSilero if name == "silero" else peer_files.OnnxModel)(path, threads)
    model = torch.jit.load(path).eval()
    if tool == "float":
        return torch.jit.freeze(model, ["reset_states"] if hasattr(model, "reset_states") else [])
    return model


def outputs(name, tool, path):
    def compute():
        model = load(name, tool, path, 1)
        if hasattr(model, "reset_states"):
            model.reset_states()
        return [model(*args) for args in zoo.data(name)["eval"]]

    if tool == "jitquant":
        return compute()
    return torch.load(peer_files.cached(f"{path.name}.outputs", lambda file: torch.save(compute(), file)))


def accuracy(name, want, got):
    if labels := zoo.data(name)["labels"]:
        return f"top-1 {(torch.cat(got).argmax(1) == torch.tensor(labels)).float().mean():.1%}"
    if name == "silero":
        return f"{((torch.cat(got) > 0.5) == (torch.cat(want) > 0.5)).float().mean():.1%} agree"
    return ""


def calibration_costs(name, tools):
    if zoo.ZOO[name].mode != "static":
        return {}
    model, qconfig = torch.jit.load(zoo.build(name)), {"": aq.get_default_qconfig("x86")}
    prepared = {}
    if "torch" in tools:
        prepared["torch"] = aq.prepare_jit(model, qconfig)
    if "jitquant" in tools:  # what jitquant.quantize runs its inputs through
        prepared["jitquant"] = wrap(core.prepare_tuned(model._c, MODES["auto"], {}, [], True))
    times = in_turns({"float": model, **prepared}, zoo.data(name)["calib"][:4], 0)
    return {tool: f"{times[tool] / times['float']:.2f}x" for tool in prepared}


def compare(name, options, folder):
    """Print the rows of one model, and return the file of each tool."""
    files, failures, took = {"float": zoo.build(name, options.data)}, {}, {}
    data = zoo.data(name)
    for tool, make in (("torch", peer_files.torch_file), ("onnxruntime", peer_files.onnx_file)):
        if tool in options.tools:
            try:
                files[tool] = make(name)
            except (RuntimeError, ImportError) as error:
                failures[tool] = "not installed" if isinstance(error, ImportError) else "fails"
                print(f"{name}, {tool}: {str(error).strip().splitlines()[0]}", file=sys.stderr)
    if "jitquant" in options.tools:
        model, start = torch.jit.load(files["float"]), time.process_time()
        result = jitquant.quantize(model, data["calib"])
        took["jitquant"] = f"{time.process_time() - start:.1f} s"
        files["jitquant"] = folder / f"{name}.pt"
        torch.jit.save(result.module, files["jitquant"])

    results = {tool: outputs(name, tool, path) for tool, path in files.items()}
    costs = calibration_costs(name, options.tools)
    timings = []
    for threads in options.threads:
        torch.set_num_threads(threads)
        models = {tool: load(name, tool, path, threads) for tool, path in files.items()}
        timings.append(in_turns(models, data["eval"][: TIMED_INPUTS.get(name, 8)], options.seconds, threads))
    torch.set_num_threads(1)

    for tool in TOOLS:
        if tool in failures:
            print_row(name, tool, failures[tool], *[""] * (len(timings) + 4))
        elif tool in files:
            print_row(
                name,
                "onnxruntime (the vendor's float file)"
                if (name, tool) == ("silero", "onnxruntime")
                else tool,
                *(f"{ms[tool]:.3g} ms, {ms['float'] / ms[tool]:.2f}x" for ms in timings),
                f"{megabytes(files[tool]):.1f}",
                "" if tool == "float" else f"{sqnr(results['float'], results[tool]):.1f}",
                accuracy(name, results["float"], results[tool]),
                costs.get(tool, ""),
                took.get(tool, ""),
            )
    return files


@torch.no_grad()
def main():
    parser = zoo.argument_parser(__doc__)
    parser.add_argument(
        "--threads", type=lambda s: [int(n) for n in s.split(",")], default="1,2", help="default: 1,2"
    )
    parser.add_argument(
        "--tools", type=lambda s: s.split(","), default=TOOLS, help=f"default: {','.join(TOOLS)}"
    )
    parser.add_argument("--seconds", type=float, default=5, help="time spent on each timing (default: 5)")
    parser.add_argument("--profile", action="store_true", help="list the top ops of jitquant's result")
    options = parser.parse_args()
    if unknown := set(options.tools) - set(TOOLS):
        parser.error(f"unknown tools: {', '.join(sorted(unknown))}")
    warnings.filterwarnings("ignore", module="torch|transformers")
    torch.set_num_threads(1)

    print(machine())
    speeds = [f"{n} thread{'s' * (n > 1)}" for n in options.threads]
    print_header("Model", "Tool", *speeds, "MB", "dB", "Accuracy", "Calibration", "Quantize")
    with tempfile.TemporaryDirectory() as folder:
        files = {name: compare(name, options, Path(folder)) for name in options.models or zoo.SPEED_MODELS}
        for name, paths in files.items():
            if options.profile and "jitquant" in paths:
                inputs = zoo.data(name)["eval"][: TIMED_INPUTS.get(name, 8)]
                print_profile(name, torch.jit.load(paths["jitquant"]), inputs)


if __name__ == "__main__":
    main()
