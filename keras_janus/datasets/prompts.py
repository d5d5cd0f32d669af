"""A model's classes as text: a file of their names, or prompts that describe them.

Prompts come as lines, a table with headings, or JSON, and may be templates: "a photo of a {}".
"""

import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_janus.core.task import plain_name
from keras_janus.datasets.tables import COMMENT, delimiter_of, read_text, split_rows

logger = logging.getLogger("keras_janus")

MAX_PROMPTS = 100_000

Prompts = Sequence[str] | Mapping[str, str | Sequence[str]]
Groups = dict[str, list[str]]
Pairs = list[tuple[str, str]]

_NAME = r"(?:label|class|category|object|name)(?:[ _]?name)?"
_PLACE = re.compile(
    rf"\{{\{{? ?(?:{_NAME}|0|c)? ?\}}\}}?|\[{_NAME}\]|<{_NAME}>|%s\b", re.IGNORECASE
)
_OTHER_PLACE = re.compile(r"\{[\w ]+\}")
_TEMPLATES = re.compile(r"(prompt[ _])?templates?", re.IGNORECASE)
_CLASSES = re.compile(r"labels|classes|(class[ _]?)?names|categories", re.IGNORECASE)
_PROMPT = re.compile(r"prompts?|texts?|captions?|descriptions?", re.IGNORECASE)
_LABEL = re.compile(r"labels?|class(es)?([ _]?name)?|names?|category", re.IGNORECASE)
_NAMED = re.compile(r"([^:\t]+?)\s*(?::\s|\t)\s*(.+)")
_AROUND_JSON = re.compile(r"^[ \t]*(```|//).*", re.MULTILINE)
_BULLET = re.compile(r"^([-*\u2022]|\d+[.)])\s+")
_QUOTED = re.compile(r"""(?:"([^"]+)"|'([^']+)'|\u201c(.+)\u201d),?""")
_NUMBERED = re.compile(r"(\d+)(?:\s*[-:,;=]\s*|[.)]?\s+)(\S.*)")
_COUNTED = re.compile(r"\d+[\s,;=]")
_NO_DELIMITER = "\x1f"  # For a table of one column, whose cells may still be quoted.
_WORDNET = re.compile(r"n\d{8}\s+(.+)")
_TITLE_LINES = 20  # Headings may stand under this many lines of titles and notes.


def read_labels(path: Path, classes: Sequence[str] = ()) -> list[str]:
    """The names in the model's order. They may repeat, as ImageNet's do.

    "1 finger" keeps its number if the lines name more of the known `classes` with theirs.
    """
    try:
        lines = [line.strip() for line in read_text(path).split("\n")]
    except ValueError as error:
        raise ValueError(f"Cannot read labels from {path}: {error}") from error
    lines = [line for line in lines if line and not line.startswith("# ")]
    known = set(map(plain_name, classes))
    return max(_without_numbers(lines), lines, key=lambda x: len(known & set(map(plain_name, x))))


def _without_numbers(lines: list[str]) -> list[str]:
    """The lines without their numbers, if those count them from 0 or 1."""
    matches = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    numbers = [int(match[1]) for match in matches]
    if numbers in (list(range(len(lines))), list(range(1, len(lines) + 1))):
        return [match[2] for match in matches]
    return lines


def grouped(prompts: Prompts) -> Groups:
    """Each label's texts, with templates filled. A text in a plain list is its own label."""
    if isinstance(prompts, str | bytes | set) or not isinstance(prompts, Iterable):
        raise ValueError(
            f"`prompts` must be a list of texts, or {{label: texts}}. Received: prompts={prompts!r}"
        )
    groups: Groups = {}
    pairs = prompts.items() if isinstance(prompts, Mapping) else ((p, [p]) for p in prompts)
    for label, given in pairs:
        several = isinstance(given, Iterable) and not isinstance(given, str)
        texts: list[Any] = list(given) if several else [given]
        if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
            raise ValueError(f"Each prompt must be a text. Received: {given!r} for {label!r}")
        if str(label) in groups:
            raise ValueError(f"Each class must be given once. Received: {label!r} twice")
        groups[str(label)] = texts
    groups = _with_templates_filled(groups)
    if not 0 < (count := sum(map(len, groups.values()))) <= MAX_PROMPTS:
        raise ValueError(f"There must be 1 to {MAX_PROMPTS:,} prompts. Received: {count:,}")
    return groups


