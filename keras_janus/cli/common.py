"""Arguments and printing that several commands share."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

BundleArgument = Annotated[Path, typer.Argument(help="A folder written by `export`.")]
Threads = Annotated[
    int | None, typer.Option(min=1, help="LiteRT's threads. Default: one a core, up to eight.")
]
DeviceOut = Annotated[
    Path | None, typer.Option(help="Also write a copy for a device without TensorFlow here.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]

_QUIET_SECONDS = 10


def track(items: Sequence[Any], description: str) -> Iterator[Any]:
    """Shows a bar on a terminal, and a line now and then in a log."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
            yield from progress.track(items, description=description)
        return
    shown = -float("inf")
    for done, item in enumerate(items):
        if time.monotonic() - shown > _QUIET_SECONDS:
            print(f"{description}: {done}/{len(items)}", file=sys.stderr)
            shown = time.monotonic()
        yield item


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text: int = 1) -> None:
    """Aligns the first `text` columns left and the rest right. No cell is ever cut short."""
    table = [headings, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = enumerate(zip(row, widths, strict=True))
        print("  ".join(c.ljust(w) if i < text else c.rjust(w) for i, (c, w) in cells).rstrip())
