"""Measuring and printing, for all the benchmarks."""

import json
import math
import platform
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch


def sqnr(want, got):
    """Signal to quantization noise ratio in dB, over two lists of outputs."""
    want, got = (torch.cat([t.flatten() for t in side]).double() for side in (want, got))
    noise = (want - got).norm().item()
    return 20 * math.log10(want.norm().item() / noise) if noise else math.inf


def in_turns(calls, inputs, seconds, threads=1):
    """The median milliseconds per input of each callable in a dict.

    They take turns in a shuffled order, and each lap is taken relative to its round, so that a change in
    the machine's load hits them all alike. One thread is timed in process CPU time, which other processes
    hardly disturb; several threads need the wall clock.
    """
    clock = time.process_time if threads == 1 else time.perf_counter
    for call in calls.values():
        for args in (inputs * 3)[: max(3, len(inputs))]:  # TorchScript optimizes on the first calls
            call(*args)
    rounds, order = [], random.Random(0)
    deadline = time.perf_counter() + seconds
    while len(rounds) < 9 or time.perf_counter() < deadline:
        laps = {}
        for name in order.sample(list(calls), len(calls)):
            start = clock()
            for args in inputs:
                calls[name](*args)
            laps[name] = (clock() - start) * 1000 / len(inputs)
        rounds.append((statistics.geometric_mean(laps.values()), laps))
    typical = statistics.median(pace for pace, _ in rounds)
    return {name: typical * statistics.median(laps[name] / pace for pace, laps in rounds) for name in calls}


def megabytes(path):
    return Path(path).stat().st_size / 1e6


def resident_megabytes(peak=False):
    """This process's resident memory on Linux. getrusage would include the peak of its parent."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM" if peak else "VmRSS"].split()[0]) * 1024 / 1e6


def in_fresh_process(script, *arguments):
    """Run a script and return the JSON on the last line that it prints."""
    command = [sys.executable, str(script), *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    cpu = next(names, platform.machine())
    return f"{cpu} ({torch.backends.cpu.get_cpu_capability()}), torch {torch.__version__}"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))