def _with_templates_filled(groups: Groups) -> Groups:
    """Each label's prompts, with the label in every place for it.

    A template that has no label of its own is for all the classes, which must be bare names.
    """
    shared = {
        label: texts
        for label, texts in groups.items()
        if _PLACE.search(label) or (_TEMPLATES.fullmatch(label) and all(map(_PLACE.search, texts)))
    }
    classes = {label: texts for label, texts in groups.items() if label not in shared}
    if templates := [text for texts in shared.values() for text in texts]:
        if len(classes) == 1 and _CLASSES.fullmatch(heading := next(iter(classes))):
            classes = {name: [name] for name in classes[heading]}
        if not classes or any(texts != [label] for label, texts in classes.items()):
            raise ValueError(
                "A template needs the classes' bare names beside it, one a line, to fill it with. "
                f"Received: {templates[0]!r}"
            )
        classes = dict.fromkeys(classes, templates)
    return {label: [_filled(text, label) for text in texts] for label, texts in classes.items()}


def _filled(text: str, label: str) -> str:
    filled = _PLACE.sub(lambda _: label.replace("_", " "), text)
    if _OTHER_PLACE.search(filled):
        raise ValueError(f"Only {{}} or {{label}} can be filled in a prompt. Received: {text!r}")
    return filled


def read_prompts(path: Path) -> Groups:
    """Each label's prompts, in the file's order. A prompt with no label is its own."""
    try:
        text, suffix = read_text(path), path.suffix.lower()
        bare = _AROUND_JSON.sub("", text)
        start = bare.lstrip()
        if suffix == ".json" or (start[:1] in ("{", "[") and not _PLACE.match(start)):
            pairs = _from_json(bare)
        elif (table := _from_table(text)) is not None:
            pairs = table
        else:
            pairs = _from_lines(_without_marks(_lines(text, is_csv=suffix == ".csv")))
        if not pairs:
            raise ValueError("it holds no prompt")
        return _with_templates_filled(_by_label([(_tidy(x), _tidy(y)) for x, y in pairs]))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Cannot read prompts from {path}: {error}") from error


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _by_label(pairs: Pairs) -> Groups:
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
    """The rows under headings such as `label` and `prompt`, or None if there are no such."""
    for number, line in enumerate(text.split("\n")[:_TITLE_LINES], 1):
        delimiter = delimiter_of(line.lstrip("# ").replace('"', "")) or "\n"
        headings = [cell.strip(' "#*') for cell in line.rstrip(f" {delimiter}").split(delimiter)]
        prompts = [i for i, heading in enumerate(headings) if _PROMPT.fullmatch(heading)]
        labels = [i for i, heading in enumerate(headings) if _LABEL.fullmatch(heading)]
        # Alone, a word such as "text" may well be a class.
        if not prompts or not (labels or headings[prompts[0]].lower().startswith("prompt")):
            continue
        if len(prompts) > 1 or len(labels) > 1:
            raise ValueError(f"line {number} must head one column of prompts, and one of labels")
        if delimiter == "\n" and COMMENT.match(line):
            return None
        pairs = []
        for row in split_rows(text, delimiter.replace("\n", _NO_DELIMITER)):
            is_rule = not "".join(row.cells).strip("-:= ")
            if row.line <= number or is_rule or row.comment or row.cells == headings:
                continue
            pairs.append((row.cell((labels or prompts)[0]), row.cell(prompts[0])))
            if not all(pairs[-1]) or len(row.cells) > len(headings):
                raise ValueError(
                    f"line {row.line} must have one label and one prompt, in quotes if it holds "
                    f"{delimiter!r}. Received: {row.cells}"
                )
        return pairs
    return None


def _lines(text: str, is_csv: bool) -> list[str]:
    """The lines that are no comments, or the one column of a spreadsheet without headings."""
    lines = [line.strip() for line in text.split("\n")]
    if is_csv:
        rows = [row for row in split_rows(text, delimiter_of(text) or ",") if not row.comment]
        if wide := next((row for row in rows if len(row.cells) > 1), None):
            raise ValueError(
                f"line {wide.line} has several cells, so the table needs the headings `label` "
                f"and `prompt`. Received: {wide.cells}"
            )
        lines = [row.cells[0] for row in rows]
    return [line for line in lines if line and not COMMENT.match(line)]


def _without_marks(lines: list[str]) -> list[str]:
    """The lines without the bullets, numbers or quotes that make them a list."""
    items = [line for line in lines if not _PLACE.search(line)] or lines
    bare = items
    if all(map(_BULLET.match, items)):
        bare = [_BULLET.sub("", line) for line in items]
    elif all(map(_COUNTED.match, items)) and not all(re.match(r"\d+\s*[:\t]", x) for x in items):
        names = _without_numbers(items)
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
    if all(_TEMPLATES.fullmatch(match[1]) and _PLACE.search(match[2]) for match in named):
        lines = [match[2] if (match := _NAMED.fullmatch(line)) else line for line in lines]
    else:
        logger.warning(
            "Not every line is `label: prompt`, so each is a prompt as a whole, %r too", named[0][0]
        )
    return [(line, line) for line in lines]
