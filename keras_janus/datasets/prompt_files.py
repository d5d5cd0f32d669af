"""A file of prompts: lines of text, a table with headings, or JSON."""

import json
import logging
import re
import unicodedata
from pathlib import Path
from typing import Any

from keras_janus.datasets.label_files import without_numbers
from keras_janus.datasets.tables import read_text, split_rows
from keras_janus.datasets.templates import PLACE, TEMPLATES, fill_templates

logger = logging.getLogger("keras_janus")

Pairs = list[tuple[str, str]]

_PROMPT = re.compile(r"prompts?|texts?|captions?|descriptions?", re.IGNORECASE)
_LABEL = re.compile(r"labels?|class(es)?([ _]?name)?|names?|category", re.IGNORECASE)
_NAMED = re.compile(r"([^:\t]+?)\s*(?::\s|\t)\s*(.+)")
_COMMENT = re.compile(r"#(\s|#|$)|```")
_AROUND_JSON = re.compile(r"^[ \t]*(```|//).*", re.MULTILINE)
_BULLET = re.compile(r"^([-*\u2022]|\d+[.)])\s+")
_QUOTED = re.compile(r"""(?:"([^"]+)"|'([^']+)'|\u201c(.+)\u201d),?""")
_COUNTED = re.compile(r"\d+[\s,;=]")
_WORDNET = re.compile(r"n\d{8}\s+(.+)")
_DELIMITERS = "\t;|,"
_TITLE_LINES = 20  # Headings may stand under this many lines of titles and notes.


def read_prompts(path: Path) -> dict[str, list[str]]:
    """Each label's prompts, in the file's order. A prompt with no label is its own."""
    try:
        text = read_text(path)
        bare = _AROUND_JSON.sub("", text)
        start = bare.lstrip()
        if path.suffix.lower() == ".json" or (start[:1] in ("{", "[") and not PLACE.match(start)):
            pairs = _from_json(bare)
        elif (table := _from_table(text)) is not None:
            pairs = table
        else:
            pairs = _from_lines(_cells(text) if path.suffix.lower() == ".csv" else _lines(text))
        if not pairs:
            raise ValueError("it holds no prompt")
        return fill_templates(_grouped([(_tidy(label), _tidy(text)) for label, text in pairs]))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Cannot read prompts from {path}: {error}") from error


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _grouped(pairs: Pairs) -> dict[str, list[str]]:
    prompts: dict[str, list[str]] = {}
    spellings: dict[str, str] = {}
    for label, prompt in dict.fromkeys(pairs):
        folded = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if label != prompt and spellings.setdefault(folded, label) != label:
            raise ValueError(
                "labels must be spelled the same, or differ by more than case or a full stop. "
                f"Received: {spellings[folded]!r} and {label!r}"
            )
        prompts.setdefault(label, []).append(prompt)
    return prompts


def _from_json(text: str) -> Pairs:
    try:
        data: Any = json.loads(text, object_pairs_hook=tuple)  # A repeated label loses no prompt.
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON. {error}") from None
    pairs = []
    for label, given in data if isinstance(data, tuple) else [(None, data)]:
        for prompt in given if isinstance(given, list) and given else [given]:
            if not isinstance(prompt, str):
                raise ValueError(
                    "it must be a list of prompts, or give each label a prompt or a list of them. "
                    f"Received: {json.dumps(prompt)[:100]}"
                )
            pairs.append((prompt if label is None else label, prompt))
    return pairs


def _from_table(text: str) -> Pairs | None:
    """The rows under a heading such as `prompt`, or None if there is no such heading."""
    for number, line in enumerate(text.split("\n")[:_TITLE_LINES], 1):
        delimiter = next((mark for mark in _DELIMITERS if mark in line), None)
        headings = [cell.strip().strip('"#*').strip() for cell in line.split(delimiter or "\n")]
        prompts = [i for i, heading in enumerate(headings) if _PROMPT.fullmatch(heading)]
        labels = [i for i, heading in enumerate(headings) if _LABEL.fullmatch(heading)]
        # Alone, a word such as "text" may well be a class.
        if not prompts or not (labels or headings[prompts[0]].lower().startswith("prompt")):
            continue
        if len(prompts) > 1 or len(labels) > 1:
            raise ValueError(f"line {number} must head one column of prompts, and one of labels")
        if delimiter is None:
            return None if _COMMENT.match(line) else _rows_alone(text, number)
        pairs = []
        for row in split_rows(text, delimiter):
            cells = row.cells + [""] * len(headings)
            rule = not "".join(cells).strip("-:= ")
            if row.line <= number or rule or _COMMENT.match(cells[0]) or row.cells == headings:
                continue
            label, prompt = cells[(labels or prompts)[0]], cells[prompts[0]]
            if (
                not label
                or not prompt
                or len(row.cells) > max(i for i, h in enumerate(headings, 1) if h)
            ):
                raise ValueError(
                    f"line {row.line} must have one label and one prompt, in quotes if it holds "
                    f"{delimiter!r}. Received: {row.cells}"
                )
            pairs.append((label, prompt))
        return pairs
    return None


