"""Calls that continue one another, as a decoder's steps do, and the whole sequences that stay float's."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves_with_path

from jitquant._base.calls import Sample
from jitquant._base.trees import tensors_in
from jitquant._judging.intervals import Ratio
from jitquant._reports.scores import Score

_CORNER = 4  # so many elements along each axis show whether a cache extends another
_USUAL_LENGTH = 32  # for steps that are given in no order


@dataclass
class Lengths:
    """Of one method's sequences. It is complete once the stream has ended."""

    calls: int = 0
    sequences: int = 0


@dataclass(frozen=True)
class Step(Sample):
    """A call, and where it stands in its method's sequences. Most calls are a sequence of their own."""

    sequence: int = 0
    place: int = 0
    lengths: Lengths = field(default_factory=Lengths)


class _Trace(NamedTuple):
    shape: torch.Size
    values: Tensor  # all of an integer tensor, and a corner of a float one


class SequenceMarker:
    """Takes the calls of a stream in order. With state, a sequence lasts until another method is called."""

    def __init__(self, has_state: bool) -> None:
        self._has_state, self._last_method = has_state, ""
        self._latest: dict[str, tuple[Lengths, int, dict[Any, _Trace]]] = {}

    def mark(self, sample: Sample) -> Step:
        lengths, place, before = self._latest.get(sample.method) or (Lengths(), 0, {})
        now = {} if self._has_state else _traces(sample)
        if self._has_state:
            continues = sample.method == self._last_method
        else:
            continues = lengths.calls > 0 and _extends(now, before)
        place = place + 1 if continues else 0
        lengths.calls += 1
        lengths.sequences += not continues
        self._latest[sample.method], self._last_method = (lengths, place, now), sample.method
        return Step(
            sample.args, sample.kwargs, sample.method, sample.origin, lengths.sequences, place, lengths
        )


class Choice(NamedTuple):
    """Float's next token for each row of a call, and whether the other side chose it too."""

    tokens: Tensor
    agreed: Tensor


class Sequences:
    """Both sides get float's earlier tokens, so a greedy sequence is float's if each of its tokens is."""

    def __init__(self) -> None:
        self.latest: Choice | None = None
        self._lengths, self._calls, self._takes_state = Lengths(), 0, False
        self._ended, self._rows, self._tokens = Ratio(), 0, 0
        self._same = self._open = torch.zeros(0, dtype=torch.bool)
        self._is_greedy = False

    def add(self, step: Step, choice: Choice, returned: list[Tensor], earlier: Choice | None) -> None:
        """`returned` are the call's other outputs. `earlier` is from a call of another method just before."""
        self._lengths, self._calls = step.lengths, self._calls + 1
        self._takes_state = self._takes_state or _passes_state(step, returned)
        if step.place == 0 or self.latest is None or len(self.latest.tokens) != len(choice.tokens):
            self._start(step, choice, earlier)
        else:
            fed = _fed(step, self.latest.tokens)
            self._is_greedy = bool(fed.all()) if step.place == 1 else self._is_greedy
            if self._is_greedy:  # a row that has ended gets padding in place of its token
                self._open &= fed
            self._count(self.latest.agreed)
        self.latest = choice

    def figures(self, tokens: Score) -> tuple[Score, float] | None:
        """The share of whole sequences and their mean length, if the method generates."""
        length = self._lengths.calls / max(self._lengths.sequences, 1)
        if length >= 2 and self._calls == self._lengths.calls:
            same, last_tokens = self._ending()
            ended = copy.deepcopy(self._ended)
            ended.add(torch.arange(self._rows, self._rows + len(same)), same)
            ended.samples.count = rows = self._rows + len(same)
            return (share, (self._tokens + last_tokens) / rows) if (share := ended.share()) else None
        if tokens.interval is None or (length < 2 and not self._takes_state):
            return None
        length = length if length >= 2 else _USUAL_LENGTH
        return Score(
            tokens.value**length, (tokens.interval[0] ** length, tokens.interval[1] ** length)
        ), length

    def _start(self, step: Step, choice: Choice, earlier: Choice | None) -> None:
        same, last_tokens = self._ending()
        self._ended.add(torch.arange(self._rows, self._rows + len(same)), same)
        self._rows, self._tokens = self._rows + len(same), self._tokens + last_tokens
        self._same, self._open = torch.ones(2, len(choice.tokens), dtype=torch.bool)
        self._is_greedy = False
        if earlier and len(earlier.tokens) == len(choice.tokens) and _fed(step, earlier.tokens).all():
            self._count(earlier.agreed)  # the first token came with the encoder's or the prompt's call

    def _count(self, agreed: Tensor) -> None:
        self._same &= agreed | ~self._open
        self._tokens += int(self._open.sum())

    def _ending(self) -> tuple[Tensor, int]:
        """In greedy decoding, a last token that is not fed back may come after the end."""
        if self.latest is None or self._is_greedy:
            return self._same, 0
        return self._same & self.latest.agreed, len(self._same)


