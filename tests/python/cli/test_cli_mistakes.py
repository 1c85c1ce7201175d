"""Bad models and destinations get one message, and no file is written or damaged."""

import functools
import os
import resource
import signal
import struct
import zipfile
from pathlib import Path

import pytest
import torch
from cli_support import fails, jitquant, mlp, save
from safetensors.torch import save_file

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
