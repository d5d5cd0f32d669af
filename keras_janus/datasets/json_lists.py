"""A list in JSON or JSON Lines, as the rows of a table."""

import json
import re
from typing import Any

from keras_janus.datasets.tables import Row

_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_NOTE = re.compile(r"^ *(#|//|```).*", re.MULTILINE)
_SPACE = re.compile(r"\s*")


def is_json(text: str) -> bool:
    return bool(_START.match(_NOTE.sub("", text[:10_000])))


def json_rows(text: str) -> tuple[list[str], list[Row]]:
    """The keys, and a row for each object: one a line, in an array, or under `files`."""
    records = _values(_NOTE.sub("", text))
    if len(records) == 1:
        whole = records[0]
        inner = whole.get("files") if isinstance(whole, dict) else whole
        records = inner if isinstance(inner, list) else records
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("it is JSON, but not one object for each photo. Save it as CSV")
    keys = list(dict.fromkeys(key for record in records for key in record))
    rows = [Row(n, [_cell(x.get(key)) for key in keys]) for n, x in enumerate(records, 1)]
    return keys, rows


def _values(text: str) -> list[Any]:
    values, decoder, end = [], json.JSONDecoder(), 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        try:
            value, end = decoder.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is JSON, but damaged: {error}") from None
        values.append(value)
    return values


def _cell(value: Any) -> str:
    if isinstance(value, dict):  # Edge Impulse's label, or Label Studio's several.
        value = value.get("label", value.get("choices"))
    items = value if isinstance(value, list) else [value]
    return ";".join(str(item).strip() for item in items if isinstance(item, str | int | float))
