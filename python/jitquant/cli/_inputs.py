"""The calls that --inputs and --call stand for, read one at a time."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torch.jit import ScriptModule

from jitquant._base.calls import Sample, find_method, some_methods
from jitquant._base.errors import QuantizationError
from jitquant._files.archive import traced_inputs
from jitquant._judging.reference import Reference
from jitquant._judging.validation import Replayable
from jitquant.cli._arrays import read_file
from jitquant.cli._classes import Classes, LabelledSample
from jitquant.cli._layout import Detector, Layout, calls, rows
from jitquant.cli._reading import Decoder, Reading, decoded_batches
from jitquant.cli._signature import Arguments, Signature, describe
from jitquant.cli._sounds import SoundDecoder

_RATE_ARGUMENTS = (["sr"], ["rate"], ["sample_rate"], ["sampling_rate"])


class _Record(NamedTuple):
    """The arguments of one call, or a stack of them."""

    origin: str
    arguments: Arguments
    one_of_several: bool
    labels: tuple[int, ...] = ()


def sources_of(
    module: ScriptModule, inputs: Path | None, calls: Sequence[str] | None
) -> list[tuple[str, Path]]:
    """Each method by its full name, with the path of its inputs."""
    if inputs and not module._c._has_method("forward"):
        methods = some_methods(module._c)
        raise QuantizationError(
            f"the model has no forward method to give --inputs to: use --call METHOD PATH; it has {methods}"
        )
    sources = [("forward", inputs)] if inputs else []
    for name, _, path in (call.partition("=") for call in calls or ()):
        if not path or path.startswith("--"):
            raise QuantizationError("--call takes a method and the path of its inputs, or - if it takes none")
        sources.append((find_method(module._c, name)[0], Path(path)))
    return sources


def owners_of(sources: Sequence[tuple[str, Path]]) -> list[str]:
    return [owner for method, _ in sources if (owner := method.rpartition(".")[0])]


class Inputs(Replayable):
    """Iterates over the samples of all sources, in order."""

    def __init__(
        self, sources: Sequence[tuple[str, Path]], reference: Reference, model_path: Path, reading: Reading
    ) -> None:
        self._parts: list[Sequence[Sample] | _Source] = []
        self._reading, self.batch_size = reading, reading.batch_size or 1
        self.firsts: list[Sample] = []  # of each source
        for method, path in sources:
            if str(path) == "-":
                if required := Signature(reference.module, method, None).required:
                    raise QuantizationError(
                        f"--call {method} needs a path, as that method takes {', '.join(required)}"
                    )
                self._parts.append([Sample((), {}, method, f"--call {method}")])
            else:
                earlier = list(self.firsts) if reference.has_state else []
                self._parts.append(_Source(method, path, reference, earlier, model_path, reading))
            self.firsts += itertools.islice(self._parts[-1], 1)
        self._sources = [part for part in self._parts if isinstance(part, _Source)]
        self.classes = self._sources[0].classes if len(self._sources) == 1 else None

    def __iter__(self) -> Iterator[Sample]:
        for source in self._sources:
            source.unused_rows = 0
        return (sample for part in self._parts for sample in part)

    @property
    def unused_rows(self) -> int:
        """Those that filled no batch, so far in the latest iteration."""
        return sum(source.unused_rows for source in self._sources)

    def file_of_each(self) -> list[Path]:
        return [file for source in self._sources for file in self._reading.file_of_each_input(source.path)]

    def __str__(self) -> str:
        return "; ".join(map(str, self._sources))


class _Source:
    """The samples of one path. The first is tried at once, after `earlier`, and fixes the layout."""

    def __init__(
        self,
        method: str,
        path: Path,
        reference: Reference,
        earlier: Sequence[Sample],
        model_path: Path,
        reading: Reading,
    ) -> None:
        layout, batch_size, keys = reading.layout, reading.batch_size, reading.keys
        if batch_size and layout not in (Layout.auto, Layout.batch):
            raise QuantizationError(f"--batch-size does not go with --layout {layout.value}")
        self._method, self.path, self.unused_rows = method, path, 0
        self._files, self._decoder = reading.find(path)
        self.classes = Classes.of(path, self._files) if self._decoder else None
        self._signature = Signature(
            reference.module, method, [key.strip() for key in keys.split(",")] if keys else None
        )
        self._layout = Layout.batch if batch_size else layout
        self._batch_size = batch_size or 1

        first = next(self._records(), None)
        if first is None:
            raise QuantizationError(f"no inputs in {path}: the list is empty")
        origin, record, one_of_several, _ = first
        with _naming(origin):
            self._settle_layout(
                Detector(reference, earlier, self._signature, record), record, one_of_several, model_path
            )
            self._given = describe(next(calls(self._signature, record, self._layout, self._batch_size)))
        if self._signature.unused:
            names = ", ".join(sorted(self._signature.unused))
            warnings.warn(f"the model has no argument for these inputs: {names}", stacklevel=1)

    def __iter__(self) -> Iterator[Sample]:
        for origin, record, _, labels in self._records():
            count = rows(self._signature, record) or 0
            if not 0 < count < self._batch_size:
                with _naming(origin):
                    for arguments in calls(self._signature, record, self._layout, self._batch_size):
                        yield LabelledSample(arguments, {}, self._method, origin, labels)
            if count % self._batch_size:
                self.unused_rows += count % self._batch_size
                warnings.warn(f"rows that do not fill a batch of {self._batch_size} are unused", stacklevel=1)

    def __str__(self) -> str:
        subject = "each call" if self._method == "forward" else f"each call of {self._method}"
        return f"{subject} gets {self._given} (--layout {self._layout.value})"

    def _records(self) -> Iterator[_Record]:
        return self._decoded(self._decoder) if self._decoder else self._stored()

    def _decoded(self, decoder: Decoder) -> Iterator[_Record]:
        asks_rate = self._signature.required[1:] in _RATE_ARGUMENTS
        rate = (decoder.rate,) if asks_rate and isinstance(decoder, SoundDecoder) else ()
        for batch, files in decoded_batches(decoder, self._files, self._batch_size):
            with _naming(str(files[0])):
                bound = self._signature.bind((batch, *rate))
            labels = tuple(map(self.classes.label, files)) if self.classes else ()
            yield _Record(str(files[0]), bound, True, labels)

    def _stored(self) -> Iterator[_Record]:
        for file in self._files:
            records, several = self._signature.split(read_file(file))
            for index, record in enumerate(records):
                origin = f"item {index} of {file}" if several else str(file)
                with _naming(origin):
                    bound = self._signature.bind(record)
                yield _Record(origin, bound, several or len(self._files) > 1)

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
        traced = traced_inputs(model_path, self._method)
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
