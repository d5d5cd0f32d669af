"""Lessons as class folders."""

import logging
import re
from pathlib import Path

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.lessons import read_lessons, read_pictures
from keras_janus.core.files import write_atomically

logger = logging.getLogger("keras_janus")

# What some file system refuses in a name, or would hide.
_UNSAFE = re.compile(r'[/\\:*?"<>|]|^\.|[. ]$')
_LONGEST_BYTES = 240


def write_lessons(bundle: BundleFolder, folder: Path) -> int:
    """Writes each lesson's picture under its id, in a folder of its label. Says how many."""
    lessons = read_lessons(bundle)
    if not lessons.lessons:
        raise ValueError(f"{bundle.folder} has no lessons")
    names: dict[str, str] = {}
    taken = set[str]()
    for label in sorted(lessons.labels, key=lambda x: bool(_UNSAFE.search(x))):
        name = _UNSAFE.sub("_", label).encode()[:_LONGEST_BYTES].decode(errors="ignore")
        names[label] = name = f"{name} {len(names)}" if name.casefold() in taken else name
        taken.add(name.casefold())
        if name != label:
            logger.warning("No folder can be called %r, so its lessons are in %r", label, name)
    for pack in dict.fromkeys(x.pack for x in lessons.lessons):
        if problem := bundle.problem(pack):
            lost = [x for x in lessons.lessons if x.pack == pack]
            logger.warning("%s, so its %d pictures are left out", problem, len(lost))
            lessons = lessons.without(lost)
    paths = {x: folder / names[x.label] / f"{x.picture}.jpg" for x in lessons.lessons}
    wanted = {path.name: path for path in paths.values()}
    if stale := [x for x in folder.glob("*/*.jpg") if wanted.get(x.name, x) != x]:
        logger.warning(
            "%d pictures, such as %s, now have another label too: delete those older copies",
            *(len(stale), stale[0]),
        )
    for lesson, jpeg in read_pictures(bundle, lessons.lessons):
        write_atomically(paths[lesson], jpeg)
    return len(paths)
