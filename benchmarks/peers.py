"""jitquant's backends beside float, torch's quantize_jit, ONNX Runtime, and OpenVINO with NNCF.

    python benchmarks/peers.py --data FOLDER [--batch N] [--profile] [MODEL ...]
    python benchmarks/peers.py --architectures

Every model is saved and loaded before it is measured, on inputs that calibration did not see. The peers'
files are cached, and ours are left in the cache's folder `results`. Exits with 1 if a floor is missed.
"""

import math
import statistics
import sys
import time
import warnings
from dataclasses import dataclass, field
from functools import partial

import peer_files
import torch
import zoo
from architectures import ARCHITECTURES
from kernel_profile import print_profile, share_in_torch, work_of
from limits import limits
from measure import in_turns, machine, megabytes, print_header, print_row, sqnr

import jitquant

PEER_FILES = {
    "torch's tool": peer_files.torch_file,
    "ONNX Runtime": peer_files.onnx_runtime_file,
    "OpenVINO": peer_files.openvino_file,
    "OpenVINO, f32": peer_files.openvino_file,
}
RUNTIMES = {
    "ONNX Runtime": peer_files.in_onnx_runtime,
    "OpenVINO": peer_files.in_openvino,
    "OpenVINO, f32": partial(peer_files.in_openvino, INFERENCE_PRECISION_HINT="f32"),
}
BACKENDS = ("torch", "native")
TOOLS = (*PEER_FILES, *BACKENDS)
ARCHITECTURE_TOOLS = (*RUNTIMES, "native")

# The native backend's speed over the faster peer's, on one thread at batch 1, and otherwise.
SPEED_FLOORS = {
    "resnet18": 1.0, "effnet_lite0": 1.1, "effnet_b0": 1.45, "vit": 1.05, "wav2vec2": 1.1, "distilbert": 1.3,
    "minilm": 1.5, "whisper": 1.05, "lstm": 1.1, "dlrm": 1.3, "silero": 1.3,
}  # fmt: skip
OTHER_SPEED_FLOOR = 1.0
ARCHITECTURE_SPEED_FLOOR, MAX_SHARE_IN_TORCH = 0.9, 0.1
MEAN_FLOORS = {"zoo": 1.35, "architectures": 1.2}
# The least agreement and the most megabytes, on both backends.
ACCURACY_FLOORS = {"effnet_b0": (0.96, 6.5), "vit": (0.97, 90), "wav2vec2": (0.95, 100)}
MOST_DECIBELS_LOST = 2  # by the native backend against the torch one, unless it agrees with float as often


@dataclass
class Race:
    name: str
    files: dict = field(default_factory=dict)
    seconds: dict = field(default_factory=dict)  # to quantize
    fidelity: dict = field(default_factory=dict)  # SQNR and agreement
    times: dict = field(default_factory=dict)  # by thread count, then by tool
    multiply_adds: int = 0
    share_in_torch: float = 0  # of the native result's time

    @property
    def tools(self):
        return ARCHITECTURE_TOOLS if self.name in ARCHITECTURES else TOOLS

    def lead(self, threads):
        times = self.times[threads]
        return min((times[tool] for tool in RUNTIMES if tool in times), default=math.nan) / times["native"]

    def load(self, tool, threads=1):
        if tool not in RUNTIMES:
            return torch.jit.load(self.files[tool]).eval()
        kind = peer_files.PeerSilero if self.name == "silero" else peer_files.PeerModel
        return kind(*RUNTIMES[tool](self.files[tool], threads))

    def megabytes(self, tool):
        path = self.files[tool]
        return megabytes(path.with_suffix(".bin") if path.suffix == ".xml" else path)

    def missed_floors(self, batch):
        for threads in self.times:
            floor = SPEED_FLOORS.get(self.name) if threads == batch == 1 else OTHER_SPEED_FLOOR
            floor = ARCHITECTURE_SPEED_FLOOR if self.name in ARCHITECTURES else floor
            if self.lead(threads) < floor:
                yield f"{self.lead(threads):.2f}x the faster peer on {threads} threads, under {floor}"
        if self.name in ARCHITECTURES and self.share_in_torch > MAX_SHARE_IN_TORCH:
            yield f"{self.share_in_torch:.0%} of its time is in torch's ops"
        if self.name in ARCHITECTURES or not self.fidelity:
            return
        least, most = ACCURACY_FLOORS.get(self.name, (0, math.inf))
        for backend in BACKENDS:
            if self.fidelity[backend][1] < least or self.megabytes(backend) > most:
                yield f"the {backend} backend is under {least:.0%} or over {most} MB"
        (stock_db, stock_share), (own_db, own_share) = (self.fidelity[backend] for backend in BACKENDS)
        if own_db < stock_db - MOST_DECIBELS_LOST and own_share < stock_share:
            yield "the native backend is less faithful than the torch one"


