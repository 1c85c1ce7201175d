"""Native files where they are served: other processes, threads and the lite interpreter."""

import ctypes
import io
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from pipeline.tools import edited, tuned
from support import assert_close, assert_identical, chain, conv, fc, images, nodes, run
from test_ondevice import Device, every_runtime, quantize
from torch import nn
from torch.jit.mobile import _load_for_lite_interpreter

import jitquant
import jitquant.ondevice
import jitquant.runtime
from native.tools import calls, native

pytestmark = pytest.mark.usefixtures("untimed")

ROOT = Path(__file__).parents[3]


def network():
    return chain(conv(), nn.ReLU(), conv(groups=4), nn.MaxPool2d(1), nn.LayerNorm(8), fc())


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_a_copy_of_the_library_serves_without_the_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, x = native(network(), images()), images()[0][0]
    result.save("model.pt")
    torch.save(x, "x.pt")
    shutil.copy(jitquant.runtime.library_path(), "runtime.so")
    done = python(
        """
import sys, torch
try:
    torch.jit.load("model.pt")
except RuntimeError as error:
    print("jitquant::" in str(error))
torch.ops.load_library("./runtime.so")
torch.save(torch.jit.load("model.pt")(torch.load("x.pt")), "y.pt")
print(torch.ops.jitquant.isa(), "jitquant" in sys.modules)
import jitquant.runtime
torch.ops.load_library(jitquant.runtime.library_path())
""",
        JITQUANT_ISA="portable",
    )
    assert (done.returncode, done.stdout.split()) == (0, ["True", "portable", "False"]), done.stderr
    assert_close(result(x), torch.load("y.pt"), 40)


def test_an_unknown_instruction_set_is_refused():
    done = python("import jitquant.runtime; jitquant.runtime.isa()", JITQUANT_ISA="sse9")
    assert "QuantizationError: JITQUANT_ISA is 'sse9'" in done.stderr


def test_the_report_names_the_backend_and_the_instruction_set():
    report = jitquant.quantize(network(), images(), backend="native").report
    assert (report.backend, report.engine, report.isa) == ("native", "", jitquant.runtime.isa())
    assert report.isa in str(report)
    assert jitquant.Report.from_json(report.to_json()).isa == report.isa


def test_a_file_that_needs_a_newer_runtime_says_so(tmp_path):
    path = edited(native(network(), images()), tmp_path / "new.pt", b"runtime_format_1", b"runtime_format_7")
    with pytest.raises(jitquant.QuantizationError, match=r"newer runtime.*format 7"):
        jitquant.quantize(path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "cuda"}, "'torch' or 'native'"),
        ({"backend": "native", "engine": "x86"}, "engine"),
        ({"backend": "native", "weight_bits": 2}, "8 or 4"),
        ({"weight_bits": 4}, "need backend='native'"),
    ],
)
def test_options_that_do_not_fit(options, words):
    with pytest.raises(jitquant.QuantizationError, match=words):
        jitquant.quantize(network(), **options)


def test_a_native_result_is_neither_exported_nor_quantized_again():
    from jitquant.fx import to_exported_program

    result = jitquant.quantize(network(), images(), backend="native")
    with pytest.raises(jitquant.QuantizationError, match="no Q/DQ form"):
        result.qdq_module()
    with pytest.raises(jitquant.QuantizationError, match="jitquant::conv"):
        to_exported_program(result.module, images()[0])
    with pytest.raises(jitquant.QuantizationError, match="already"):
        jitquant.quantize(result.module)


def test_many_threads_call_one_module():
    result, inputs = native(network(), images()), [x for (x,) in images() * 20]
    with ThreadPoolExecutor(4) as pool:
        assert_identical([result(x) for x in inputs], list(pool.map(result, inputs)))


@pytest.mark.parametrize("flatbuffer", [False, True])
def test_the_lite_interpreter(flatbuffer):
    result, inputs = native(network(), images()), images()
    file = io.BytesIO(result._save_to_buffer_for_lite_interpreter(_use_flatbuffer=flatbuffer))
    assert_identical(run(result, inputs), run(_load_for_lite_interpreter(file), inputs))


