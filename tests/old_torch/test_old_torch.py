"""Step 3, under each old torch and without jitquant: the results run as they did where they were made.

`make test-old-torch` runs the steps. It names the folder of the models, and the one that has the runtime in
`installed` and the programs of hosts/ in `hosts`.
"""

import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from list_ops import listing
from support import assert_identical, compare, engine, run
from torch.jit.mobile import _load_for_lite_interpreter

ROOT = Path(__file__).parents[2]
MODELS, BUILD = Path(os.environ["JITQUANT_MODELS"]), Path(os.environ["JITQUANT_BUILD"])
(RUNTIME,) = BUILD.glob("installed/lib*/libjitquant_runtime.so")
RESULTS = sorted(path for path in MODELS.glob("*/*/*.pt*") if path.stem != "float")
RESNET = MODELS / "typical" / "resnet-traced"
# Float kernels differ between releases in their last bits, and that moves some quantized values by a step.
SLACK, EXACT_ENOUGH = 3, 50  # dB

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="session", autouse=True)
def _runtime():
    torch.set_num_threads(1)
    torch.ops.load_library(str(RUNTIME))


def read(path):
    return torch.load(path, weights_only=False)


def load(path):
    return (_load_for_lite_interpreter if path.suffix == ".ptl" else torch.jit.load)(str(path))


def call(module, method, *args):
    return (
        module.run_method(method, *args) if hasattr(module, "run_method") else getattr(module, method)(*args)
    )


def quantize_on_device(module, inputs):
    with torch.jit.optimized_execution(False):  # optimizing the observers would take most of the tests' time
        call(module, "reset_observers_forward")
        for args in inputs:
            call(module, "observe_forward", *args)
        call(module, "quantize_forward", *inputs[0])


def refuses(module, args):
    try:
        with torch.backends.mkldnn.flags(enabled=False):  # its float kernels leave out some checks
            module(*args)
    except (RuntimeError, torch.jit.Error, IndexError, ValueError):
        return True
    return False


def execute(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: f"{path.parent.name}/{path.name}")
@torch.no_grad()
def test_a_result_is_as_near_to_float_as_where_it_was_made(path):
    module, (inputs, want) = load(path), read(path.with_name("float.calls"))
    if path.name.startswith("ondevice"):
        quantize_on_device(module, inputs)
    there, here = compare(want, read(path.with_suffix(".results"))), compare(want, run(module, inputs))
    for (expected, where), (got, _) in zip(there, here, strict=True):
        assert got >= min(expected, EXACT_ENOUGH) - SLACK, f"{where}: {got:.1f} dB, and {expected:.1f} there"


@pytest.mark.parametrize("path", sorted(MODELS.glob("ops/*")), ids=lambda path: path.name)
@torch.no_grad()
def test_the_detours_around_an_op_hold(path):
    """With the tolerance of fuzz/differential.py."""
    case = read(path)
    for name, calls in case["calls"].items():
        largest = max(
            [2, *(want.abs().max().item() for _, want in calls if want is not None and want.numel())]
        )
        with engine(name), torch.jit.optimized_execution(False):
            module = torch.jit.load(io.BytesIO(case["file"]))
            for args, want in calls:
                where = f"{name}, {[list(arg.shape) for arg in args]}\n{case['text']}"
                if want is None:
                    # An old torch checks less, in float too.
                    assert refuses(module, args) or not refuses(
                        torch.jit.load(io.BytesIO(case["float"])), args
                    ), where
                elif want.numel():
                    got = module(*(arg.clone() for arg in args))
                    assert got.shape == want.shape, where
                    assert torch.allclose(got, want, rtol=0.08, atol=0.07 * largest), where


@pytest.mark.parametrize("threads", [1, 3])
def test_a_file_that_runs_wholly_in_the_runtime_gives_the_same_bits(threads):
    module, (inputs, _) = load(RESNET / "native.pt"), read(RESNET / "float.calls")
    many = torch.cat([inputs[0][0]] * 16)  # enough work to be shared out
    torch.set_num_threads(threads)
    try:
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(module, [many] * 4))
    finally:
        torch.set_num_threads(1)
    assert_identical([torch.cat([read(RESNET / "native.results")["forward#0"]] * 16)] * 4, results)


@torch.no_grad()
def test_a_cache_grows_in_place():
    folder = MODELS / "typical" / "decoder-scripted"
    module, (x, *cache) = load(folder / "native-cache.pt"), read(folder / "float.calls")[0][0]
    _, *first = module(x, *cache)
    _, *second = module(x, *first)
    assert second[0].data_ptr() == first[0].data_ptr()
    assert_identical(first[0], second[0][:, :, : first[0].size(2)])


def test_a_bad_argument_is_refused():
    with pytest.raises(RuntimeError, match="dtype Float"):
        torch.ops.jitquant.softmax(torch.zeros(3, dtype=torch.int32), 0, False)


def test_a_second_copy_of_the_library_changes_nothing(tmp_path):
    (tmp_path / "copy.so").write_bytes(RUNTIME.read_bytes())
    torch.ops.load_library(str(tmp_path / "copy.so"))
    assert torch.ops.jitquant.softmax(torch.zeros(2), 0, False).tolist() == [0.5, 0.5]


def test_an_unmodified_host_runs_a_native_file_with_the_library_preloaded(tmp_path):
    torch.save(read(RESNET / "float.calls")[0][0], tmp_path / "in")
    command = [BUILD / "hosts" / "unmodified", RESNET / "native.pt", tmp_path / "in", tmp_path / "out"]
    assert "jitquant::" in execute(*command).stderr
    done = execute(*command, LD_PRELOAD=RUNTIME)
    assert done.returncode == 0, done.stderr
    assert_identical(read(RESNET / "native.results")["forward#0"], read(tmp_path / "out"))


def test_a_c_program_finds_the_package_and_keeps_the_library():
    done = execute(BUILD / "hosts" / "linked", LD_LIBRARY_PATH=Path(sys.prefix, "lib"))
    assert (done.returncode, done.stdout) == (0, "ready\n"), done.stderr


def test_a_runtime_for_another_torch_says_what_to_install():
    stable = ROOT / "python" / "jitquant" / "libjitquant_runtime.so"
    others = [
        path for path in BUILD.parent.glob("build-torch-*/libjitquant_runtime.so") if path.parent != BUILD
    ]
    loads = "".join(f"torch.ops.load_library({str(path)!r}); " for path in (stable, *others))
    done = execute(sys.executable, "-c", f"import torch; {loads}print(hasattr(torch.ops.jitquant, 'isa'))")
    assert (done.returncode, done.stdout) == (0, "False\n"), done.stderr
    assert "needs torch 2.10 or later" in done.stderr
    assert done.stderr.count(f"the process has torch {torch.__version__[:3]}") == len(others)


def test_the_wheel_says_what_to_install():
    done = execute(sys.executable, "-c", "import jitquant_runtime", PYTHONPATH=ROOT / "runtime-wheel")
    assert "ImportError: jitquant_runtime needs torch 2.10 or later" in done.stderr


@pytest.mark.skipif(not torch.__version__.startswith("2.1."), reason="the list is of the oldest torch")
def test_the_list_of_its_ops_is_current():
    assert (ROOT / "python" / "jitquant" / "_backend" / "oldest_torch_ops.txt").read_text() == listing()
