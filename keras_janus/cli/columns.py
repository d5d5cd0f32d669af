"""Options that name the columns of an image list or a trace."""

from typing import Annotated

import typer

_HOW = "by heading or by number from 1"

FileColumn = Annotated[str | None, typer.Option(help=f"The list's column of files, {_HOW}.")]
LabelColumn = Annotated[
    str | None,
    typer.Option(
        help=f"The list's column of labels, {_HOW}, or the level of the class folders: a "
        "number from 1, or `innermost`. `none` ignores all labels."
    ),
]
TimeColumn = Annotated[str | None, typer.Option(help=f"The trace's column of times, {_HOW}.")]
RateColumn = Annotated[str | None, typer.Option(help=f"The trace's column of rates, {_HOW}.")]
DecimalMark = Annotated[
    str | None, typer.Option(help="The trace's decimal mark, `.` or `,`, where 1.234 is ambiguous.")
]
