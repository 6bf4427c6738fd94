"""Refusing rows with images, video or audio. The models read only text, and would be trained on half of such a row."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ding_rlhf.data.readers.table import plain_name
from ding_rlhf.errors import InputError

_KINDS = "image|img|video|audio"
_COLUMN = re.compile(rf"({_KINDS})s?(_?(\d+|url|path|file|name|bytes|data|base64)s?)?")
_PART_TYPE = re.compile(rf"(?:input_|output_)?({_KINDS}|file|document)(_\w+)?")
_PLACEHOLDER = re.compile(rf"<\|?({_KINDS}|vision|start_of_image)[\w ]{{0,16}}\|?>", re.IGNORECASE)
_MEDIA_TEXT = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg|opus|m4a)($|[?'\",;])"  # a file
    r"|^data:(image|video|audio)/|^[\w+/=-]{256}",  # or its content in base64
    re.IGNORECASE | re.ASCII,
)


def refusal(place: str, kind: str) -> str:
    media = {"img": "an image", "image": "an image", "file": "a file", "document": "a file"}.get(kind, kind)
    return (
        f"{place} holds {media}, but models are trained on text alone, so the row would be trained without it. "
        "Remove such rows, or remove it from them if their text does not need it."
    )


def refuse_media_columns(row: Mapping[str, Any], place: str = "the column") -> None:
    """Refuses a row, or a message, that has media under a name such as `images`.

    Text under such a name is media if it names a media file or encodes one, or if the row has a placeholder like
    `<image>`. Other text, such as the name of a Docker image, is an ordinary column.
    """
    for column, kind in _media_columns(tuple(row)):
        value = row[column]
        texts = [leaf for leaf in _leaves(value) if isinstance(leaf, str) and leaf.strip("[] ")]
        if _holds_objects(value) or any(map(_MEDIA_TEXT.search, texts)) or (texts and _has_placeholder(row)):
            raise InputError(refusal(f"{place} {column!r}", kind))


def refuse_media_parts(message: Mapping[str, Any], what: str) -> None:
    """Refuses a message with media among the parts of its content, or beside it."""
    refuse_media_columns(message, f"{what}:")
    parts = message.get("content", message.get("value"))
    for part in parts if isinstance(parts, list | tuple) else [parts]:
        if isinstance(part, Mapping):
            if found := _PART_TYPE.fullmatch(str(part.get("type"))):
                raise InputError(refusal(what, found[1]))
            refuse_media_columns(part, f"{what}:")


@functools.lru_cache(maxsize=256)
def _media_columns(columns: tuple[Any, ...]) -> list[tuple[Any, str]]:
    return [(column, found[1]) for column in columns if (found := _COLUMN.fullmatch(plain_name(column)))]


def _holds_objects(value: Any) -> bool:
    """Whether there are bytes, pixels or samples, or an object such as a picture. A lone number is a count or an id."""
    if isinstance(value, int | float):
        return False
    for leaf in _leaves(value):
        is_empty = leaf is None or (hasattr(leaf, "__len__") and len(leaf) == 0)
        if not is_empty and not isinstance(leaf, str):
            return True
    return False


def _has_placeholder(row: Mapping[str, Any]) -> bool:
    return any(isinstance(leaf, str) and _PLACEHOLDER.search(leaf) for leaf in _leaves(row))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value
