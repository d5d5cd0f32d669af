"""Options that choose what runs a bundle's edge files."""

from typing import Annotated

import typer

Runtime = Annotated[str, typer.Option(help="litert, onnx, or auto: the faster one installed.")]
Providers = Annotated[
    list[str] | None,
    typer.Option(
        "--provider",
        metavar="NAME",
        help="One of ONNX Runtime's execution providers, the preferred first. Repeatable.",
    ),
]
