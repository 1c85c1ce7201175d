"""Reads the class numbers in a file of labels: an array, a list in text, or a column of a table."""

from __future__ import annotations

import csv
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitquant._base.errors import QuantizationError
from jitquant._reports import text
from jitquant.cli._arrays import ARRAY_SUFFIXES, read_file
from jitquant.cli._file_names import NameIndex, is_file_name

_LABEL_HEADING = re.compile(
    r"(true|gt)?(labels?|class(es)?|targets?|category|y|gt|(ground)?truth)(true|ids?|index|idx|number|no)?"
)
_NO_VALUE = re.compile(r"n/?a|nan|inf(inity)?|null|none|#.*", re.IGNORECASE)  # #REF! is a spreadsheet's
_COMMENT = re.compile(r"#+(\s|$)|//")
_LIST_SEPARATOR = re.compile(r"\s*[,;]\s*| *\t *|\s+")
_LARGEST_LABEL = 2**53  # past this, a float skips whole numbers


class _Row(NamedTuple):
    number: int  # of its line, from 1
    line: str
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_labels(path: Path, files: Sequence[Path]) -> Tensor:
    """In the order of the inputs. `files` has the file of each input, for a table that names them."""
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return _from_array(path)
    heading, rows = _split_heading(_read_rows(path))
    is_table = len(heading) > 1 if heading else _has_column_of_text(rows)
    cells = _table_cells(path, heading, rows, files) if is_table else _list_cells(path, heading, rows)
    labels = [_label(path, number, cell) for number, cell in cells]
    if not labels:
        raise QuantizationError(f"{path} holds no labels: it takes a class number for each input")
    return torch.tensor(labels)


def _from_array(path: Path) -> Tensor:
    content = read_file(path)
    if isinstance(content, Mapping):
        named = [key for key in content if len(content) == 1 or str(key).lower() in ("label", "labels")]
        if len(named) != 1:
            raise QuantizationError(f"{path} must hold one array, or one named labels")
        content = content[named[0]]
    wanted = f"{path} must hold class numbers, one for each input, counted from 0"
    try:
        parts = content if isinstance(content, list | tuple) else [content]
        labels = torch.cat([torch.tensor(np.asarray(part, np.float64)).flatten() for part in parts])
    except (ValueError, TypeError, RuntimeError):
        raise QuantizationError(wanted) from None
    if not len(labels):
        raise QuantizationError(wanted)
    if len(wrong := ((labels != labels.long()) | (labels < 0)).nonzero()):
        raise QuantizationError(f"{wanted}, but item {int(wrong[0])} is {float(labels[wrong[0]]):g}")
    return labels.long()


def _read_rows(path: Path) -> list[_Row]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise QuantizationError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise QuantizationError(f"{path} is not UTF-8 text: save it as text or CSV, in UTF-8") from None
    reader = csv.reader((line + "\n" for line in lines), delimiter=_delimiter(lines), skipinitialspace=True)
    rows: list[_Row] = []
    start = 0  # a quoted cell may take several lines
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            rows.append(_Row(start + 1, " ".join(lines[start : reader.line_num]).strip(), cells))
            start = reader.line_num
    except csv.Error as error:
        raise QuantizationError(f"cannot read line {start + 1} of {path}: {error}") from None
    # Blank lines, and those with only separators or the brackets of a list.
    return [row for row in rows if not re.fullmatch(r"[\s,;\[\]]*", row.line)]


def _delimiter(lines: list[str]) -> str:
    """The one that most lines of data have. csv.Sniffer would split a single column at a digit."""
    filled = [line for line in lines if line.strip() and not _COMMENT.match(line)]
    data = [line.strip(" ") for line in filled if re.search(r"\d", line)] or filled
    return next((mark for mark in "\t;, " if 2 * sum(mark in line for line in data) > len(data)), ",")


