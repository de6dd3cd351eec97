"""Reads a task file into rows, each with the place where it stands."""

import datetime
import decimal
import json
import uuid
from collections.abc import Iterator
from pathlib import Path

from rolltap.errors import SetupError
from rolltap.tasks.csv_rows import csv_rows
from rolltap.tasks.fields import IMAGES, BadField, is_among
from rolltap.tasks.images import from_cell
from rolltap.tasks.json_rows import json_rows
from rolltap.utils.json import Json

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")


def read_rows(path: Path) -> list[tuple[str, object]]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return list(_parquet_rows(path, data))
    if suffix not in SUFFIXES or data.startswith(b"PK\x03\x04"):
        raise SetupError(f"{path} is not in a task format. Save it as .jsonl, .json, .csv, .tsv or .parquet.")
    text = _decode(path, data)
    if "json" in suffix or (suffix == ".txt" and text.lstrip().startswith(("{", "["))):
        return list(json_rows(path, text))
    return list(csv_rows(path, text))


def _decode(path: Path, data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # Legacy code pages cannot be told apart, and a wrong guess would change the question.
        byte = error.object[error.start]
        line = _unix_lines(error.object[: error.start].decode(error.encoding)).count("\n") + 1
        raise SetupError(
            f"{path}, line {line}: the byte 0x{byte:02x} is not {error.encoding.upper()}. "
            'Save the file as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None
    # Files joined with `cat` keep a byte order mark at each seam. DOS programs end a file with Ctrl-Z.
    return _unix_lines(text).lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _unix_lines(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _parquet_rows(path: Path, data: bytes) -> Iterator[tuple[str, Json]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        rows = table.to_pylist()
    except (pa.ArrowException, OSError, ValueError) as error:
        raise SetupError(f"{path} cannot be read as Parquet: {error}") from error
    if len(set(table.column_names)) < table.num_columns:
        raise SetupError(f"{path} has two columns of one name. Rename one.")
    for number, row in enumerate(rows, 1):
        origin = f"{path}, row {number}"
        for name, value in row.items():
            try:
                cell = from_cell(value) if is_among(name, IMAGES) else value
                row[name] = json.loads(json.dumps(cell, default=_to_text, allow_nan=False))
            except BadField as error:
                raise SetupError(f"{origin}: {error}") from None
            except (TypeError, ValueError):
                raise SetupError(
                    f"{origin}: `{name}` holds {value!r:.60}, which JSON cannot carry to an agent. "
                    "Store it as text or null, or remove the column."
                ) from None
        yield origin, row


def _to_text(value: object) -> str:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    raise TypeError(type(value))