def make_files(race, folder, batch):
    race.files["float"] = zoo.build(race.name, folder)
    for tool in filter(PEER_FILES.__contains__, race.tools):
        try:
            race.files[tool] = PEER_FILES[tool](race.name, batch, folder)
        except (RuntimeError, ImportError) as error:
            print(f"{race.name}, {tool}: {str(error).strip().splitlines()[0]}", file=sys.stderr)
    target = {"min_sqnr": None} if race.name in ARCHITECTURES else {}
    for backend in filter(BACKENDS.__contains__, race.tools):
        start = time.process_time()
        result = jitquant.quantize(
            race.files["float"], zoo.data(race.name)["calib"], backend=backend, **target
        )
        race.seconds[backend] = time.process_time() - start
        race.files[backend] = zoo.result_path(race.name, backend)
        result.module.save(race.files[backend])


def measure_fidelity(race):
    def scores(tool):
        model = race.load(tool)
        return torch.cat([model(*args).flatten(0, -2).clone() for args in zoo.data(race.name)["eval"]])

    def decisions(rows):
        return rows.argmax(1) if rows.size(1) > 1 else rows > 0.5

    want = scores("float")
    for tool in filter(race.files.__contains__, TOOLS):
        got = scores(tool)
        race.fidelity[tool] = sqnr([want], [got]), (decisions(want) == decisions(got)).double().mean().item()


def measure_speed(race, args, threads, seconds):
    torch.set_num_threads(threads)
    models = {tool: race.load(tool, threads) for tool in TOOLS if tool in race.files}
    floats = {"frozen": torch.jit.freeze(race.load("float"))}
    if zoo.ZOO[race.name].mode == "static":
        floats["optimized"] = torch.jit.optimize_for_inference(race.load("float"))
    # A lap is long enough that the cache is the model's own for most of it.
    calls = math.ceil(10 / in_turns({"": models["native"]}, [args], 0, threads)[""])
    times = in_turns(models | floats, [args] * calls, seconds, threads)
    race.times[threads] = times | {"float": min(times[kind] for kind in floats)}
    torch.set_num_threads(1)


def tools_of(races):
    return [tool for tool in TOOLS if any(tool in race.tools for race in races)]


def mean_lead(races, threads):
    return statistics.geometric_mean(race.lead(threads) for race in races)


def print_speeds(races, threads):
    peak, tools = limits().multiply_adds * threads, tools_of(races)
    print(f"\n{threads} thread(s), which do {peak / 1e9:.0f} G multiply-adds/s on registers alone.")
    print_header("Model", "Float, ms", *tools, "Lead", "G multiply-adds/s", "Of the limit", "In torch's ops")
    for race in races:
        times = race.times[threads]
        speeds = (f"{times['float'] / times[tool]:.2f}x" if tool in times else "none" for tool in tools)
        rate = race.multiply_adds / times["native"] * 1e3
        shares = f"{rate / peak:.0%}", f"{race.share_in_torch:.0%}"
        print_row(
            race.name,
            f"{times['float']:.3g}",
            *speeds,
            f"{race.lead(threads):.2f}x",
            f"{rate / 1e9:.0f}",
            *shares,
        )
    print(f"\nGeometric mean of the leads: {mean_lead(races, threads):.2f}x")


def print_fidelity(races):
    print_header("Model", "Float, MB", *tools_of(races), "Seconds to quantize")
    for race in races:
        cells = (
            "{:.1f} dB, {:.1%}, {:.1f} MB".format(*race.fidelity[tool], race.megabytes(tool))
            if tool in race.fidelity
            else "none"
            for tool in tools_of(races)
        )
        print_row(
            race.name,
            f"{race.megabytes('float'):.1f}",
            *cells,
            ", ".join(f"{s:.0f}" for s in race.seconds.values()),
        )


@torch.no_grad()
def main():
    parser = zoo.argument_parser(__doc__)
    parser.add_argument(
        "--threads", type=lambda s: [int(n) for n in s.split(",")], default="1,2", help="default: 1,2"
    )
    parser.add_argument(
        "--batch", type=int, default=1, help="for the image and text models; above 1, only speed is measured"
    )
    parser.add_argument("--seconds", type=float, default=8, help="time spent on each timing (default: 8)")
    parser.add_argument("--profile", action="store_true", help="list the top ops of each native result")
    parser.add_argument(
        "--architectures", action="store_true", help="the models of architectures.py, in place of the zoo"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    print(machine())
    races = [
        Race(name) for name in options.models or (ARCHITECTURES if options.architectures else SPEED_FLOORS)
    ]
    for race in races:
        make_files(race, options.data, options.batch)
        if options.batch == 1:
            measure_fidelity(race)
        inputs = sorted(zoo.data(race.name)["eval"], key=lambda args: args[0].numel())
        typical = zoo.batched(inputs[len(inputs) // 2], options.batch)
        race.multiply_adds = work_of(race.load("native"), [typical]).total()
        race.share_in_torch = share_in_torch(race.load("native"), [typical] * 4)
        for threads in options.threads:
            measure_speed(race, typical, threads, options.seconds)
        if options.profile:
            print_profile(race.name, race.load("native"), [typical] * 4)
    for threads in options.threads:
        print_speeds(races, threads)
    if options.batch == 1:
        print_fidelity(races)
    missed = [f"{race.name}: {floor}" for race in races for floor in race.missed_floors(options.batch)]
    floor = MEAN_FLOORS["architectures" if options.architectures else "zoo"]
    if not options.models and options.batch == 1 and 1 in options.threads and mean_lead(races, 1) < floor:
        missed.append(f"the mean of the leads is under {floor}")
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