def _split_heading(rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """The names of the columns, if any, and the rows of data. Titles and comments are left out."""
    plain = [row for row in rows if not _COMMENT.match(row.line)]
    above = list(itertools.takewhile(lambda row: not any(map(_is_number, row.cells)), plain))
    for index, row in reversed(list(enumerate(above))):
        if any(map(_is_label_heading, row.cells)):
            return row.cells, plain[index + 1 :]
    if above and any(map(_is_heading, above[0].cells)) and not any(map(is_file_name, above[0].cells)):
        return above[0].cells, plain[1:]
    # np.savetxt writes its header as a comment.
    comments = list(itertools.takewhile(lambda row: _COMMENT.match(row.line), rows))
    if comments and plain:
        cells = [name for cell in comments[-1].cells if (name := cell.lstrip("# "))]
        if len(cells) == len(plain[0].cells) and any(map(_is_label_heading, cells)):
            return cells, plain
    return [], plain


def _has_column_of_text(rows: list[_Row]) -> bool:
    if len(rows) < 2:
        return any(is_file_name(cell) for row in rows for cell in row.cells)
    width = len(rows[0].cells)
    return any(all(re.search(r"[^\d\s\[\]\",;eE.+-]", row.cell(at)) for row in rows) for at in range(width))


def _list_cells(path: Path, heading: list[str], rows: list[_Row]) -> Iterator[tuple[int, str]]:
    """Every value, with its line. A line may have any number of them."""
    for index, row in enumerate(rows):
        values = re.sub(r"[\[\]]", " ", row.line).lstrip().rstrip(" \t,;")
        words = [word.strip('"') for word in _LIST_SEPARATOR.split(re.sub(r'"\s*(.*?)\s*"', r'"\1"', values))]
        starts_with_heading = index == 0 and not heading and len(words) > 2 and _is_heading(words[0])
        yield from ((row.number, word) for word in words[starts_with_heading:])
    # A spreadsheet of one column saves an empty cell as a blank line.
    if all(len(row.cells) == 1 and _is_number(row.cells[0]) for row in rows):
        gaps = (
            first.number + 1 for first, then in itertools.pairwise(rows) if then.number > first.number + 1
        )
        if gap := next(gaps, None):
            warnings.warn(f"line {gap} of {path} has no label, and is skipped", stacklevel=1)


def _table_cells(
    path: Path, heading: list[str], rows: list[_Row], files: Sequence[Path]
) -> list[tuple[int, str]]:
    """The cell that has each input's label, with its line."""
    rows = [row for row in rows if row.cells]
    if not rows:
        return []
    width = len(heading) or max(len(rows[0].cells), 2)
    if wide := next((row for row in rows if len(row.cells) > width), None):
        raise QuantizationError(
            f"line {wide.number} of {path} has {len(wide.cells)} cells, but the table has {width} columns"
        )
    # A column with no name under a heading is the index that pandas writes.
    columns = {at: [row.cell(at) for row in rows] for at in range(width) if not heading or heading[at]}
    headed = [at for at, name in enumerate(heading) if _is_label_heading(name)]
    others = {at: cells for at, cells in columns.items() if at not in headed}
    names = {at: NameIndex(cells, files) for at, cells in others.items()}
    key = max((at for at in names if names[at].names_inputs), key=lambda at: names[at].found, default=None)
    if not headed and (key is not None or any(is_file_name(cells[0]) for cells in others.values())):
        headed = [at for at in others if at != key and not is_file_name(others[at][0])]
    column = _label_column(path, heading, {at: columns[at] for at in headed})
    if key is not None:
        rows = [rows[index] for index in names[key].rows(path, [row.number for row in rows])]
    return [(row.number, row.cell(column)) for row in rows]


def _label_column(path: Path, heading: list[str], candidates: dict[int, list[str]]) -> int:
    numeric = [at for at, cells in candidates.items() if any(map(_is_number, cells))] or list(candidates)
    exact = [at for at in numeric if heading and heading[at].lower() in ("label", "labels")]
    if len(found := exact or numeric) != 1:
        seen = f"the columns {text.some([repr(name) for name in heading], 6)}" if heading else "no heading"
        raise QuantizationError(f"{path} has {seen}: give the one with class numbers the heading 'label'")
    return found[0]


def _label(path: Path, number: int, cell: str) -> int:
    if _is_number(cell) and (value := float(cell)).is_integer() and 0 <= value < _LARGEST_LABEL:
        return int(value)
    found = repr(cell[:60]) if cell else "an empty cell"
    raise QuantizationError(f"line {number} of {path} has {found}, where a class number from 0 is needed")


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", cell))


def _is_heading(cell: str) -> bool:
    """Words, and not a missing label, or one with a remark such as "maybe 3"."""
    has_number = any(map(_is_number, cell.split()))
    return bool(re.match(r"[^\W\d]", cell)) and not has_number and not _NO_VALUE.fullmatch(cell)


def _is_label_heading(cell: str) -> bool:
    return bool(_LABEL_HEADING.fullmatch(re.sub(r"[\W_]", "", cell.lower())))