def takes_tokens(sample: Sample) -> bool:
    return bool(_integers(sample))


def _integers(sample: Sample) -> list[Tensor]:
    given = tensors_in((sample.args, sample.kwargs))
    return [t for t in given if is_plain(t) and t.dtype in (torch.int32, torch.int64) and t.numel()]


def _fed(step: Step, tokens: Tensor) -> Tensor:
    """Whether each row of the call ends in its token."""
    rows = len(tokens)
    inputs = [t for t in _integers(step) if t.numel() == rows or t.shape[:1] == (rows,) or rows == 1]
    matches = (t.reshape(rows, -1)[:, -1] == tokens for t in inputs)
    return max(matches, key=lambda match: int(match.sum()), default=torch.zeros(rows, dtype=torch.bool))


def _passes_state(step: Step, returned: list[Tensor]) -> bool:
    """It takes one token a row, and returns a new form of a cache or a hidden state that it takes."""
    if not any(t.ndim < 2 or t.size(-1) == 1 for t in _integers(step)):
        return False
    given = {t.shape for t in tensors_in((step.args, step.kwargs)) if is_plain(t) and t.is_floating_point()}
    states = {t.shape for t in returned if t.ndim > 1 and t.is_floating_point()}
    return any(new == old or _grew(new, old) for new in states for old in given)


def is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def _traces(sample: Sample) -> dict[Any, _Trace]:
    traces = {}
    for path, leaf in tree_leaves_with_path((sample.args, sample.kwargs)):
        if type(leaf) is int:
            leaf = torch.tensor(leaf, dtype=torch.long)
        if isinstance(leaf, Tensor) and is_plain(leaf) and leaf.numel():
            values = leaf[(slice(_CORNER),) * leaf.ndim] if leaf.is_floating_point() else leaf
            traces[path] = _Trace(leaf.shape, values.detach().clone())
    return traces


def _extends(now: dict[Any, _Trace], before: dict[Any, _Trace]) -> bool:
    caches = [at for at, trace in now.items() if trace.values.is_floating_point() and len(trace.shape) > 2]
    if caches and before and not any(at in before for at in caches):  # the prompt's call had no cache yet
        return True
    shared = [at for at in now if at in before]
    if changed := [at for at in shared if now[at].shape != before[at].shape]:
        return all(
            _grew(now[at].shape, before[at].shape) and _starts_with(now[at], before[at]) for at in changed
        )
    if any(at not in before for at in caches):
        return True
    # A cache of fixed size comes with a token, and with a position that counts up.
    integers = [at for at in shared if now[at].values.dtype in (torch.int32, torch.int64)]
    counts_up = (bool((now[at].values == before[at].values + 1).all()) for at in integers)
    return bool(caches) and len(integers) > 1 and any(counts_up)


def _grew(new: torch.Size, old: torch.Size) -> bool:
    return len(new) == len(old) and [a - b for a, b in zip(new, old, strict=True) if a != b] == [1]


def _starts_with(now: _Trace, before: _Trace) -> bool:
    return torch.equal(now.values[tuple(map(slice, before.values.shape))], before.values)
