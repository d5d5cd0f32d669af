"""Prompts with a place for the class's name, such as "a photo of a {}"."""

import re

_NAME = r"(?:label|class|category|object|name)(?:[ _]?name)?"
PLACE = re.compile(rf"\{{\{{? ?(?:{_NAME}|0|c)? ?\}}\}}?|\[{_NAME}\]|<{_NAME}>|%s\b", re.IGNORECASE)
_OTHER_PLACE = re.compile(r"\{[\w ]+\}")
TEMPLATES = re.compile(r"(prompt[ _])?templates?", re.IGNORECASE)
_CLASSES = re.compile(r"labels|classes|(class[ _]?)?names|categories", re.IGNORECASE)

Groups = dict[str, list[str]]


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
