"""Arguments and printing that several commands share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keras_janus.core.terminal import printable

if TYPE_CHECKING:
    from keras_janus.api import Bundle
    from keras_janus.core.task import Task

BundleArgument = Annotated[Path, typer.Argument(help="A folder written by `export`.")]
Threads = Annotated[
    int | None, typer.Option(min=1, help="The runtime's threads. Default: one a core, up to eight.")
]
DeviceOut = Annotated[
    Path | None, typer.Option(help="Also write a copy for a device without TensorFlow here.")
]
Replace = Annotated[
    bool, typer.Option("--replace", help="Allow the loss of trained or measured work.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]


@contextmanager
def updated(folder: Path, device_out: Path | None) -> Iterator["Bundle"]:
    """The bundle for a command that changes it, and whose device copy is then written."""
    from keras_janus.api import Bundle
    from keras_janus.bundle.device import check_device_folder

    bundle = Bundle(folder)
    if device_out:
        check_device_folder(folder, device_out)
    yield bundle
    if device_out:
        bundle.write_device_copy(device_out)


def task_of(folder: Path) -> "Task":
    from keras_janus.bundle.folder import BundleFolder
    from keras_janus.core.task import TASKS

    return TASKS[BundleFolder.open(folder).output_kind]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text: int = 1) -> None:
    """Aligns the first `text` columns left and the rest right. No cell is ever cut short."""
    table = [list(map(printable, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = enumerate(zip(row, widths, strict=True))
        print("  ".join(c.ljust(w) if i < text else c.rjust(w) for i, (c, w) in cells).rstrip())
