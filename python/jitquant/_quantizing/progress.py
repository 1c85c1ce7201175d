"""The progress of a search, which can take minutes."""

from __future__ import annotations

import logging
import math
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

_LOG = logging.getLogger("jitquant")
_WIDTH, _SECONDS_ON_TERMINAL, _SECONDS_IN_LOG = 20, 2.0, 60.0


class Throttle:
    """A line is due every few seconds on a terminal, and once a minute where stderr goes to a log."""

    def __init__(self) -> None:
        self._interval = _SECONDS_ON_TERMINAL if os.isatty(2) else _SECONDS_IN_LOG
        self._last = -math.inf

    def is_due(self, regardless: bool = False) -> bool:
        now = time.monotonic()
        if not regardless and now - self._last < self._interval:
            return False
        self._last = now
        return True


class Progress:
    """Times each kind of work, and from that estimates the rest. The clock decides only when to give up."""

    def __init__(self, deadline: float) -> None:
        self._deadline, self._start = deadline, time.monotonic()
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._expected: dict[str, int] = {}
        self._throttle, self._phases = Throttle(), set[str]()
        self.ran_out_of_time = False

    def is_late(self) -> bool:
        self.ran_out_of_time |= time.monotonic() > self._deadline
        return self.ran_out_of_time

    def expect(self, **counts: int) -> None:
        """How often each of these kinds of work is still to come."""
        self._expected |= counts

    @contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._seconds[kind].append(time.monotonic() - start)
        self._expected[kind] = max(self._expected.get(kind, 0) - 1, 0)

    def seconds_left(self) -> float | None:
        """None until each kind of work that is to come has been timed."""
        counts = {kind: count for kind, count in self._expected.items() if count}
        if not counts or not all(self._seconds[kind] for kind in counts):
            return None
        # The median, since a module's first run also compiles it.
        left = sum(count * statistics.median_low(self._seconds[kind]) for kind, count in counts.items())
        return min(left, max(self._deadline - time.monotonic(), 0))

    def show(self, phase: str, detail: str = "") -> None:
        if not self._throttle.is_due(regardless=phase not in self._phases):
            return
        self._phases.add(phase)
        line = phase + detail
        if (left := self.seconds_left()) is not None:
            spent = time.monotonic() - self._start
            share = spent / (spent + left)
            line = f"[{'#' * round(_WIDTH * share):-<{_WIDTH}}] {share:.0%}, about {left:.0f} s left: {line}"
        # It is shown even if logging was never set up.
        if _LOG.isEnabledFor(logging.INFO) or _LOG.level != logging.NOTSET:
            _LOG.info("%s", line)
        else:
            print(f"jitquant: {line}", file=sys.stderr)
