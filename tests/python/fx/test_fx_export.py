"""TorchScript modules, float or Q/DQ, as ExportedPrograms."""

import copy
import functools
import io

import pytest
import torch
import torch.nn.functional as F
from fx_scripts import (
    IMAGES,
    QDQ,
    ROWS,
    TOKENS,
    Base,
    Mlp,
    Residual,
    X,
    as_tuple,
    expected_warnings,
    finalized,
    qdq_case,
    quantized,
    scripted,
)
from fx_support import int8_layers, nodes, sqnr
from torch import Tensor, nn
from torch.export import Dim

import jitquant
from jitquant import fx


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


@functools.cache
def qdq_program(name):
    module, calls = qdq_case(name)
    return reloaded(fx.to_exported_program(module, calls[0]))


@pytest.mark.parametrize("name", QDQ)
def test_a_qdq_module_gives_the_same_numbers_at_other_sizes_after_save_and_load(name):
    module, calls = qdq_case(name)
    run = qdq_program(name).module()
    with expected_warnings(name):
        results = [as_tuple(module(*inputs)) for inputs in calls]
    for inputs, wanted in zip(calls, results, strict=True):
        for expected, actual in zip(wanted, as_tuple(run(*inputs)), strict=True):
            assert sqnr(expected, actual) > 60


@pytest.mark.parametrize(
    "name",
    ["static", "quantize_jit", "quantize_dynamic_jit", "torch static", "torch dynamic", "StaticLinear"],
)
def test_layers_stand_between_decomposed_ops_and_weights_are_plain_int8(name):
    program = qdq_program(name)
    layers = int8_layers(program.graph_module)
    assert layers and all(layers)
    assert [t.dtype for t in program.state_dict.values() if t.dim() > 1] == [torch.int8] * len(layers)
    assert not program.constants
    for node in nodes(program.graph_module, "quantize_per_tensor", "dequantize_per_tensor"):
        assert node.target.namespace == "quantized_decomposed"


def test_an_op_on_a_quantized_tensor_stands_between_dequantize_and_quantize():
    (pool,) = nodes(qdq_program("OnQuantized").graph_module, "max_pool2d")
    (after,) = pool.users
    assert pool.args[0].args[1:] == after.args[1:] == (0.05, 120, 0, 255, torch.uint8)


def test_tables_are_stored_as_bytes_and_only_the_rows_read_are_dequantized():
    program = qdq_program("Tables")
    assert {t.dtype for t in program.state_dict.values() if t.dim() > 1} == {torch.uint8}
    whole_tables = [n for n in nodes(program.graph_module, "mul") if str(n.meta["val"].shape[0]) == "10"]
    assert len(whole_tables) == 1  # For the bag with a padding index.


def test_the_tables_and_the_lstm_of_our_own_pipeline_are_stored_as_integers():
    matrices = [t for t in qdq_program("dynamic").state_dict.values() if t.dim() == 2 and min(t.shape) > 1]
    assert len(matrices) == 5 and not any(t.is_floating_point() for t in matrices)


class LikeOps(Base):
    def forward(self, x):
        h = self.a(x)
        exact = [torch.zeros_like(h), torch.ones_like(h), torch.full_like(h, 1.3)]
        exact += [h.new_zeros(h.shape), h.new_ones(h.shape), h.new_full(h.shape, 1.3)]
        others = [torch.rand_like(h), torch.randn_like(h), torch.randint_like(h, 1, 9)]
        return self.b(h), exact, others, [torch.empty_like(h), h.new_empty(h.shape)]


@pytest.mark.may_warn("far from float")
def test_like_ops_on_a_quantized_activation_give_float_in_every_form():
    result = jitquant.quantize(scripted(LikeOps), [(X,)], mode="static", min_sqnr=None)
    assert str(result.module.graph).count("quantized::linear(") == 2
    assert str(result.module.graph).count("aten::dequantize") == 1
    for run in (result.module, fx.to_exported_program(result.qdq_module(), X).module()):
        _, exact, random, empty = run(X[:3])
        torch.testing.assert_close(exact, LikeOps()(X[:3])[1], rtol=0, atol=0)
        assert {(t.dtype, t.shape) for t in random + empty} == {(torch.float32, (3, 8))}
        assert not any(map(torch.equal, random, run(X[:3])[2]))


def test_the_module_is_not_changed_and_shares_nothing():
    module, calls = qdq_case("torch static")
    graph, state = str(module.graph), copy.deepcopy(module.state_dict())
    for tensor in fx.to_exported_program(module, calls[0]).state_dict.values():
        tensor.zero_()
    assert str(module.graph) == graph
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


