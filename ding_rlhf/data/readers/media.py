"""Refusing rows with images, video or audio. The models read only text, and would be trained on half of such a row."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ding_rlhf.data.readers.table import normalise_name
from ding_rlhf.errors import InputError

_KINDS = "image|img|video|audio"
_COLUMN = re.compile(rf"({_KINDS})s?(_?(\d+|url|path|file|name|bytes|data|base64)s?)?")
_PART_TYPE = re.compile(rf"(?:input_|output_)?({_KINDS}|file|document)(_\w+)?")
_PLACEHOLDER = re.compile(rf"<\|?({_KINDS}|vision|start_of_image)[\w ]{{0,16}}\|?>", re.IGNORECASE)
_MEDIA_TEXT = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg|opus|m4a)($|[?'\",;])"  # a file name
    r"|^data:(image|video|audio)/|^[\w+/=-]{256}",  # or the file's content in base64
    re.IGNORECASE | re.ASCII,
)


def media_error(where: str, kind: str) -> InputError:
    """Return the error for media of a `kind` such as "image", found at `where`."""
    media = {"img": "an image", "image": "an image", "file": "a file", "document": "a file"}.get(kind, kind)
    return InputError(
        f"{where} holds {media}, but models are trained on text alone, so the row would be trained without it. "
        "Remove such rows, or remove it from them if their text does not need it."
    )


def refuse_media_columns(row: Mapping[str, Any], where: str = "the column") -> None:
    """Refuse a row, or a message, that has media under a name such as `images`.

    Text under such a name is media if it names a media file or encodes one, or if the row has a placeholder like
    `<image>`. Other text, such as the name of a Docker image, is an ordinary column.
    """
    for column, kind in _media_columns(tuple(row)):
        texts = [leaf for leaf in _leaves(row[column]) if isinstance(leaf, str) and leaf.strip("[] ")]
        has_placeholder = texts and any(isinstance(leaf, str) and _PLACEHOLDER.search(leaf) for leaf in _leaves(row))
        if has_placeholder or _holds_objects(row[column]) or any(map(_MEDIA_TEXT.search, texts)):
            raise media_error(f"{where} {column!r}", kind)


def refuse_media_parts(message: Mapping[str, Any], where: str) -> None:
    """Refuse a message with media among the parts of its content, or beside it."""
    refuse_media_columns(message, f"{where}:")
    parts = message.get("content", message.get("value"))
    for part in parts if isinstance(parts, list | tuple) else [parts]:
        if isinstance(part, Mapping):
            if found := _PART_TYPE.fullmatch(str(part.get("type"))):
                raise media_error(where, found[1])
            refuse_media_columns(part, f"{where}:")


@functools.lru_cache(maxsize=256)
def _media_columns(columns: tuple[Any, ...]) -> list[tuple[Any, str]]:
    """Return each column whose name suggests media, with the kind of media."""
    return [(column, found[1]) for column in columns if (found := _COLUMN.fullmatch(normalise_name(column)))]


def _holds_objects(value: Any) -> bool:
    """Return whether a cell has bytes, pixels, samples or an object such as a picture."""
    if isinstance(value, int | float):  # a lone number is a count or an id
        return False
    objects = (leaf for leaf in _leaves(value) if leaf is not None and not isinstance(leaf, str))
    return any(not hasattr(leaf, "__len__") or len(leaf) > 0 for leaf in objects)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value
