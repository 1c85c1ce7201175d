"""TorchScript modules as ONNX files, run by ONNX Runtime."""

import subprocess
import sys
from collections import Counter
from typing import NamedTuple

import onnx
import onnxruntime
import pytest
import torch
from fx_scripts import QDQ, Base, Mlp, X, as_tuple, expected_warnings, finalized, qdq_case, scripted
from fx_support import sqnr
from torch import Tensor

from jitquant import export_onnx

FLOAT_LAYERS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}
KERNELS = {
    "static": {"QLinearConv": 2, "QGemm": 1},
    "dynamic": {"DynamicQuantizeMatMul": 1},
    "quantize_jit": {"QLinearConv": 2, "QGemm": 1},
    "quantize_dynamic_jit": {"MatMulIntegerToFloat": 2},
    "torch static": {"QLinearConv": 2, "QGemm": 1},
    "torch dynamic": {"MatMulIntegerToFloat": 2},
    "StaticLinear": {"MatMulInteger": 1},
    "DynamicLinear": {"DynamicQuantizeMatMul": 1},
}


def load(path):
    """A function that runs the file, and a count of the kernels that it runs on."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    runtime = onnxruntime.InferenceSession(path, options)
    names = [formal.name for formal in runtime.get_inputs()]

    def run(*inputs):
        feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return [torch.from_numpy(result) for result in runtime.run(None, feed)]

    return run, Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


@pytest.mark.parametrize("name", QDQ)
def test_a_qdq_module_runs_at_other_sizes_with_its_layers_on_int8_kernels(name, tmp_path):
    module, calls = qdq_case(name)
    export_onnx(module, calls[0], tmp_path / "model.onnx")
    run, kernels = load(tmp_path / "model.onnx")
    with expected_warnings(name):
        results = [as_tuple(module(*inputs)) for inputs in calls]
    for inputs, wanted in zip(calls, results, strict=True):
        for expected, actual in zip(wanted, run(*inputs), strict=True):
            # The kernels round biases to integers.
            assert sqnr(expected, actual) > (30 if name in KERNELS else 60)
    if name in KERNELS:
        assert KERNELS[name].items() <= kernels.items() and FLOAT_LAYERS.isdisjoint(kernels)


class Scaled(Base):
    def forward(self, x, gain: int):
        return self.a(x) * gain


def test_a_float_module_replaces_a_file_and_leaves_no_other(tmp_path, capfd):
    path, module = tmp_path / "model.onnx", scripted(Scaled)
    path.write_text("old")
    export_onnx(module, (X, 3), str(path))
    assert list(tmp_path.iterdir()) == [path]
    assert capfd.readouterr() == ("", "")
    torch.testing.assert_close(load(path)[0](X[:2])[0], module(X[:2], 3))


class Halves(Base):
    def forward(self, x):
        h = x.clone()
        h[..., :2] = 1.0
        return h.chunk(2)[1]


def test_a_broadcast_write_and_a_chunk_of_a_dynamic_dimension(tmp_path):
    export_onnx(scripted(Halves), X, tmp_path / "model.onnx")
    assert torch.equal(load(tmp_path / "model.onnx")[0](X[:4])[0], Halves()(X[:4]))


class SqueezesOneRow(Base):
    def forward(self, x):
        return x[0] if x.size(0) == 1 else x * 2


def test_the_runtime_checks_a_size_that_had_to_be_fixed(tmp_path):
    export_onnx(scripted(SqueezesOneRow), X, tmp_path / "model.onnx")
    run, _ = load(tmp_path / "model.onnx")
    assert torch.equal(run(X)[0], X * 2)
    with pytest.raises(Exception, match="invalid dimensions"):
        run(X[:1])


class CountsPieces(Base):
    def forward(self, x):
        return x.reshape(len(x.split(2)), -1)


def test_a_size_that_decides_the_number_of_pieces_is_fixed(tmp_path):
    export_onnx(scripted(CountsPieces), X[:4], tmp_path / "model.onnx")
    run, _ = load(tmp_path / "model.onnx")
    assert torch.equal(run(X[:4])[0], X[:4].reshape(2, -1))
    with pytest.raises(Exception, match="invalid dimensions"):
        run(X[:2])


class SqueezesInVain(Base):
    def forward(self, x):
        return x[:, None].squeeze([0, 1]).squeeze(1)


def test_squeeze_passes_over_other_sizes_than_one(tmp_path):
    export_onnx(scripted(SqueezesInVain), X, tmp_path / "model.onnx")
    run, _ = load(tmp_path / "model.onnx")
    assert torch.equal(run(X)[0], X)
    with pytest.raises(Exception, match="invalid dimensions"):
        run(X[:1])


class ScaledElu(Base):
    def forward(self, x):
        return torch._C._nn.elu(x, 0.75, 3, 2) + torch.nn.functional.elu(x, 0.5)


def test_elu_scales_its_input_only_below_zero(tmp_path):
    export_onnx(scripted(ScaledElu), X, tmp_path / "model.onnx")
    torch.testing.assert_close(load(tmp_path / "model.onnx")[0](X)[0], scripted(ScaledElu)(X))


def test_a_3d_convolution_without_a_bias(tmp_path):
    model, x = torch.nn.Conv3d(2, 4, 3, 2, 1, groups=2, bias=False).eval(), torch.randn(2, 2, 4, 5, 6)
    export_onnx(torch.jit.script(model), x, tmp_path / "model.onnx")
    torch.testing.assert_close(load(tmp_path / "model.onnx")[0](x)[0], model(x))


class Each(torch.nn.ModuleList):
    def forward(self, x):
        return tuple(model(x) for model in self)


class Resizes(Base):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x):
        return torch.nn.functional.interpolate(x, **self.options)


@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (3, {"mode": "nearest"}),
        (4, {"mode": "nearest"}),
        (5, {"mode": "nearest"}),
        (3, {"mode": "nearest-exact"}),
        (4, {"mode": "nearest-exact"}),
        (3, {"mode": "linear"}),
        (4, {"mode": "bilinear"}),
        (4, {"mode": "bilinear", "align_corners": True}),
        (4, {"mode": "bilinear", "antialias": True}),
        (4, {"mode": "bicubic"}),
        (4, {"mode": "bicubic", "antialias": True}),
        (5, {"mode": "trilinear"}),
    ],
    ids=str,
)
def test_resizing_at_other_sizes(rank, options, tmp_path):
    """1.1 leaves a small axis at its size, and 30 times 2.1 is under 63 in float32."""
    extents = [{"size": 7}, *({"scale_factor": factor} for factor in (0.6, 1.1, 2.0, 2.1))]
    models = [Resizes(**options, **extent) for extent in extents]
    example = torch.randn([2, 3, 20, 12, 11][:rank])
    traced = torch.jit.trace(Each(models).eval(), example)
    export_onnx(traced, example, tmp_path / "model.onnx")
    run, _ = load(tmp_path / "model.onnx")
    for shape in ([2, 3, 6, 4, 5], [3, 3, 30, 6, 13], [2, 3, 31, 43, 17]):
        x = torch.randn(shape[:rank])
        torch.testing.assert_close(tuple(run(x)), traced(x), atol=2e-4, rtol=0)


class TinyConstants(Base):
    def forward(self, x):
        low = x.relu()
        return torch.log(low + 1e-9), low / (low + 1e-12), (x * 1.000005 - x) * 1e5


def test_constants_near_zero_and_one_are_kept(tmp_path):
    model = scripted(TinyConstants)
    export_onnx(model, X, tmp_path / "model.onnx")
    torch.testing.assert_close(tuple(load(tmp_path / "model.onnx")[0](X)), model(X))


class StartsEmpty(Base):
    def forward(self, x):
        return torch.cat([torch.empty(0), x, -x], 1)


def test_cat_passes_over_an_empty_vector(tmp_path):
    export_onnx(scripted(StartsEmpty), X, tmp_path / "model.onnx")
    assert torch.equal(load(tmp_path / "model.onnx")[0](X)[0], torch.cat([X, -X], 1))


@pytest.mark.parametrize("padding_idx", [None, 2])
def test_a_bag_with_int32_indices(padding_idx, tmp_path):
    bag = torch.nn.EmbeddingBag(10, 4, mode="sum", padding_idx=padding_idx).eval()
    inputs = torch.tensor([1, 2, 4, 5, 9], dtype=torch.int32), torch.tensor([0, 3], dtype=torch.int32)
    export_onnx(torch.jit.trace(bag, inputs), inputs, tmp_path / "model.onnx")
    torch.testing.assert_close(load(tmp_path / "model.onnx")[0](*inputs)[0], bag(*inputs))


class Found(NamedTuple):
    linear: Tensor  # also the name of an inner value
    rest: list[Tensor]
    absent: Tensor | None


class Tagger(Base):
    def forward(self, Rows, extras: dict[str, Tensor]):
        h = self.a(Rows) * extras["mask"][:, :, None]
        return Found(h.relu(), [h.flatten(0, 1), extras["other"]], None)


class Echo(Base):
    def forward(self, x):
        h = self.a(x)
        return {"x": h, "again": h}


def shapes_in(path):
    runtime = onnxruntime.InferenceSession(path)
    return {value.name: value.shape for value in (*runtime.get_inputs(), *runtime.get_outputs())}


def test_names_come_from_the_model_and_a_shared_dimension_has_one(tmp_path):
    module, path = scripted(Tagger), tmp_path / "model.onnx"
    rows, mask, other = X[:6].view(2, 3, -1), torch.rand(2, 3), torch.rand(2)
    export_onnx(module, (rows, {"mask": mask, "other": other}), path)
    width, shared = module.a.out_features, ["Rows_dim0", "Rows_dim1"]
    shapes = shapes_in(path)
    assert sorted(shapes.pop("rest_0")[0].split("*")) == shared
    assert shapes == {
        "Rows": [*shared, X.size(1)],
        "extras_mask": shared,
        "extras_other": ["extras_other_dim0"],
        "linear": [*shared, width],
        "rest_1": ["extras_other_dim0"],
    }
    want = module(rows, {"mask": mask, "other": other})
    torch.testing.assert_close(load(path)[0](rows, mask, other), [want.linear, *want.rest])


class Streams(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = torch.nn.GRU(4, 6)

    def forward(self, x, state):
        return self.rnn(x, state)


def test_a_recurrent_state_shares_the_batch_of_the_input(tmp_path):
    module, args = scripted(Streams), (torch.randn(3, 2, 4), torch.randn(1, 2, 6))
    export_onnx(module, args, tmp_path / "model.onnx")
    shapes = shapes_in(tmp_path / "model.onnx")
    assert shapes["state"] == shapes["output_1"] == [1, "x_dim1", 6]
    torch.testing.assert_close(load(tmp_path / "model.onnx")[0](*args), list(module(*args)))


def test_names_stay_unique(tmp_path):
    export_onnx(scripted(Echo), X, tmp_path / "model.onnx")
    assert list(shapes_in(tmp_path / "model.onnx")) == ["x", "x_", "again"]


class WithConstants(Base):
    def forward(self, x):
        return 3, self.a(x), 0.5, True, "scores", x.size(0)


def test_a_constant_is_no_output(tmp_path):
    module, path = scripted(WithConstants), tmp_path / "model.onnx"
    export_onnx(module, X, path)
    assert list(shapes_in(path)) == ["x", "output_1", "output_5"]
    torch.testing.assert_close(load(path)[0](X[:3]), [module(X[:3])[1], torch.tensor(3)])


class Spectrum(Base):
    def forward(self, x):
        return torch.fft.rfft(self.a(x))


def test_a_complex_output_ends_in_its_two_parts(tmp_path):
    module, path = scripted(Spectrum), tmp_path / "model.onnx"
    export_onnx(module, X, path)
    torch.testing.assert_close(load(path)[0](X[:3]), [torch.view_as_real(module(X[:3]))])


class Stateful(Base):
    def forward(self, x):
        self.a.bias.data.add_(1)
        return self.a(x)


class WritesInput(Base):
    def forward(self, x):
        return x.relu_()


class SumPool(Base):
    def forward(self, x):
        return torch.nn.functional.avg_pool2d(x[None], 2, divisor_override=1)


class PadsPastItsStride(Base):
    def forward(self, x):
        return torch.conv_transpose1d(x[:, None], torch.ones(1, 1, 3), output_padding=1, dilation=2)


class AlignedAntialias(Base):
    def forward(self, x):
        return torch.nn.functional.interpolate(x[None, None], 3, None, "bilinear", True, antialias=True)


class Projects(Base):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(8, 6, proj_size=3)

    def forward(self, x):
        return self.lstm(x[:, None])[0]


class Eigenvalues(Base):
    def forward(self, x):
        return torch.linalg.eigvalsh(x.t() @ x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (finalized, "finalized"),
        (lambda: scripted(Stateful), "'a.bias', and an ONNX model has no state"),
        (lambda: scripted(WritesInput), "changes the input 'x'"),
        (lambda: scripted(SumPool), "divisor_override"),
        (lambda: scripted(PadsPastItsStride), "output_padding as large as its stride"),
        (lambda: scripted(AlignedAntialias), "antialiases with aligned corners"),
        (lambda: scripted(Projects), r"projections \(proj_size\)"),
        (lambda: scripted(Eigenvalues), "could not be written as ONNX.*eigh"),
    ],
)
def test_a_refusal_leaves_the_old_file(build, message, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text("old")
    with pytest.raises(ValueError, match=message):
        export_onnx(build(), X, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_path_that_cannot_be_written(tmp_path):
    with pytest.raises(ValueError, match="no folder"):
        export_onnx(scripted(Mlp), X, tmp_path / "missing" / "model.onnx")


def test_the_import_needs_no_extra_and_the_call_says_what_to_install():
    code = (
        "import sys; sys.modules.update(torchao=None, onnx=None, onnxscript=None)\n"
        "import jitquant; jitquant.export_onnx(None, (), 'unused')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "needs onnx, onnxscript, torchao: install jitquant[onnx]" in result.stderr