class Attention(Base):
    def forward(self, x):
        batch, length, width = x.shape
        heads = self.a(x).view(batch, length, 2, width // 2).transpose(1, 2)
        scores = heads @ heads.transpose(2, 3) / length**0.5 + torch.arange(length, device=x.device)
        return self.b((scores.softmax(-1) @ heads).transpose(1, 2).reshape(batch * length, -1)) * 0.5 + 1


class Containers(Base):
    def forward(self, x, gain: float = 2.0, extra: Tensor | None = None):
        assert x.dim() == 2 and x.size(0) < 100, f"bad shape {x.shape}"
        found: dict[str, Tensor] = {}
        layers = [x]
        for i in range(1, 5, 2):
            layers.append(self.a(layers[-1]) * i)
        with torch.no_grad():
            found["last"] = layers.pop() * gain + torch.tensor([1.5]).to(x.dtype)
        found["rest"] = torch.stack(layers[::-1]) if extra is None else extra
        return found


class WritesToNewTensors(Base):
    def forward(self, x):
        total = torch.zeros(8)
        total[:4] += x.sum(0)[:4]
        scaled = self.a.bias * 2
        scaled[2:].add_(total[2:])
        return scaled


class NumbersFromData(Base):
    def forward(self, x):
        assert bool(x.abs().max() < 50)
        gain = 2 if x[0, 0] < 0 and x[0, 1] < 0 else 3
        if bool(x[0, 0] > 0):
            x = x + torch.tensor([[gain], [1]], dtype=x.dtype).sum() * torch.tensor(0.5, device=x.device)
        return self.a(x) * gain


class Upsampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm = nn.ConvTranspose2d(3, 4, 2, 2), nn.GroupNorm(2, 4)

    def forward(self, x):
        h = self.norm(self.up(x)).contiguous(memory_format=torch.channels_last)
        return F.interpolate(h, size=[x.size(2) + 1, x.size(3) * 3], mode="bilinear")


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    file.seek(0)
    return torch.jit.load(file)


FLOAT = {
    "scripted": (lambda: scripted(Attention), TOKENS),
    "traced": (lambda: torch.jit.trace(Attention().eval(), TOKENS[0]), TOKENS),
    "traced file": (lambda: saved_and_loaded(torch.jit.trace(Attention().eval(), TOKENS[0])), TOKENS),
    "frozen": (lambda: torch.jit.freeze(scripted(Residual)), IMAGES),
    "containers": (lambda: scripted(Containers), ROWS),
    "writes": (lambda: scripted(WritesToNewTensors), ROWS),
    "numbers from data": (lambda: scripted(NumbersFromData), ROWS),
    "upsampling scripted": (lambda: scripted(Upsampling), IMAGES),
    "upsampling traced": (lambda: torch.jit.trace(Upsampling().eval(), IMAGES[0]), IMAGES),
    "encoder": (lambda: torch.jit.script(nn.TransformerEncoderLayer(8, 2, 16).eval()), TOKENS),
}


@pytest.mark.parametrize("name", FLOAT)
def test_a_float_module_gives_the_same_numbers_at_other_sizes(name):
    build, calls = FLOAT[name]
    module = build()
    run = reloaded(fx.to_exported_program(module, calls[0])).module()
    for inputs in calls:
        torch.testing.assert_close(run(*inputs), module(*inputs))


def test_inputs_parameters_and_source_lines_keep_their_names():
    program = fx.to_exported_program(scripted(Attention), TOKENS[0])
    assert program.graph_signature.user_inputs == ("x",)
    assert set(dict(program.named_parameters())) == {"a.weight", "a.bias", "b.weight", "b.bias"}
    assert "scores.softmax(-1)" in nodes(program.graph_module, "softmax")[0].meta["stack_trace"]


def test_dynamic_shapes_are_honoured():
    run = fx.to_exported_program(scripted(Attention), TOKENS[0], {"x": {1: Dim("length", max=9)}}).module()
    assert run(TOKENS[0][0][:, :3]).shape == (6, 8)
    with pytest.raises(AssertionError, match="Guard failed"):
        run(TOKENS[1][0])


def test_the_checks_of_the_model_remain():
    run = fx.to_exported_program(scripted(NumbersFromData), X).module()
    with pytest.raises(RuntimeError, match="assertion"):
        run(X * 100)
    with pytest.raises(AssertionError, match="Guard failed"):
        fx.to_exported_program(scripted(Containers), X).module()(X.repeat(20, 1))


class SqueezesOneRow(Base):
    def forward(self, x):
        return x[0] if x.size(0) == 1 else x


class WritesInBranch(Base):
    def forward(self, x):
        h = self.a(x)
        if x.size(0) > 1:
            h.relu_()
        return h


class WritesAfterBranch(Base):
    def forward(self, x):
        h = self.a(x)
        chosen = h if x.size(0) > 1 else -h
        chosen.relu_()
        return h


class LoopsOverRows(Base):
    def forward(self, x):
        h = x[0]
        for i in range(x.size(0)):
            h = self.a(h + x[i])
        return h


@pytest.mark.parametrize("kind", [SqueezesOneRow, WritesInBranch, WritesAfterBranch, LoopsOverRows])
def test_a_size_is_fixed_if_what_it_decides_cannot_be_a_cond(kind):
    module = scripted(kind)
    run = fx.to_exported_program(module, X).module()
    torch.testing.assert_close(run(X), module(X))
    with pytest.raises(AssertionError, match="Guard failed"):
        run(X[:1])


class Stateful(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))
        self.last = torch.zeros(8)

    def forward(self, x):
        before = self.last
        self.calls += 1
        self.last = self.a(x.mean(0) + before) * self.calls
        return before


