"""Bad models and destinations get one message, and no file is written or damaged."""

import functools
import os
import resource
import signal
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_support import fails, jitquant, mlp, save
from safetensors.torch import save_file
from torch import nn

QUANTIZE = ("quantize", "model.pt", "-o", "out.pt")


def rewrite(change):
    """Applies change(name, content) to each record of model.pt."""
    with zipfile.ZipFile("model.pt") as archive:
        content = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("model.pt", "w") as archive:
        for name, data in content.items():
            archive.writestr(name, change(name, data))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: torch.save(mlp().state_dict(), path), "state dict"),
        (lambda path: torch.save(mlp(), path), "pickled eager model"),
        (lambda path: torch.save(mlp(), path, _use_new_zipfile_serialization=False), "Python pickle"),
        (lambda path: save_file(mlp().state_dict(), path), "safetensors"),
        (lambda path: Path(path).write_text("<html>Not found</html>"), "not a TorchScript file"),
    ],
)
def test_not_torchscript(write, cause):
    write("model.pt")
    message = fails(*QUANTIZE)
    assert cause in message
    assert "torch.jit.script" in message


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "No such file"),
        (Path.touch, "is empty"),
        (Path.mkdir, "is a folder"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    ],
)
def test_no_model(write, cause):
    write(Path("model.pt"))
    assert cause in fails(*QUANTIZE)


@pytest.mark.parametrize(
    "command", [QUANTIZE, ("inspect", "model.pt"), ("compare", "model.pt", "model.pt", "--inputs", "x.npy")]
)
def test_truncated_model(command):
    save(mlp())
    np.save("x.npy", np.ones((1, 128)))
    os.truncate("model.pt", 100_000)
    assert "model.pt is truncated" in fails(*command)


def test_damaged_weights():
    save(mlp())
    with open("model.pt", "r+b") as file:
        file.seek(50_000)
        file.write(bytes(100))
    assert "model.pt is damaged" in fails(*QUANTIZE)


def test_archive_that_claims_an_absurd_size():
    save(mlp())
    content = bytearray(Path("model.pt").read_bytes())
    struct.pack_into("<I", content, content.index(b"PK\x01\x02") + 24, 4_000_000_000)
    Path("model.pt").write_bytes(content)
    assert "claims to hold 4.0 GB" in fails(*QUANTIZE)


def test_tensor_larger_than_its_record():
    save(mlp())
    rewrite(lambda name, data: data[:16] if name.endswith("/data/0") else data)
    assert "model.pt" in fails(*QUANTIZE)


def test_weights_that_were_never_loaded():
    save(mlp().to("meta"))
    assert "on the meta device" in fails(*QUANTIZE)


def test_missing_custom_op():
    save(mlp())
    rewrite(lambda name, data: data.replace(b"torch.relu(", b"ops.acme.fast_relu("))
    assert "custom op acme::fast_relu" in fails(*QUANTIZE)


def test_already_quantized():
    save(mlp(), "float.pt")
    jitquant("quantize", "float.pt", "-o", "model.pt")
    assert "already quantized" in fails(*QUANTIZE)


def test_unknown_layer(convnet):
    assert "haed" in fails(*QUANTIZE, "--skip", "haed")
    Path("r.json").write_text('{"format": "jitquant-recipe", "version": 1, "layers": {"haed": "float"}}')
    assert "haed" in fails(*QUANTIZE, "--recipe", "r.json")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--min-sqnr", "20"], "needs --inputs"),
        (["--keys", "0"], "need --inputs"),
        (["--mode", "static"], "inputs"),
        (["--format", "ondevice", "--skip", "0"], "do not apply"),
        (["--report", "out.pt"], "two outputs"),
        (["--report", "model.pt", "--force"], "also read"),
        (["--report", "missing/report.html"], "no folder"),
        (["--report", "."], "is a folder"),
        (["--recipe", "missing.json"], "No such file"),
    ],
)
def test_flags_that_cannot_work(flags, cause):
    save(mlp())
    assert cause in fails(*QUANTIZE, *flags)


@pytest.mark.parametrize("flags", [["--min-sqnr", "nan"], ["--mode", "fast"], ["--batch-size", "0"]])
def test_bad_values_are_usage_errors(flags):
    assert flags[0] in jitquant(*QUANTIZE, *flags, code=2).err


