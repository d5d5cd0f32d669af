"""From labels as people write them to a model's class numbers."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from keras_janus.core.names import plain_name
from keras_janus.datasets.numbers import is_missing, parse_number, shown_mark

logger = logging.getLogger("keras_janus")

_WORDNET_ID = re.compile(r"n\d{8}\b")


def match_labels(texts: Sequence[str], names: Sequence[str], count: int) -> dict[str, list[int]]:
    """The classes that each distinct text may mean. A text that says `no label` is left out."""
    mark = shown_mark(texts) or "."
    numbers = {text: _whole_number(text, mark) for text in texts}
    tables = _name_tables(names)
    by_name = {text: _named(text, numbers[text], tables) for text in texts}
    texts = [text for text in texts if by_name[text] or not is_missing(text)]
    if len(texts) == count and all(
        _WORDNET_ID.fullmatch(text) and not by_name[text] for text in texts
    ):
        logger.warning(
            "The labels are WordNet ids, one a class, and are read in sorted order, as ImageNet's "
            "are"
        )
        return {text: [index] for index, text in enumerate(sorted(texts))}
    whole = {text: number for text in texts if (number := numbers[text]) is not None}
    if (
        set(whole.values()) == set(range(1, count + 1))
        and count > 2
        and not any(map(by_name.get, whole))
    ):
        logger.warning("The labels run from 1 to %d, and are read as counted from 1", count)
        whole = {text: number - 1 for text, number in whole.items()}
    by_number = {text: [n] if 0 <= n < count else [] for text, n in whole.items()}
    # Where classes are named by numbers, all such labels are names or all are indices.
    unnamed = [text for text in whole if not by_name[text]]
    clashing = [text for text in whole if by_name[text] and by_name[text] != by_number[text]]
    if clashing and all(by_number.values()):
        kind = f"indices, since {unnamed[0]!r} is no name" if unnamed else "names"
        logger.warning("The classes are named by numbers. The labels are read as %s", kind)
        if unnamed:
            by_name |= by_number
    elif clashing:
        by_number = {}
    return {text: by_name[text] or by_number.get(text, []) for text in texts}


def class_order(own: Sequence[str] | None, wanted: Sequence[str] | None, count: int) -> list[int]:
    """For each of the `wanted` classes, its index among a network's `own`, by name if both have
    names. Classes that share a name keep their order.
    """
    if not own or not wanted or list(map(plain_name, own)) == list(map(plain_name, wanted)):
        return list(range(count))
    tables, order = _name_tables(wanted), dict[int, int]()
    for index, name in enumerate(own):
        spellings = name, *name.split(",")
        found = (x for text in spellings for x in _named(text, _whole_number(text, "."), tables))
        free = [place for place in found if place not in order]
        if not free:
            raise ValueError(
                "The network must have the bundle's classes. `labels` gives it other names, and "
                f"`distill --student` trains it for these. Received: {name[:80]!r} as class {index}"
            )
        order[index if index in free else free[0]] = index
    return [order[place] for place in range(count)]


def explain(text: str, matches: Mapping[str, list[int]], count: int) -> str:
    """Why `text` gives no single class."""
    if len(matches[text]) > 1:
        return f"{text!r} names more than one class: {matches[text][:10]}. Give its number instead"
    numbers = {_whole_number(other, ".") for other in matches}
    hint = ""
    if _WORDNET_ID.match(text):
        hint = ". WordNet ids need a model whose names hold them, or a list with every class"
    elif _whole_number(text, ".") == count and 0 not in numbers:
        hint = ". If the labels count from 1, take 1 from each"
    elif _whole_number(text, ".") in range(count):
        hint = ". The classes are named by numbers, and the list mixes names with indices"
    return (
        f"a label must be one class's name, or its number from 0 to {count - 1}. "
        f"Received: {text[:80]!r}{hint}"
    )


def _name_tables(names: Sequence[str]) -> list[dict[str, list[int]]]:
    """Classes by exact name, by name however it is spelled, and by any one part of the name."""
    tables: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(3)]
    exact, loose, parts = tables
    for index, name in enumerate(names):
        exact[name].append(index)
        number = _whole_number(name, ".")
        loose[plain_name(name) if number is None else str(number)].append(index)
        # ImageNet's names list synonyms, and may start with a WordNet id.
        for part in {_without_id(name), *map(plain_name, re.split(r",|(?<=^n\d{8})", name))}:
            parts[part].append(index)
    return tables


def _named(text: str, number: int | None, tables: list[dict[str, list[int]]]) -> list[int]:
    exact, loose, parts = tables
    if number is not None:
        return exact.get(text) or loose.get(str(number), [])
    spellings = [plain_name(text), *_WORDNET_ID.findall(plain_name(text)), _without_id(text)]
    found = (table.get(spelling) for spelling in spellings if spelling for table in (loose, parts))
    return exact.get(text) or next(filter(None, found), [])


def _without_id(name: str) -> str:
    return re.sub(r"^n\d{8} ", "", plain_name(name))


def _whole_number(text: str, mark: str) -> int | None:
    number = parse_number(text, mark)
    return int(number) if number is not None and number.is_integer() else None
