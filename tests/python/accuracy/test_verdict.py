"""What `quantize` guesses of a task, what it judges on, and how sure it says it is."""

import itertools
import weakref

import pytest
import torch
from pipeline.tools import checked, compiled, weighted
from support import chain, script
from torch import nn

import jitquant
from jitquant import Call, QuantizationError, Report, Task
from jitquant._base.calls import Sample
from jitquant._judging.comparison import Comparison
from jitquant._judging.holdout import Holdout
from jitquant._judging.sequences import Step
from jitquant._judging.spool import Spool

pytestmark = [pytest.mark.usefixtures("untimed"), pytest.mark.filterwarnings("ignore::UserWarning")]


def mlp(outputs=10):
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, outputs, bias=False))


def rows(calls, size=1):
    return list(torch.randn(calls, size, 64))


@pytest.mark.parametrize(
    ("body", "task"),
    [
        ("self.a(x)", ""),
        ("self.a(x).log_softmax(-1)", "classification"),
        ("self.classifier(x)", "classification"),
        ("self.classifier(x) / x.norm(2, -1, keepdim=True)", ""),
        ("self.a(x)[:, :1].sigmoid()", "binary"),
        ("self.a(x)[:, :4].sigmoid()", ""),
        ("self.a(x)[:, 0].softmax(0)", ""),
        ("self.a(self.table(x.argmax(1)))", "classification"),
        ("self.a(x.view(-1, 64, 1, 1).expand(-1, 64, 2, 2).mean((2, 3)))", "classification"),
        ("self.conv(x.view(-1, 4, 4, 4))", ""),
    ],
)
def test_a_task_is_guessed_only_where_the_code_shows_it(body, task):
    parts = {"a": nn.Linear(64, 10), "classifier": nn.Linear(64, 10), "conv": nn.Conv2d(4, 3, 1)}
    model = compiled(f"return {body}", table=nn.Embedding(10, 64), **parts)
    inputs = [x * (torch.arange(64) < 10) for x in torch.rand(2, 4, 64)]
    report = jitquant.quantize(model, inputs, min_sqnr=None).report
    assert report.methods[0].outputs[0].task == task
    assert (
        (report.agreement is not None) == (f"Guessed task: {task} for forward" in str(report)) == bool(task)
    )


def test_a_target_on_few_decisions_says_how_many_more_it_needs():
    _, report = checked(chain(mlp()), rows(6), min_agreement=0.99)
    assert report.target_met and (report.agreement, report.decisions) == (1, 6)
    assert report.agreement_interval == pytest.approx((0.61, 1), abs=0.01)
    assert any("about 375 more samples" in text for text in report.warnings)
    assert "61.0% to 100.0%, of 6 decisions" in str(report)
    assert Report.from_json(report.to_json()) == report


def test_enough_evidence_gives_no_warning():
    _, report = checked(chain(mlp()), rows(4, 8), validation=rows(4, 128), task="classification")
    assert report.agreement_interval[0] > report.scores["agreement"].target == 0.9
    assert not report.warnings


def test_the_search_works_toward_a_tasks_target():
    model, inputs = chain(mlp(32)), rows(8, 8)
    plain = checked(model, inputs, task="embedding")[1].scores["cosine"].value
    result, report = checked(model, inputs, task=Task("embedding", 1 - (1 - plain) / 3))
    assert report.target_met and any(layer.stepped_from for layer in report.layers)
    x = torch.cat(inputs)
    assert 1 - torch.cosine_similarity(model(x), result(x)).mean() < (1 - plain) / 3


@pytest.mark.parametrize("form", [list, iter])
def test_the_search_sees_all_of_the_validation_inputs(form):
    """Only the last input, which is not among those in memory, is beyond the calibrated range."""
    model, images = chain(nn.Conv2d(16, 16, 3)), list(torch.randn(100, 1, 16, 6, 6))
    _, report = checked(model, images[:8], validation=form([*images, 50 * images[0]]))
    assert report.measured_on == "101 validation inputs" and report.methods[0].calls == 101
    assert report.target_met and report.layers[0].stepped_from == "static"


def test_a_missed_target_is_reported_on_all_inputs_too():
    _, report = checked(chain(mlp()), rows(4), validation=rows(70), min_sqnr=90, max_seconds=0)
    assert report.target_met is False and report.methods[0].calls == 70


def test_validation_inputs_are_not_held_in_memory():
    alive, most = weakref.WeakSet(), []

    class Stream:
        def __iter__(self):
            for x in rows(200):
                alive.add(copy := x.clone())
                most.append(len(alive))
                yield copy

    _, report = checked(chain(mlp()), rows(4), validation=Stream())
    assert report.methods[0].calls == 200 and max(most) < 8


def test_an_iterable_that_cannot_be_read_again_is_refused():
    items = iter(rows(40))

    class Once:
        def __iter__(self):
            return items

    with pytest.raises(QuantizationError, match=r"iter\(validation\)"):
        jitquant.quantize(chain(mlp()), rows(4), validation=Once())


def test_a_tensor_that_calls_share_is_kept_once(monkeypatch):
    monkeypatch.setattr("jitquant._judging.holdout._MOST_KEPT_BYTES", 10_000)
    shared, buffer = torch.randn(5000), torch.zeros(1)

    def kept(make):
        holdout = Holdout(in_order=False, holds_out=False)
        for _ in holdout.for_calibration(Sample((buffer.fill_(i), make())) for i in range(20)):
            pass
        return [sample.args for sample in holdout.samples]

    assert [int(x) for x, _ in kept(lambda: shared)] == list(range(20))
    assert len(kept(lambda: torch.randn(5000))) == 1


