"""Standard output and error that survive a full disk or a closed pipe."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any


class _Descriptor(io.FileIO):
    """Drops what cannot be written, so that a command is not stopped half way by a line of text."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return os.write(self.fileno(), data)
        except BrokenPipeError:
            pass  # the reader has what it wants, as `head` does
        except OSError as error:
            self.failure = error
        return len(data)


@contextmanager
def own_streams() -> Iterator[None]:
    """Raises OSError at the end if results were lost.

    Meanwhile only `sys.stdout` leads to stdout, since models and exporters also print from C++.
    """
    stdout, err = _Descriptor(os.dup(1), "w"), _text(_Descriptor(2, "w", closefd=False))
    with _text(stdout) as out:
        os.dup2(2, 1)
        try:
            with redirect_stdout(out), redirect_stderr(err):
                yield
        finally:
            out.flush()
            os.dup2(stdout.fileno(), 1)
            if stdout.failure:
                raise stdout.failure


def _text(descriptor: _Descriptor) -> io.TextIOWrapper:
    encoding = getattr(sys.stdout, "encoding", None)
    return io.TextIOWrapper(io.BufferedWriter(descriptor), encoding, "backslashreplace", line_buffering=True)
