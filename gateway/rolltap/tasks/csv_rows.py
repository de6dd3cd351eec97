"""Rows of CSV and TSV, as spreadsheets and people write them."""

import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path

from rolltap.errors import SetupError
from rolltap.tasks import fields
from rolltap.utils.json import Json

_DELIMITERS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*(?=\n)', re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?[\d. ]*\d,\d+")
Record = tuple[int, list[str]]


def csv_rows(path: Path, text: str) -> Iterator[tuple[str, Json]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if declared := _SEPARATOR_LINE.match(text):
        delimiter = declared[1]
        text = text[declared.end() :]
    else:
        delimiter = _delimiter(path, text)
    records = _records(path, text, delimiter)
    if (first := next(records, None)) is None:
        return
    header = _header(path, *first)
    width = max(index for index, name in enumerate(header, 1) if name)
    body = list(records)
    if body and _ends_with_total([cells for _, cells in body]):
        raise SetupError(f"{path}, line {body[-1][0]}: this looks like a total, not a task. Delete the line.")
    for line, cells in body:
        origin = f"{path}, line {line}"
        if [_column_name(cell) for cell in cells[:width]] == header[:width]:
            raise SetupError(f"{origin}: this repeats the header. Delete the line.")
        if len(cells) < width:
            raise SetupError(
                f"{origin}: it has {len(cells)} of the header's {width} cells. Fill in the rest, "
                f"separated by {delimiter!r}, or delete the line if it is not a task."
            )
        for column, (name, cell) in enumerate(zip_longest(header, cells), 1):
            if cell and not name:
                raise SetupError(
                    f"{origin}: column {column} holds {cell!r:.40} but has no name in the header. "
                    f"Name it, or put double quotes around the cell that contains {delimiter!r}."
                )
        row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
        # Spreadsheets separate with semicolons where the comma is the decimal mark.
        if delimiter == ";" and _DECIMAL_COMMA.fullmatch(answer := fields.find(row, fields.ANSWER) or ""):
            raise SetupError(
                f"{origin}: the comma in the answer {answer!r} could mark decimals, thousands or a list. "
                "Write 3.5 for a decimal, 1200 for thousands, or 3, 5 for a list."
            )
        yield origin, row


def _ends_with_total(rows: list[list[str]]) -> bool:
    """A task may be called `total` too. Then its numbers are like those above it, and do not sum them up."""
    *earlier, last = rows
    label, *rest = filter(None, last)
    if not re.fullmatch(r"(?i)(grand )?totals?:?", label) or re.search(r"[^\W\d]", "".join(rest)):
        return False
    columns = [at for at, cell in enumerate(last) if cell and cell != label]
    try:
        numbers = [(float(last[at]), [float(cells[at]) for cells in earlier]) for at in columns]
    except (ValueError, IndexError):
        return True
    return not numbers or any(own == len(above) or math.isclose(own, sum(above)) for own, above in numbers)


def _records(path: Path, text: str, delimiter: str, *, strict: bool = True) -> Iterator[Record]:
    """Each record that holds anything, with the line on which it starts."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                # Text of several lines may be code, whose indentation counts.
                yield line, [cell if "\n" in cell.strip() else cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise SetupError(
            f"{path}, line {line}: a quoted cell does not end properly ({error}). Close it right before the "
            'next separator, and write a quote inside it as "".'
        ) from None


def _delimiter(path: Path, text: str) -> str:
    """The mark that splits the header, which unlike the tasks holds no prose."""
    # An empty row is all separators, which would look like content under any other separator.
    text = re.sub(r'\A[\s,;|"]*\n', lambda empty: "\n" * empty[0].count("\n"), text)
    heads = {mark: list(islice(_records(path, text, mark, strict=False), 10)) for mark in _DELIMITERS}
    heads = {mark: records for mark, records in heads.items() if records}
    if not any(fields.is_known(cell) for records in heads.values() for cell in records[0][1]):
        _refuse_titles(path, list(heads.values()))
    marks = [mark for mark, records in heads.items() if len(records[0][1]) > 1]
    if len(marks) > 1:
        even = [mark for mark in marks if len({len(cells) for _, cells in heads[mark]}) == 1]
        if len(even) != 1:
            raise SetupError(
                f"{path}, line {heads[marks[0]][0][0]}: the columns could be separated by "
                f"{' or '.join(map(repr, marks))}. Say which in a first line such as sep={marks[-1]}"
            )
        return even[0]
    if marks:
        return marks[0]
    return "," if path.suffix.lower() == ".csv" else "\t"


def _refuse_titles(path: Path, candidates: list[list[Record]]) -> None:
    for (first, top), *rest in candidates:
        for line, cells in rest:
            known = sum(map(fields.is_known, cells))
            if known > 1 or (known and sum(map(bool, top)) == 1):
                raise SetupError(
                    f"{path}, line {first}: the header seems to be on line {line}. Delete the lines above it."
                )


def _header(path: Path, line: int, cells: list[str]) -> list[str]:
    header = [_column_name(cell) for cell in cells]
    folded = [fields.fold(name) for name in header if name]
    for name in header:
        if name and folded.count(fields.fold(name)) > 1:
            raise SetupError(f"{path}, line {line}: two columns are called {name!r}. Rename one.")
    return header


def _column_name(cell: str) -> str:
    """`Ground Truth` becomes `ground_truth`. A programmer's `userId` stays."""
    name = "_".join(cell.split())
    return name if name == cell and name[:1].islower() else name.lower()