def growing_caches():
    cache = torch.randn(2, 4, 64, 32)
    return [cache := torch.cat([cache, torch.randn(2, 4, 1, 32)], 2) for _ in range(20)]


def test_a_spool_stores_each_row_of_a_cache_once():
    caches, spool = growing_caches(), Spool()
    for cache in caches:
        spool.add(Sample((cache,)))
    assert spool._file.tell() < 2 * caches[-1].nbytes
    assert all(torch.equal(sample.args[0], cache) for sample, cache in zip(spool, caches, strict=True))


def test_the_old_rows_of_a_cache_do_not_hide_the_error_of_its_new_ones():
    comparison = Comparison()
    for place, (given, want) in enumerate(itertools.pairwise(growing_caches()), 1):
        got = torch.cat([given, 1.1 * want[:, :, -1:]], 2)
        comparison.add("forward", want, got, Step((given,), place=place))
    assert comparison.figures()[0].outputs[0].sqnr == pytest.approx(20, abs=0.5)


def test_a_spool_gives_back_what_it_got():
    shared, buffer, spool = torch.randn(50_000), torch.zeros(2), Spool()
    for i in range(20):
        spool.add(Sample((buffer.fill_(i), [shared, None]), {"n": i, "type": torch.int8}, "step"))
    assert spool._file.tell() < 2 * shared.nbytes
    for _ in range(2):
        for i, sample in enumerate(spool):
            assert sample.args[0].tolist() == [i, i] and torch.equal(sample.args[1][0], shared)
            assert (sample.method, sample.kwargs) == ("step", {"n": i, "type": torch.int8})


def test_the_score_of_a_metric_is_reported():
    x, model = torch.randn(4, 64), chain(mlp())
    result, report = checked(model, [x], metric=lambda each: 1e4 * each(x).std(), max_drop=1e3)
    assert report.float_metric == pytest.approx(1e4 * model(x).std().item())
    assert report.quantized_metric == pytest.approx(1e4 * result(x).std().item()) != report.float_metric
    assert "Metric" in str(report) and Report.from_json(report.to_json()) == report


def test_labels_give_top_one():
    model, held_out = chain(mlp()), rows(10, 4)
    labels = model(torch.cat(held_out)).argmax(1)
    labels[:10] = (labels[:10] + 1) % 10
    result, report = checked(model, rows(4, 4), validation=iter(held_out), labels=labels.split(4))
    assert (report.float_top1, report.labelled) == (0.75, 40)
    assert report.quantized_top1 == pytest.approx(
        (result(torch.cat(held_out)).argmax(1) == labels).float().mean()
    )
    assert report.float_top1_interval == pytest.approx((0.598, 0.858), abs=0.001)
    with pytest.raises(QuantizationError, match=r"39 class numbers.* 40 answers"):
        jitquant.quantize(model, rows(4), validation=held_out, labels=labels[1:])


def decoder():
    def forward(self, token, cache):
        cache = torch.cat([cache, self.table(token)], 1)
        return self.lm_head(torch.sin(3 * cache.sum(1))), cache

    return script(forward, table=nn.Embedding(400, 64), lm_head=nn.Linear(64, 400))


def generate(module, token, calls):
    cache, chosen = torch.zeros(len(token), 0, 64), []
    for _ in range(12):
        calls.append((token, cache))
        logits, cache = module(token, cache)
        chosen.append(token := logits.argmax(1, True))
    return torch.cat(chosen[:-1], 1)  # the tokens that were fed back


@torch.no_grad()
def test_whole_sequences_are_counted_as_greedy_decoding_gives_them():
    model, calls, prompts = decoder(), [], torch.arange(64).view(4, 16, 1)
    want = torch.cat([generate(model, prompt, calls) for prompt in prompts])
    result, report = checked(model, calls[:12], validation=calls, min_sqnr=None, backend="native")
    same = (want == torch.cat([generate(result, prompt, []) for prompt in prompts])).all(1).float().mean()
    whole = report.scores["whole_sequences"]
    assert whole.count == report.scores["agreement"].samples == 64
    assert whole.value == same.item() < report.agreement - 0.1
    assert "sequences of 11 tokens" in str(report)

    estimated = checked(model, calls, min_sqnr=None, backend="native")[1].scores["whole_sequences"]
    assert estimated.count == 0 and estimated.interval[0] < same < estimated.interval[1]


class Steps(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = mlp(64)

    def encode(self, x):
        return self.model(x)

    def step(self, x):
        return self.model(x + 1)


def test_a_tracers_own_methods_are_neither_warned_of_nor_counted():
    x = torch.randn(1, 64)
    model, calls = (
        torch.jit.trace_module(Steps().eval(), {"encode": x, "step": x}),
        [Call("encode", x), Call("step", x)],
    )
    _, report = checked(model, calls)
    linears = ["encode/model.0", "encode/model.2", "step/model.0", "step/model.2"]
    assert list(weighted(report)) == linears
    # That backend has no kernel for `x + 1`, so it is no layer there.
    assert [layer.name for layer in checked(model, calls, backend="native")[1].layers] == linears
    assert not report.warnings and "forward1" not in str(report)
    assert "model.forward1/model.0" in report.recipe["layers"]
    assert checked(model, calls, recipe=report.recipe)[1].recipe == report.recipe
