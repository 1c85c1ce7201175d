"""Picks the inputs to judge on from a stream that is read once, and passes the rest on to calibration."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from jitquant._base.calls import Sample
from jitquant._judging.copies import Copies
from jitquant._judging.sequences import SequenceMarker

_MOST_KEPT, _MOST_KEPT_IN_ORDER, _MOST_KEPT_BYTES = 32, 2000, 64 << 20
_LEAST_TO_HOLD_OUT, _HELD_OUT_SHARE = 16, 4


class Holdout:
    """Keeps an even sample of each method's calls or, for a model with state, the first calls in order."""

    def __init__(self, in_order: bool, holds_out: bool = True) -> None:
        self._in_order, self._holds_out = in_order, holds_out and not in_order
        self._random = random.Random(0)
        self._seen: Counter[str] = Counter()
        self._kept: dict[str, list[tuple[int, Sample]]] = defaultdict(list)
        self._copies: dict[str, Copies] = defaultdict(Copies)
        self._most_kept: dict[str, int] = defaultdict(lambda: _MOST_KEPT_IN_ORDER if in_order else _MOST_KEPT)
        self._most_bytes: dict[str, int] = {}
        self._held_out: set[str] = set()

    def for_calibration(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for number, sample in enumerate(map(SequenceMarker(self._in_order).mark, samples)):
            self._seen[sample.method] += 1
            left_over = self._offer(number, sample)
            yield from left_over if self._holds_out else [sample]
        for method, kept in self._kept.items() if self._holds_out else ():
            count = min(self._seen[method] // _HELD_OUT_SHARE, len(kept))
            if self._seen[method] < _LEAST_TO_HOLD_OUT:
                yield from (sample for _, sample in kept)
                continue
            # One from each stretch of the stream, at a place that no period in it can match.
            kept.sort(key=lambda entry: entry[0])
            chosen = {
                self._random.randrange(i * len(kept) // count, (i + 1) * len(kept) // count)
                for i in range(count)
            }
            yield from (sample for index, (_, sample) in enumerate(kept) if index not in chosen)
            kept[:] = [kept[index] for index in sorted(chosen)]
            self._held_out.add(method)

    @property
    def samples(self) -> list[Sample]:
        entries = [entry for kept in self._kept.values() for entry in kept]
        return [sample for _, sample in sorted(entries, key=lambda entry: entry[0])]

    def __str__(self) -> str:
        count, total = len(self.samples), self._seen.total()
        if self._in_order:
            return f"the first {count} of {total} calibration inputs, in order"
        held = sum(len(self._kept[method]) for method in self._held_out)
        if held == count:
            return f"{count} of {total} inputs, held out of calibration"
        return f"{count} of {total} inputs, " + (
            f"{held} of them held out of calibration" if held else "which calibration also saw"
        )

    def _offer(self, number: int, sample: Sample) -> list[Sample]:
        """Returns the samples that are not kept: this one, or those that made room for it."""
        key = "" if self._in_order else sample.method
        kept, copies, evicted = self._kept[key], self._copies[key], []
        if len(kept) < self._most_kept[key]:
            kept.append((number, copies.keep(sample)))
        elif self._in_order or (place := self._random.randrange(self._seen[sample.method])) >= len(kept):
            return [sample]
        else:
            evicted.append(kept[place][1])
            kept[place] = number, copies.keep(sample)
            copies.release(evicted[0])
        # The first call is free, since what it shares with the others may be larger than the limit.
        most_bytes = self._most_bytes.setdefault(key, copies.bytes + _MOST_KEPT_BYTES)
        while copies.bytes > most_bytes and len(kept) > 1:
            evicted.append(kept.pop(-1 if self._in_order else self._random.randrange(len(kept)))[1])
            copies.release(evicted[-1])
            self._most_kept[key] = len(kept)
        return evicted
