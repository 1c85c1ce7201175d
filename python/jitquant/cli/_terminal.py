"""What a command prints, where it goes, and how the command ends."""

from __future__ import annotations

import json
import logging
import signal
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum
from typing import TextIO

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from jitquant._base.errors import QuantizationError, gist, lack_of_memory
from jitquant._base.notes import no_deprecation_warnings
from jitquant._reports.text import printable

log = logging.getLogger("jitquant")
_PIPE_WIDTH = 1000  # so that each row stays on one line for grep


class ExitCode(IntEnum):
    BELOW_THRESHOLD = 1
    BAD_INPUT = 2
    BUG = 3
    INTERRUPTED = 130


class Terminal(logging.Handler):
    """Results go to stdout, as text or as JSON. Progress, notes and errors go to stderr."""

    def __init__(self, stdout: TextIO, as_json: bool) -> None:
        super().__init__()
        self._stdout, self._as_json = stdout, as_json
        self._out = Console(file=stdout, width=None if stdout.isatty() else _PIPE_WIDTH)
        self._err = Console(stderr=True, soft_wrap=True)
        self._warned: set[str] = set()
        self._progress = Progress(
            SpinnerColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._err,
            transient=True,
        )
        self._task = self._progress.add_task("")

    def json(self, document: object) -> None:
        if self._as_json:
            print(json.dumps(document, indent=2, allow_nan=False), file=self._stdout)

    def line(self, text: str = "") -> None:
        self.end_progress()
        if not self._as_json:
            self._out.print(Text(printable(text)), soft_wrap=True)

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> None:
        self.end_progress()
        if self._as_json:
            return
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, title in enumerate(columns):
            numeric = index in right
            table.add_column(title, justify="right" if numeric else "left", overflow="fold", no_wrap=numeric)
        for row in rows:
            # Text, unlike str, is never read as markup.
            table.add_row(*(Text(printable(cell)) for cell in row))
        self._out.print(table)
        self._out.print()

    def note(self, label: str, message: str, style: str = "bold") -> None:
        self._err.print(Text.assemble((f"{label}: ", style), printable(message)))

    def warn(self, message: object, *_: object) -> None:
        if str(message) not in self._warned:
            self._warned.add(str(message))
            self.note("Warning", str(message), "bold yellow")

    def error(self, message: str) -> None:
        self.end_progress()
        self.note("Error", " ".join(message.splitlines()), "bold red")

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            self.warn(message)
        elif self._err.is_terminal:
            self._progress.update(self._task, description=message)
            self._progress.start()
        else:
            self._err.print(Text(message))

    def end_progress(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()


@contextmanager
def terminal(as_json: bool) -> Iterator[Terminal]:
    """Runs a command's body, and turns whatever ends it into one message and an exit code."""
    stdout = sys.stdout
    with redirect_stdout(sys.stderr), no_deprecation_warnings():
        # torch says once that quantized tensors are deprecated. From C++ that would bypass the filter.
        torch.quantize_per_tensor(torch.zeros(1), 1.0, 0, torch.quint8)
        term = Terminal(stdout, as_json)
        warnings.showwarning = term.warn  # type: ignore[assignment]
        log.addHandler(term)
        log.setLevel(logging.INFO)
        log.propagate = False
        # As an exception, a kill from a job runner removes temporary files just as Ctrl-C does.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            yield term
            return
        except (typer.Exit, typer.BadParameter):
            raise
        except KeyboardInterrupt:
            code, message = ExitCode.INTERRUPTED, "interrupted"
        except Exception as error:
            term.end_progress()
            code, message = _diagnose(error)
        finally:
            term.end_progress()
            log.removeHandler(term)
        term.error(message)
        term.json({"error": message})
        raise typer.Exit(code)


def _diagnose(error: Exception) -> tuple[ExitCode, str]:
    if lack_of_memory(error):
        return ExitCode.BAD_INPUT, f"out of memory: {gist(error)}"
    if isinstance(error, QuantizationError | OSError):
        return ExitCode.BAD_INPUT, str(error)
    traceback.print_exception(error)
    return ExitCode.BUG, f"a bug in jitquant: {error!r}"
