"""Runs the command in a process of its own, and small models to run it on."""

import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

# Each run forks from a server that has imported torch, which would otherwise be most of its time.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["pytest", "jitquant.cli"])


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        def reject(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=reject)


def _child(arguments, folder, out, err, before):
    os.chdir(folder)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    torch.set_num_threads(1)
    if before:
        before()
    sys.argv = ["jitquant", *arguments]
    runpy.run_module("jitquant", run_name="__main__")


def jitquant(*arguments, code=0, before=None):
    """Runs `python -m jitquant` and checks its exit code. `before` runs first, in that process."""
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        process = _PROCESSES.Process(
            target=_child, args=([str(a) for a in arguments], os.getcwd(), out.name, err.name, before)
        )
        process.start()
        process.join()
        run = Run(process.exitcode, out.read(), err.read())
    assert run.code == code, run.err
    return run


def fails(*arguments, code=2, before=None):
    """The one message of a run that must fail without changing any file."""
    files = _snapshot()
    run = jitquant(*arguments, code=code, before=before)
    assert _snapshot() == files
    assert "Traceback" not in run.err
    assert run.out == ""
    assert sum(line.startswith("Error: ") for line in run.err.splitlines()) == 1
    assert run.err.splitlines()[-1].startswith("Error: ")
    return run.err.splitlines()[-1]


def _snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def save(model, path="model.pt", example=None, extra_files=None):
    module = torch.jit.script(model.eval()) if example is None else torch.jit.trace(model.eval(), example)
    torch.jit.save(module, path, extra_files)
    return module


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, padding=1)
        self.norm = nn.BatchNorm2d(32)
        self.body = nn.Conv2d(32, 64, 3, padding=1)
        self.head = nn.Linear(64, 256)

    def forward(self, image: Tensor) -> Tensor:
        x = self.body(self.norm(self.stem(image)).relu()).relu()
        return self.head(x.mean((2, 3)))


def mlp():
    return nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128))