def _rows_alone(text: str, heading: int) -> Pairs:
    rows = [row.cells[0] for row in split_rows(text, "\x1f") if row.line > heading]
    return [(prompt, prompt) for prompt in rows if not _COMMENT.match(prompt)]


def _cells(text: str) -> list[str]:
    """The one column of a spreadsheet without headings."""
    for delimiter in _DELIMITERS:
        for row in split_rows(text, delimiter):
            if len(row.cells) > 1 and not _COMMENT.match(row.cells[0]):
                raise ValueError(
                    f"line {row.line} has several cells, so the table needs the headings `label` "
                    f"and `prompt`. Received: {row.cells}"
                )
    return [
        prompt.rstrip(_DELIMITERS)
        for prompt, _ in _rows_alone(text, 0)
        if prompt.strip(_DELIMITERS)
    ]


def _lines(text: str) -> list[str]:
    lines = [line.strip() for line in text.split("\n")]
    return [line for line in lines if line and not _COMMENT.match(line)]


def _without_marks(lines: list[str]) -> list[str]:
    """The lines without the bullets, numbers or quotes that make them a list."""
    items = [line for line in lines if not PLACE.search(line)] or lines
    bare = items
    if all(map(_BULLET.match, items)):
        bare = [_BULLET.sub("", line) for line in items]
    elif all(map(_COUNTED.match, items)) and not all(re.match(r"\d+\s*[:\t]", x) for x in items):
        names = without_numbers(items)
        # In "2 people" and "3 people", only the number tells the classes apart.
        bare = names if len(set(names)) == len(items) else items
        logger.warning(
            "Every line starts with a number, and %r is read as %r. To choose, write "
            "`label: prompt`",
            items[-1],
            bare[-1],
        )
    changed = dict(zip(items, bare, strict=True))
    lines = [changed.get(line) or _BULLET.sub("", line) for line in lines]
    quoted = [match for line in lines if (match := _QUOTED.fullmatch(line))]
    return ["".join(m.groups("")) for m in quoted] if len(quoted) == len(lines) else lines


def _from_lines(lines: list[str]) -> Pairs:
    lines = _without_marks(lines)
    synsets = [match for line in lines if (match := _WORDNET.fullmatch(line))]
    if len(synsets) == len(lines):
        return [(match[0], match[1]) for match in synsets]
    named = [match for line in lines if (match := _NAMED.fullmatch(line))]
    if len(named) == len(lines):
        if all(match[1].isdigit() for match in named):
            logger.warning(
                "The labels are numbers, such as %s. Leave them out to answer with the prompts",
                named[0][1],
            )
        return [(match[1], match[2]) for match in named]
    if len(lines) == 1 and re.search("[,;]", lines[0]):
        raise ValueError(
            "its one line may be one prompt or several. Put each on a line of its own, or write "
            f"`label: prompt`. Received: {lines[0][:100]!r}"
        )
    if unfinished := next((line for line in lines if line.endswith(":")), None):
        raise ValueError(
            f"a line must be a prompt, `label: prompt` or a # comment. Received: {unfinished!r}"
        )
    if all(TEMPLATES.fullmatch(match[1]) and PLACE.search(match[2]) for match in named):
        lines = [match[2] if (match := _NAMED.fullmatch(line)) else line for line in lines]
    else:
        logger.warning(
            "Not every line is `label: prompt`, so each is a prompt as a whole, %r too", named[0][0]
        )
    return [(line, line) for line in lines]
