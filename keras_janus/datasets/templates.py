"""Prompts by class, and their templates, such as "a photo of a {}"."""

import re
from collections.abc import Iterable, Mapping, Sequence

_NAME = r"(?:label|class|category|object|name)(?:[ _]?name)?"
PLACE = re.compile(rf"\{{\{{? ?(?:{_NAME}|0|c)? ?\}}\}}?|\[{_NAME}\]|<{_NAME}>|%s\b", re.IGNORECASE)
_OTHER_PLACE = re.compile(r"\{[\w ]+\}")
TEMPLATES = re.compile(r"(prompt[ _])?templates?", re.IGNORECASE)
_CLASSES = re.compile(r"labels|classes|(class[ _]?)?names|categories", re.IGNORECASE)

MAX_PROMPTS = 100_000

Prompts = Sequence[str] | Mapping[str, str | Sequence[str]]
Groups = dict[str, list[str]]


def grouped(prompts: Prompts) -> Groups:
    """Each label's texts, with templates filled. A text in a plain list is its own label."""
    if isinstance(prompts, str | bytes | set) or not isinstance(prompts, Iterable):
        raise ValueError(
            f"`prompts` must be a list of texts, or {{label: texts}}. Received: prompts={prompts!r}"
        )
    groups: Groups = {}
    pairs = prompts.items() if isinstance(prompts, Mapping) else ((p, [p]) for p in prompts)
    for label, given in pairs:
        texts = (
            [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
        )
        if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
            raise ValueError(f"Each prompt must be a text. Received: {given!r} for {label!r}")
        if str(label) in groups:
            raise ValueError(f"Each class must be given once. Received: {label!r} twice")
        groups[str(label)] = texts
    groups = fill_templates(groups)
    if not 0 < (count := sum(map(len, groups.values()))) <= MAX_PROMPTS:
        raise ValueError(f"There must be 1 to {MAX_PROMPTS:,} prompts. Received: {count:,}")
    return groups


def fill_templates(groups: Groups) -> Groups:
    """Each label's prompts, with the label in every place for it.

    A template that has no label of its own is for all the classes, which must be bare names.
    """
    shared = {
        label: texts
        for label, texts in groups.items()
        if PLACE.search(label) or (TEMPLATES.fullmatch(label) and all(map(PLACE.search, texts)))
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
    filled = PLACE.sub(lambda _: label.replace("_", " "), text)
    if _OTHER_PLACE.search(filled):
        raise ValueError(f"Only {{}} or {{label}} can be filled in a prompt. Received: {text!r}")
    return filled
