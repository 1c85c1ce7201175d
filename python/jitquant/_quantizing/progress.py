"""The progress of a search, which can take minutes."""

from __future__ import annotations

import logging
import math
import sys
import time

_LOG = logging.getLogger("jitquant")
_WIDTH, _SECONDS_BETWEEN_LINES = 20, 2.0


class Progress:
    """Counts work that is planned and done. The clock decides nothing but when to give up."""

    def __init__(self, deadline: float) -> None:
        self._deadline, self._start = deadline, time.monotonic()
        self._planned = self._done = 0.0
        self._shown, self._phase = -math.inf, ""

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def plan(self, work: float) -> None:
        """How much is left, at most."""
        self._planned = self._done + work

    def advance(self, work: float, phase: str, detail: str = "") -> None:
        self._done += work
        now, share = time.monotonic(), min(self._done / max(self._planned, 1e-9), 1)
        if phase == self._phase and now - self._shown < _SECONDS_BETWEEN_LINES:
            return
        self._shown, self._phase = now, phase
        left = min((now - self._start) * (1 - share) / share, max(self._deadline - now, 0)) if share else None
        estimate = "" if left is None else f", up to {left:.0f} s left"
        line = f"[{'#' * round(_WIDTH * share):-<{_WIDTH}}] {share:.0%}{estimate}: {phase}{detail}"
        # It is shown even if logging was never set up.
        if _LOG.isEnabledFor(logging.INFO) or _LOG.level != logging.NOTSET:
            _LOG.info("%s", line)
        else:
            print(f"jitquant: {line}", file=sys.stderr)
