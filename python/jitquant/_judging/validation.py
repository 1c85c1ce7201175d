"""Validation inputs of any number, which are read again for each module that is judged on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jitquant._base.calls import Sample
from jitquant._base.errors import QuantizationError
from jitquant._base.trees import tensors_in
from jitquant._judging.holdout import Holdout
from jitquant._judging.sequences import SequenceMarker
from jitquant._judging.spool import Spool


class Replayable:
    """Marks an iterable that gives the same items each time, as a sequence does."""


class Validation:
    """Reads the inputs once, to count them and to keep a few in memory. An iterator's go to a spool."""

    def __init__(self, given: Any, read: Callable[[Any], Iterable[Sample]], has_state: bool) -> None:
        """`read` makes samples of `given`."""
        self._given, self._read, self._has_state = given, read, has_state
        self._spool = Spool() if isinstance(given, Iterator) else None
        self.is_repeatable = isinstance(given, Iterator | Sequence | Replayable)
        self._largest: dict[str, Sample] = {}
        holdout = Holdout(has_state, holds_out=False)
        self._count = 0
        for sample in holdout.for_calibration(read(given)):
            self._count += 1
            if self._spool:
                self._spool.add(sample)
            if sample.method not in self._largest or _size(sample) > _size(self._largest[sample.method]):
                self._largest[sample.method] = sample.copy()
        if not self._count:
            raise QuantizationError(
                "validation is empty, so there is nothing to judge on; pass None to do without"
            )
        self.kept = holdout.samples

    @property
    def methods(self) -> list[str]:
        return list(self._largest)

    @property
    def largest(self) -> list[Sample]:
        """Of each method."""
        return list(self._largest.values())

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sample]:
        if len(self.kept) == self._count:
            yield from self.kept
            return
        count = 0
        for sample in map(SequenceMarker(self._has_state).mark, self._spool or self._read(self._given)):
            count += 1
            yield sample
        if count != self._count:
            raise QuantizationError(
                f"validation gave {self._count} inputs at first and {count} when it was read again: if it "
                "can be read only once, pass iter(validation)"
            )


def _size(sample: Sample) -> int:
    return sum(tensor.numel() for tensor in tensors_in((sample.args, sample.kwargs)))
