"""A segment is one journal file: an Arrow IPC stream with a record batch for each event."""

import logging
import os
import struct
import zlib
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow as pa

from rolltap.errors import SetupError
from rolltap.sessions.records import Event, Recorded
from rolltap.store.rows import FORMAT_VERSION, Provenance
from rolltap.utils.files import atomic_write

logger = logging.getLogger("rolltap")

# `event` is the CRC-32 of a MessagePack record, then that record.
_EVENTS = pa.schema([("event", pa.binary())])
_MESSAGE_START = b"\xff\xff\xff\xff"
_HEADER_BYTES = 1 << 16
_PADDING = 64
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Event).decode


class Damage(NamedTuple):
    """Marks the byte position of records that cannot be read."""

    position: int


def _checksum(record: bytes) -> bytes:
    return zlib.crc32(record).to_bytes(4, "little")


def _batch_of(value: bytes) -> bytes:
    """Serialize a record batch of one value. Its body is two offsets, then the padded value."""
    room = -(-len(value) // _PADDING) * _PADDING
    return b"".join([_batch_header(room), struct.pack("<ii", 0, len(value)), value, bytes(room - len(value))])


@lru_cache(maxsize=4096)
def _batch_header(room: int) -> bytes:
    """Return the header for a body of this size. Asking Arrow each time would cost more than the write."""
    batch = pa.RecordBatch.from_arrays([pa.array([bytes(room)], pa.binary())], schema=_EVENTS)
    return bytes(batch.serialize().to_pybytes()[: -room - 8])


class SegmentWriter:
    def __init__(self, path: Path, provenance: Provenance, fsync: bool) -> None:
        self.path = path
        self._fsync = fsync
        header = provenance.stamp(_EVENTS).serialize().to_pybytes()
        # A segment never exists without its whole header.
        with atomic_write(path, durable=fsync) as draft:
            draft.write_bytes(header)
        self.size = len(header)
        self._fd = os.open(path, os.O_WRONLY)

    def append(self, event: Event) -> None:
        """Hand an event to the operating system, or with `fsync` to the disk, whole or not at all."""
        record = _encode(event)
        data = memoryview(_batch_of(_checksum(record) + record))
        written = 0
        try:
            while written < len(data):
                written += os.pwrite(self._fd, data[written:], self.size + written)
            if self._fsync:
                os.fsync(self._fd)
        except OSError:
            os.ftruncate(self._fd, self.size)
            raise
        self.size += written

    def close(self) -> None:
        os.close(self._fd)


def segment_provenance(path: Path, folder_fd: int | None = None) -> Provenance | None:
    """Return a segment's provenance, or None if its header is damaged."""
    fd = os.open(path if folder_fd is None else path.name, os.O_RDONLY, dir_fd=folder_fd)
    with os.fdopen(fd, "rb") as file:
        try:
            schema = pa.ipc.open_stream(file.read(_HEADER_BYTES)).schema
            return Provenance.of(schema, path)
        except (pa.ArrowException, OSError, UnicodeDecodeError):
            return None
        except SetupError:
            # A newer format is refused, and not taken for damage.
            version = (schema.metadata or {}).get(b"format_version", b"")
            if version.isdigit() and int(version) > FORMAT_VERSION:
                raise
            return None


def read_segment(path: Path, *, live: bool = False) -> Iterator[Event | Damage]:
    """Yield a segment's events. With `live`, its writer may be in the middle of the last event."""
    if segment_provenance(path) is None:
        # Without its header, the tokenizer of its IDs is unknown.
        yield Damage(0)
        return
    data = path.read_bytes()
    source = pa.BufferReader(data)
    pa.ipc.read_message(source)
    while (position := source.tell()) < len(data):
        event, is_complete = read_event(source)
        if event is not None:
            yield event
        elif (following := _next_event(data, position + 1)) or is_complete:
            yield Damage(position)
            source.seek(following or len(data))
        else:
            if not live:
                logger.warning(
                    "Dropped a torn record of %d bytes at the end of %s", len(data) - position, path
                )
            return


def compacted(path: Path, kept: Collection[str]) -> bytes | None:
    """Return a segment with only the records of these sessions, or None if it has nothing else.

    Bytes that cannot be read go too. An empty record takes their place, so a replay still meets the damage.
    """
    data = path.read_bytes()
    if segment_provenance(path) is None:
        return _MESSAGE_START if data != _MESSAGE_START else None
    source = pa.BufferReader(data)
    pa.ipc.read_message(source)
    parts = [data[: source.tell()]]
    while (position := source.tell()) < len(data):
        event, is_complete = read_event(source)
        if event is not None:
            if event.session_id in kept:
                parts.append(data[position : source.tell()])
        elif (following := _next_event(data, position + 1)) or is_complete:
            parts.append(_batch_of(b""))
            source.seek(following or len(data))
        else:
            break
    return content if (content := b"".join(parts)) != data else None


def session_with_reply(path: Path, reply_id: str) -> str | None:
    """Return the session of a reply in this segment. Only the records that spell its ID are decoded."""
    data = path.read_bytes()
    end = len(data)
    while (end := data.rfind(reply_id.encode(), 0, end)) > 0:
        event = None
        while event is None and (end := data.rfind(_MESSAGE_START, 0, end + len(_MESSAGE_START) - 1)) > 0:
            event = read_event(pa.BufferReader(memoryview(data)[end:]))[0]
        if event is None:
            return None
        if isinstance(event, Recorded) and event.turns[0].reply_id == reply_id:
            return event.session_id
    return None


def read_event(source: pa.BufferReader) -> tuple[Event | None, bool]:
    """Return the next event, or None if it is damaged, and whether a complete message was there."""
    try:
        message = pa.ipc.read_message(source)
    except (pa.ArrowException, OSError, EOFError):
        return None, False
    try:
        batch = pa.ipc.read_record_batch(message, _EVENTS)
        batch.validate(full=True)
        value = batch.column(0)[0].as_py() or b""
    except (pa.ArrowException, OSError, IndexError):
        return None, True
    return _decode(value[4:]) if value[:4] == _checksum(value[4:]) and value[4:] else None, True


def _next_event(data: bytes, start: int) -> int | None:
    while (start := data.find(_MESSAGE_START, start)) >= 0:
        if read_event(pa.BufferReader(memoryview(data)[start:]))[0] is not None:
            return start
        start += 1
    return None