@every_runtime
@pytest.mark.parametrize("mode", ["dynamic", "static"])
def test_on_a_device(mode, runtime):
    model, inputs = network(), images()
    prepared = jitquant.ondevice.prepare(model, mode=mode, backend="native")
    assert calls(prepared, "quantized_forward").get("conv") == (2 if mode == "static" else None)
    device = Device(prepared, runtime)
    quantize(device, inputs)
    with torch.no_grad():
        assert_close([model(x) for (x,) in inputs], [device.quantized_forward(x) for (x,) in inputs], 25)


def recorded_calls():
    """The arguments of each kernel call that some models make."""
    ids, mixed = torch.randint(9, (3, 2)), torch.randn(2, 4, 8, 8)
    found = []
    for model, x in ((network(), mixed), (chain(nn.Embedding(9, 8), nn.GRU(8, 5)), ids)):
        result = tuned(model, [x], backend="native")
        graph = torch.jit.freeze(result.eval()).graph
        for node in nodes(graph):
            if node.kind().startswith("jitquant::"):
                probe = graph.copy()
                (twin,) = (
                    other for other, own in zip(nodes(probe), nodes(graph), strict=True) if own == node
                )
                probe.eraseOutput(0)
                for value in twin.inputs():
                    probe.registerOutput(value)
                arguments = torch._C._jit_interpret_graph(probe, (result._c, x))
                found.append((getattr(torch.ops.jitquant, node.kind().partition("::")[2]), arguments))
    return found


def test_a_packed_tensor_of_the_wrong_size_or_dtype_is_refused():
    recorded = recorded_calls()
    assert len(recorded) >= 5
    for op, arguments in recorded:
        op(*arguments)
        for index, tensor in enumerate(arguments):
            if isinstance(tensor, torch.Tensor):
                for bad in [tensor.double()] + [tensor.flatten()[1:]] * (index > 0):
                    with pytest.raises(RuntimeError):
                        op(*arguments[:index], bad, *arguments[index + 1 :])


def test_the_wheels_package_stands_beside_jitquant(tmp_path):
    package = shutil.copytree(ROOT / "runtime-wheel" / "jitquant_runtime", tmp_path / "jitquant_runtime")
    shutil.copy(jitquant.runtime.library_path(), package)
    native(network(), images()).save(tmp_path / "model.pt")
    done = python(
        f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import jitquant_runtime, torch
torch.jit.load({str(tmp_path / "model.pt")!r})
print(jitquant_runtime.library_path(), jitquant_runtime.isa())
import jitquant.runtime
print(jitquant.runtime.isa())
"""
    )
    isa = jitquant.runtime.isa()
    assert done.stdout.splitlines() == [f"{package / 'libjitquant_runtime.so'} {isa}", isa], done.stderr


def test_the_c_function_finds_nothing_wrong():
    init = ctypes.CDLL(jitquant.runtime.library_path()).jitquant_runtime_init
    init.restype = ctypes.c_char_p
    assert init() is None


def test_a_program_that_does_not_link_the_library_can_preload_it(tmp_path):
    program = ROOT / "build" / "examples" / "quantize_on_device"
    if not program.exists() or "LD_PRELOAD" in os.environ:
        pytest.skip("it needs the examples of `make test`, and a library without sanitizers")
    prepared = jitquant.ondevice.prepare(network(), mode="static", example_inputs=images(), backend="native")
    prepared._save_for_lite_interpreter(str(tmp_path / "model.ptl"))
    plain, preloaded = (
        subprocess.run(
            [program, tmp_path / "model.ptl"], env=os.environ | more, capture_output=True, text=True
        )
        for more in ({}, {"LD_PRELOAD": jitquant.runtime.library_path()})
    )
    assert "jitquant::" in plain.stderr
    assert 25 < float(preloaded.stdout.split()[1]) < 70, preloaded.stderr
