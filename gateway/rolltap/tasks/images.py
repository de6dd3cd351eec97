"""A task's images. Files become data URLs, so that an agent needs no access to the task's folder."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rolltap.tasks import fields as names
from rolltap.tasks.fields import BadField, find, find_list
from rolltap.utils.json import Json
from rolltap.vision import image_files

# Data sets mark an image's place in their text with this.
_MARK = "<image>"
_is_url = re.compile(r"data:|https?://", re.IGNORECASE).match
_is_file = re.compile(r".*\.(png|jpe?g|webp|gif)", re.IGNORECASE).fullmatch


def data_url(data: bytes) -> str:
    try:
        return image_files.to_data_url(image_files.plain(data))
    except image_files.BadImage as error:
        raise BadField(f"an image cannot be used: {error}.") from None


def from_cell(value: Any) -> Any:
    """Parquet holds an image as bytes, or as `datasets` writes one: bytes and a path."""
    if isinstance(value, list):
        return list(map(from_cell, value))
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        value = value["bytes"] or value["path"]
    return data_url(value) if isinstance(value, bytes) else value


def inline(fields: Json, folder: Path) -> Json:
    """The fields with their image files read. An `image` that names a container's, say, stays as it is."""

    def read(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(read, value))
        if not isinstance(value, str) or _is_url(value) or not _is_file(value):
            return value
        path = folder / Path(value).expanduser()
        try:
            return data_url(path.read_bytes())
        except OSError as error:
            raise BadField(f"cannot read the image {path}: {error.strerror}.") from None

    return fields | {
        name: read(_listed({name: value}) if _is_json_list(value) else value)
        for name, value in fields.items()
        if names.is_among(name, names.IMAGES)
    }


def with_images(messages: list[Json], fields: Json) -> list[Json]:
    """The task's images go where the user's text says `<image>`, or else before the first of that text."""
    urls = _listed(fields)
    for url in urls:
        if not isinstance(url, str) or not _is_url(url):
            raise BadField(
                f"the image {url!r:.60} is neither a URL nor a .png, .jpg, .webp or .gif file. "
                "Correct it, or rename the field."
            )
    if not urls:
        return messages
    asking = [message for message in messages if message["role"] == "user"]
    if not asking or not all(isinstance(message["content"], str) for message in asking):
        raise BadField(
            "`images` needs user messages of plain text. Put the images among their parts instead."
        )
    marks = sum(message["content"].count(_MARK) for message in asking)
    if not marks:
        asking[0]["content"] = _MARK * len(urls) + asking[0]["content"]
    elif marks != len(urls):
        raise BadField(
            f"its text says {_MARK} {marks} times, for {len(urls)} images. Give each one, or none."
        )
    remaining = iter(urls)
    for message in asking:
        if _MARK in message["content"]:
            message["content"] = list(_parts(message["content"], remaining))
    return messages


def _parts(text: str, urls: Iterator[str]) -> Iterator[Json]:
    for piece in re.split(f"({_MARK})", text):
        if piece == _MARK:
            yield {"type": "image_url", "image_url": {"url": next(urls)}}
        elif piece:
            yield {"type": "text", "text": piece}


def _listed(fields: Json) -> list[Any]:
    value = find(fields, names.IMAGES)
    if isinstance(value, str) and not _is_json_list(value):
        return [value]
    return find_list(fields, names.IMAGES) or []


def _is_json_list(value: object) -> bool:
    return isinstance(value, str) and value.startswith("[") and value.endswith("]")