def test_state_lasts_from_call_to_call():
    module = scripted(Stateful)
    run = reloaded(fx.to_exported_program(module, X[:1])).module()
    for (x,) in ROWS:
        torch.testing.assert_close(run(x), module(x))


class Random(Base):
    def forward(self, x):
        return F.linear(x, self.a.weight + torch.randn_like(self.a.weight) + torch.rand(8))


def test_random_weights_are_not_frozen():
    run = fx.to_exported_program(scripted(Random), X).module()
    assert not torch.equal(run(X), run(X))


class Counts(Base):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        self.count += 1
        return x * self.count


class ViewOfState(Base):
    def __init__(self):
        super().__init__()
        self.whole = torch.zeros(16)
        self.half_of_it = self.whole[8:]

    def forward(self, x):
        self.whole.add_(1)
        return x + self.half_of_it


class StaleView(Base):
    def forward(self, x):
        q = quantized(x)
        q.t().relu_()
        return q.dequantize()


class QuantizedSigmoid(Base):
    def forward(self, x):
        return quantized(x).sigmoid().dequantize()


class LoopsOnData(Base):
    def forward(self, x):
        while bool(x.abs().sum() > 1):
            x = x / 2
        return x


class WritesOnData(Base):
    def forward(self, x):
        h = self.a(x)
        if bool(x.sum() > 0):
            h.relu_()
        return h


class CallsPython(Base):
    @torch.jit.ignore
    def helper(self, x: Tensor) -> Tensor:
        return x

    def forward(self, x):
        return self.helper(x)


class NoForward(nn.Module):
    @torch.jit.export
    def encode(self, x):
        return x


def negated_input(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (-inputs[0],)


class Hooked(Mlp):
    def __init__(self):
        super().__init__()
        self.register_forward_pre_hook(negated_input)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Counts, "changes the attribute 'count'"),
        (ViewOfState, "'half_of_it' is a view"),
        (StaleView, "in-place op changed a view"),
        (QuantizedSigmoid, r"aten::sigmoid: .*quantized tensor(?s:.*)test_fx_export.py(?s:.*)sigmoid\(\)"),
        (LoopsOnData, "loop runs depends on data"),
        (WritesOnData, "prim::If: .*changed in place"),
        (CallsPython, "prim::PythonOp"),
        (NoForward, "no forward"),
        (Hooked, "hooks"),
    ],
)
def test_what_a_program_cannot_do_is_refused(kind, message):
    with pytest.raises(ValueError, match=message):
        fx.to_exported_program(scripted(kind), X)


def test_a_finalized_module_is_refused_with_advice():
    with pytest.raises(ValueError, match=r"finalized.*quantized::linear_dynamic.*debug=True"):
        fx.to_exported_program(finalized(), X)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((), ValueError, r"forward takes \(x\)"),
        ((X, X), ValueError, r"forward takes \(x\)"),
        ({"x": X}, TypeError, "tuple"),
        (X[:, :5], ValueError, "aten::linear"),
        (quantized(X), ValueError, "quantized tensor"),
    ],
)
def test_bad_example_inputs(inputs, error, message):
    with pytest.raises(error, match=message):
        fx.to_exported_program(scripted(Mlp), inputs)


def test_an_eager_module_is_refused():
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        fx.to_exported_program(Mlp(), X)
