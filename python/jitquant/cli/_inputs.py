"""The calls that --inputs stands for, read one at a time."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.jit import ScriptModule

from jitquant._base.errors import QuantizationError
from jitquant._files.archive import traced_inputs
from jitquant._judging.measure import Sample
from jitquant.cli._arrays import find_files, read_file
from jitquant.cli._layout import Detector, Layout, calls, rows
from jitquant.cli._signature import Arguments, Signature, describe


class Inputs:
    """Iterates over samples. The first is tried on the model at once, and fixes the layout."""

    def __init__(
        self,
        path: Path,
        module: ScriptModule,
        model_path: Path,
        layout: Layout,
        batch_size: int | None,
        keys: str | None,
    ) -> None:
        if batch_size and layout not in (Layout.auto, Layout.batch):
            raise QuantizationError(f"--batch-size does not go with --layout {layout.value}")
        self._files = find_files(path)
        self._signature = Signature(module, [key.strip() for key in keys.split(",")] if keys else None)
        self._layout = Layout.batch if batch_size else layout
        self._batch_size = batch_size or 1

        first = next(self._records(), None)
        if first is None:
            raise QuantizationError(f"no inputs in {path}: the list is empty")
        origin, record, one_of_several = first
        self.origin = origin  # where the latest sample came from
        with _naming(origin):
            self._settle_layout(Detector(module, self._signature, record), record, one_of_several, model_path)
            self.first = next(calls(self._signature, record, self._layout, self._batch_size))
        if self._signature.unused:
            names = ", ".join(sorted(self._signature.unused))
            warnings.warn(f"the model has no argument for these inputs: {names}", stacklevel=1)

    def __iter__(self) -> Iterator[Sample]:
        for origin, record, _ in self._records():
            self.origin = origin
            with _naming(origin):
                yield from map(Sample, calls(self._signature, record, self._layout, self._batch_size))
            if (rows(self._signature, record) or 0) % self._batch_size:
                warnings.warn(f"rows that do not fill a batch of {self._batch_size} are unused", stacklevel=1)

    def __str__(self) -> str:
        return f"each call gets {describe(self.first)} (--layout {self._layout.value})"

    def _records(self) -> Iterator[tuple[str, Arguments, bool]]:
        for file in self._files:
            records, several = self._signature.split(read_file(file))
            for index, record in enumerate(records):
                origin = f"item {index} of {file}" if several else str(file)
                with _naming(origin):
                    bound = self._signature.bind(record)
                yield origin, bound, several or len(self._files) > 1

    def _settle_layout(self, detector: Detector, record: Arguments, several: bool, model_path: Path) -> None:
        given = f"holds {describe(record)}"
        if self._layout is Layout.auto:
            if found := detector.detect(several):
                self._layout = found
                return
        elif detector.accepts(self._layout, self._batch_size):
            return
        else:
            first = next(calls(self._signature, record, self._layout, self._batch_size))
            given = f"gives {describe(first)} with --layout {self._layout.value}"
        traced = traced_inputs(model_path)
        expected = f" (it was traced with {describe(traced)})" if traced else ""
        raise QuantizationError(f"{given}, which the model rejects{expected}: {detector.cause(self._layout)}")


@contextmanager
def _naming(origin: str) -> Iterator[None]:
    """Gives a subject to the messages of the code that knows values but not files."""
    try:
        yield
    except QuantizationError as error:
        if origin in str(error):
            raise
        raise QuantizationError(f"{origin} {error}") from None
