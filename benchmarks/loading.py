"""The time and memory to load a result, each in a fresh process. Linux only.

    python benchmarks/loading.py [--layers 24 48 96]    how they grow with its attention layers
    python benchmarks/loading.py FILE ...               beside those of reading the file

Times are process CPU seconds, and memory is the peak above that of a process with a one-layer file.
"""

import argparse
import json
import tempfile
import time
import warnings
from pathlib import Path

import torch
from measure import in_fresh_process, machine, megabytes, print_header, print_row, resident_megabytes
from torch import nn

import jitquant.runtime

WIDTH, HEADS = 32, 4


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, mask):
        q, k, v = (f(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        weights = (q @ k.transpose(-2, -1) / (WIDTH / HEADS) ** 0.5 + mask).softmax(-1)
        return x + self.out((weights @ v).transpose(1, 2).flatten(2))


class Stack(nn.ModuleList):
    def forward(self, x, mask):
        for layer in self:
            x = layer(x, mask)
        return x


def write_files(layers, folder):
    stack = Stack(Attention() for _ in range(layers)).eval()
    model = torch.jit.trace(stack, (torch.randn(1, 8, WIDTH), torch.zeros(8, 8)), check_trace=False)
    paths = {kind: Path(folder, f"{kind}-{layers}.pt") for kind in ("float", "int8")}
    model.save(paths["float"])
    jitquant.quantize(model).module.save(paths["int8"])
    return paths


def measure(action, small, path):
    torch.jit.load(small)  # the first load also sets up the compiler
    before, start = resident_megabytes(peak=True), time.process_time()
    torch.jit.load(path) if action == "load" else Path(path).read_bytes()
    return time.process_time() - start, resident_megabytes(peak=True) - before


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[24, 48, 96])
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if options.child:
        print(json.dumps(measure(*options.child)))
        return
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        small = write_files(1, folder)["int8"]

        def cost(action, path):
            return "{:.3f} s, {:.0f} MB".format(*in_fresh_process(__file__, "--child", action, small, path))

        print_header("File", "Size, MB", "Loading", "Reading")
        for path in options.files or [
            path for n in options.layers for path in write_files(n, folder).values()
        ]:
            print_row(path.name, f"{megabytes(path):.1f}", cost("load", path), cost("read", path))


if __name__ == "__main__":
    main()
