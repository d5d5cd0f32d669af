"""Arguments and printing that several commands share."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from keras_janus.core.terminal import printable

BundleArgument = Annotated[Path, typer.Argument(help="A folder written by `export`.")]
Threads = Annotated[
    int | None, typer.Option(min=1, help="The runtime's threads. Default: one a core, up to eight.")
]
DeviceOut = Annotated[
    Path | None, typer.Option(help="Also write a copy for a device without TensorFlow here.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text: int = 1) -> None:
    """Aligns the first `text` columns left and the rest right. No cell is ever cut short."""
    table = [list(map(printable, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = enumerate(zip(row, widths, strict=True))
        print("  ".join(c.ljust(w) if i < text else c.rjust(w) for i, (c, w) in cells).rstrip())
