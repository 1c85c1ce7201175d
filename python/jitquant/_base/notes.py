"""Tells our own warnings from torch's and the user's."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class Notes(list[str]):
    """The warnings for a report, each once."""

    def add(self, text: str) -> None:
        if text not in self:
            self.append(text)

    @contextmanager
    def from_core(self) -> Iterator[None]:
        """Takes the warnings of a call into the extension, in which no code of the user's runs."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        for warning in caught:
            self.add(str(warning.message))


@contextmanager
def quietly() -> Iterator[None]:
    """For our own calls of torch, whose warnings the user cannot act on."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def only_errors_from(*loggers: str) -> Iterator[None]:
    levels = {log: log.level for log in map(logging.getLogger, loggers)}
    try:
        for log in levels:
            log.setLevel(logging.ERROR)
        yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)


@contextmanager
def no_deprecation_warnings() -> Iterator[None]:
    """Hides torch's notices that TorchScript is deprecated; the user cannot act on calls made here."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", message=".*deprecated")
        yield
