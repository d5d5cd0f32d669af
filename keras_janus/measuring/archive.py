"""Labelling an archive into a CSV file, from wherever an earlier run stopped."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from keras_janus.core.files import check_output_file
from keras_janus.core.heap import trim_heap
from keras_janus.core.progress import track
from keras_janus.datasets.layouts import known_lists
from keras_janus.datasets.listing import Columns, Listing, Photo, origin_of
from keras_janus.edge.crew import Crew
from keras_janus.edge.files import FileClassifier
from keras_janus.edge.result import Result
from keras_janus.measuring.archive_file import ArchiveFile, open_archive_file
from keras_janus.media.images import ImageError
from keras_janus.media.regions import Region
from keras_janus.media.video import is_video
from keras_janus.planning.options import Rules
from keras_janus.teaching.discriminant import DEFAULT_KNOWN_SHARE

logger = logging.getLogger("keras_janus")

_LISTING_IN_MEMORY = 2**20  # Bytes.

_Task = tuple[Photo, list[str]]  # With the regions that lack a row.


def label_archive(
    crew: Crew,
    inputs: Sequence[Path],
    path: Path,
    regions: Mapping[str, Region],
    columns: Columns,
    clips: int,
) -> int:
    """Adds the rows that `path` lacks, and returns how many of all its rows are errors."""
    model = crew.model
    if not model.heads.manifest.task.has_classes:
        raise ValueError(
            f"{model.bundle.folder} holds an embedding model, which gives no labels for "
            "--predictions. `teach` gives it classes, and `classify --json` prints its vectors."
        )
    check_output_file("--predictions", path, [*inputs, *model.bundle.paths])
    files = FileClassifier(crew.answer, model.manifest, regions, clips)
    # Another folder may hold other photos of the same names.
    origin = os.path.relpath((origin_of(inputs) or Path.cwd()).resolve(), path.resolve().parent)
    settings = " ".join([f"input={origin}", *_settings(crew, files)])

    def work(task: _Task) -> tuple[_Task, Mapping[str, Result | ImageError]]:
        try:
            return task, {result.region or "": result for result in files.results(task[0].path)}
        except ImageError as error:
            cause, photo = str(error), Path(task[0].path)
            if not model.manifest.takes_video and is_video(photo):
                cause = f"{photo} is a video, which `classify` reads without --predictions"
            return task, dict.fromkeys(task[1], ImageError(cause))

    with (
        open_archive_file(path, model.heads.model_id, settings) as file,
        tempfile.SpooledTemporaryFile(_LISTING_IN_MEMORY) as spool,
    ):
        inside = any(path.resolve().is_relative_to(given.resolve()) for given in inputs)
        if inside and path in known_lists(path.parent, [()]):
            raise ValueError(
                f"Among photos, {path.name} is read as their true labels, so --predictions must "
                f"have another name. Received: {path}"
            )
        listing, names = (
            Listing(inputs, model.heads.manifest, columns, spool),
            list(regions or [""]),
        )
        trim_heap()
        count, earlier = sum(1 for _ in _tasks(listing, names, file)), file.rows
        file.mend()
        if earlier:
            logger.info("%s has %d rows, and files left to classify: %d", path, earlier, count)
        try:
            with closing(crew.map(work, _tasks(listing, names, file))) as answers:
                for _ in track(range(count), "Classifying") if count else ():
                    (photo, wanted), found = next(answers)
                    for region in wanted:
                        file.add(photo.name, photo.truth, region, found[region])
        except KeyboardInterrupt:
            logger.info("Stopped. The same command goes on from the end of %s", path)
            raise
    if count:
        logger.info("Wrote %d rows to %s", file.rows - earlier, path)
    if file.errors:
        logger.error("Rows of %s that have an `error`: %d of %d", path, file.errors, file.rows)
    return file.errors


def _tasks(listing: Listing, regions: list[str], file: ArchiveFile) -> Iterator[_Task]:
    has_row = file.checklist()
    for photo in listing:
        if wanted := [region for region in regions if not has_row(photo.name, region)]:
            yield photo, wanted


def _settings(crew: Crew, files: FileClassifier) -> Iterator[str]:
    """Those that change answers, and are not at their defaults."""
    model = crew.model
    usual = vars(Rules()) | {"known_share": DEFAULT_KNOWN_SHARE, "server": False}
    given = vars(model.rules) | {
        "known_share": model.known_share,
        "deadline_ms": crew.deadline_ms,
        "server": crew.has_link,
        "clips": files.clips if model.manifest.takes_video else None,
    }
    yield from (f"{name}={value}" for name, value in given.items() if value != usual.get(name))
    yield from (f"region={k}={','.join(map(str, sides))}" for k, sides in files.regions.items())