def test_error_as_json():
    assert "No such file" in jitquant(*QUANTIZE, "--json", code=2).json["error"]


def test_only_force_overwrites():
    save(mlp())
    Path("out.pt").write_text("precious")
    Path("out.pt").chmod(0o640)
    assert "--force" in fails(*QUANTIZE)
    jitquant(*QUANTIZE, "--force")
    assert torch.jit.load("out.pt")(torch.ones(1, 128)).shape == (1, 128)
    assert Path("out.pt").stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir()) == ["model.pt", "out.pt"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--recipe", "r.json", "--report", "r.json"],
        ["--inputs", "in", "--save-recipe", "in/1.npy"],
        ["--validation", "linked", "--report", "in/1.npy"],
    ],
)
def test_force_replaces_nothing_that_is_read(flags):
    save(mlp())
    Path("r.json").write_text('{"format": "jitquant-recipe", "version": 1, "layers": {}}')
    os.mkdir("in"), os.mkdir("linked"), os.symlink("../in/1.npy", "linked/1.npy")
    np.save("in/1.npy", np.ones((1, 128)))
    assert "also read" in fails(*QUANTIZE, "--force", *flags)


class Packs(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(8, 8)

    def forward(self, x, lengths):
        return self.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths))[0].data


def test_a_file_that_the_lite_interpreter_does_not_load():
    save(Packs())
    assert "lite interpreter cannot run" in fails(*QUANTIZE, "--format", "ondevice")


def test_a_model_past_the_size_limit_is_never_run():
    save(mlp(), "small.pt")
    np.save("x.npy", np.ones((1, 128)))
    model = torch.jit.script(nn.Module())
    model.define("def f0(self, x):\n  return x + 1\n")
    for level in range(1, 23):
        model.define(f"def f{level}(self, x):\n  return self.f{level - 1}(self.f{level - 1}(x))\n")
    model.define("def forward(self, x):\n  return self.f22(x)\n")
    model.eval().save("model.pt")
    for command in (QUANTIZE, ("compare", "model.pt", "small.pt"), ("compare", "small.pt", "model.pt")):
        assert "size limit" in fails(*command, "--inputs", "x.npy")


def limit_memory(spare):
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + spare
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


@pytest.mark.parametrize("spare", [20_000_000, 100_000_000], ids=["to load", "to save"])
def test_out_of_memory(spare):
    save(nn.Embedding(10_000, 1000))
    assert "out of memory" in fails(*QUANTIZE, before=functools.partial(limit_memory, spare))


def fill(descriptor):
    os.dup2(os.open("/dev/full", os.O_WRONLY), descriptor)


def close_the_pipe():
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.close(reader)


@pytest.mark.parametrize("command", [["inspect", "model.pt"], ["inspect", "model.pt", "--json"], ["--help"]])
def test_a_full_stdout(command):
    save(mlp())
    assert "cannot write to stdout: No space" in fails(*command, before=functools.partial(fill, 1))


@pytest.mark.parametrize("before", [close_the_pipe, functools.partial(fill, 2)])
def test_text_that_no_one_reads_does_not_fail_a_run(before):
    save(mlp())
    jitquant(*QUANTIZE, before=before)
    assert Path("out.pt").exists()


@pytest.mark.parametrize(
    ("torch_code", "code", "message"),
    [
        ("import signal; signal.raise_signal(signal.SIGINT)", -signal.SIGINT, ""),
        ("raise ImportError('torch is broken')", 2, "Error: torch is broken\n"),
    ],
)
def test_a_start_that_ends_in_the_import_of_torch(torch_code, code, message):
    Path("torch.py").write_text(torch_code)
    start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    start += "from _jitquant_launcher import main; main()"
    run = subprocess.run([sys.executable, "-c", start], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (code, message)


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_full_disk_keeps_the_old_file():
    save(mlp())
    Path("out.pt").write_text("precious")
    message = fails(*QUANTIZE, "--force", "--report", "report.json", before=limit_file_size)
    assert "cannot write out.pt" in message


def signal_before_rename(number):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    os.fsync = lambda _: signal.raise_signal(number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_keeps_the_old_file(number):
    save(mlp())
    Path("out.pt").write_text("precious")
    before = functools.partial(signal_before_rename, number)
    assert "interrupted" in fails(*QUANTIZE, "--force", "--report", "report.json", code=130, before=before)
