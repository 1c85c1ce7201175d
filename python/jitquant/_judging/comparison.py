"""Compares whole results, which may be nested, for each method."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves_with_path

from jitquant._judging.matching import can_match, match_rows
from jitquant._judging.output import OutputTally
from jitquant._judging.reference import OutputFacts
from jitquant._reports.report import MethodFigures

Position = tuple[str, ...]


class Comparison:
    def __init__(self, facts: Sequence[OutputFacts] = (), needs_decisions: bool = False) -> None:
        """If decisions are needed and a method shows none, its first output is taken for scores."""
        self._facts: dict[str, list[OutputFacts]] = defaultdict(list)
        for fact in facts:
            self._facts[fact.method].append(fact)
        self._needs_decisions = needs_decisions
        self._tallies: dict[str, dict[Position, OutputTally]] = defaultdict(dict)
        self._calls: Counter[str] = Counter()

    def add(self, method: str, want: Any, got: Any) -> None:
        self._calls[method] += 1
        wanted, found = _leaves(want), _leaves(got)
        has_decisions = any(fact.kind != "values" or fact.is_selected for fact in self._facts[method]) or any(
            not isinstance(leaf, Tensor) or not leaf.is_floating_point() for leaf in wanted.values()
        )
        selections = defaultdict(list)
        for position in wanted | found:
            facts, pooled = self._facts_at(method, position)
            as_scores = self._needs_decisions and not has_decisions and position == next(iter(wanted), None)
            tally = self._tallies[method].setdefault(pooled, OutputTally(facts, as_scores))
            ours, theirs = wanted.get(position), found.get(position)
            if isinstance(ours, Tensor) and isinstance(theirs, Tensor) and _are_rows(ours, theirs, facts):
                selections[position[:-1], len(ours), len(theirs)].append((tally, ours, theirs))
            elif (ours is None or theirs is None) and pooled != position:
                tally.add_matched(torch.zeros(0), torch.zeros(0), 0.5)  # one item more or less in a list
            else:
                _add_pair(tally, ours, theirs)
        for group in selections.values():
            _add_selection(group)

    def add_failure(self, method: str) -> None:
        """The call raised where float's did not."""
        self._calls[method] += 1
        self._tallies[method].setdefault((), OutputTally(OutputFacts(), False)).add_mismatch()

    def figures(self) -> list[MethodFigures]:
        return [
            MethodFigures(
                method, calls, [tally.figures(".".join(key)) for key, tally in self._tallies[method].items()]
            )
            for method, calls in self._calls.items()
        ]

    def _facts_at(self, method: str, position: Position) -> tuple[OutputFacts, Position]:
        """Also the position of the output's tally, where the items of a growing list count as one."""
        for fact in self._facts[method]:
            pattern = tuple(fact.position)
            if len(pattern) <= len(position) and all(
                a in ("*", b) for a, b in zip(pattern, position, strict=False)
            ):
                is_item = len(pattern) == len(position) and fact.is_selected
                return fact, pattern if is_item else position
        return OutputFacts(), position


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | float | str) for item in value)


def _leaves(result: Any) -> dict[Position, Any]:
    """Tensors, and sequences of labels."""
    found = {}
    for keys, leaf in tree_leaves_with_path(_unnamed(result), is_leaf=_is_plain_list):
        if isinstance(leaf[0] if isinstance(leaf, list) and leaf else leaf, float):
            leaf = torch.tensor(leaf, dtype=torch.float64)
        if isinstance(leaf, Tensor):
            leaf = _plain(leaf)
        elif isinstance(leaf, int):
            leaf = torch.tensor(leaf)
        elif not isinstance(leaf, list | str):
            continue
        found[tuple(str(getattr(key, "key", getattr(key, "idx", key))) for key in keys)] = leaf
    return found


def _plain(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    tensor = torch.nested.to_padded_tensor(tensor, 0) if tensor.is_nested else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _unnamed(result: Any) -> Any:
    """The code knows the fields of a named tuple by their places."""
    return tuple(map(_unnamed, result)) if isinstance(result, tuple) else result


def _are_rows(want: Tensor, got: Tensor, facts: OutputFacts) -> bool:
    return can_match(want, got) and (facts.is_selected or want.shape != got.shape)


def _add_pair(tally: OutputTally, want: Any, got: Any) -> None:
    if not isinstance(want, Tensor) and not isinstance(got, Tensor):
        tally.add_sequence(want or [], got or [])
    elif not isinstance(want, Tensor) or not isinstance(got, Tensor) or want.shape != got.shape:
        tally.add_mismatch()
    elif want.is_floating_point():
        tally.add_floats(want, got)
    else:
        tally.add_labels(want, got)


def _add_selection(group: list[tuple[OutputTally, Tensor, Tensor]]) -> None:
    tallies, want, got = zip(*group, strict=True)
    are_integers, has_same_shape = (
        len(group) == 1 and not want[0].is_floating_point(),
        want[0].shape == got[0].shape,
    )
    second_axes = {(a.shape[1:2], b.shape[1:2]) for a, b in zip(want, got, strict=True)}
    if are_integers and has_same_shape and _is_ranking(want[0]):
        tallies[0].add_labels(want[0], got[0])
    elif are_integers and not has_same_shape and want[0].squeeze(0).ndim <= 1:
        tallies[0].add_sequence(want[0].flatten().tolist(), got[0].flatten().tolist())
    elif len(second_axes) > 1 and any(a != b for a, b in second_axes):
        for member in group:  # they have a batch in common, but not their rows
            _add_selection([member])
    else:
        ours, theirs, rows = match_rows(want, got)
        for tally, a, b in zip(tallies, ours, theirs, strict=True):
            tally.add_matched(a, b, rows)


def _is_ranking(indices: Tensor) -> bool:
    """It lists every index, so only its order says anything."""
    return bool((indices.long().sort().values == torch.arange(indices.size(-1))).all())
