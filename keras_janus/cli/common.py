"""Options and printing that several commands share.

Cyclopts makes a command from a function: its arguments before `/` are positional, those after `*`
are flags, and their help is in the docstring. `options_of` adds the arguments of a `Bundle` method.
"""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import Parameter, Token
from cyclopts.validators import Number

from keras_janus.api import Bundle, Costs, PathLike, Row
from keras_janus.bundle.device import check_device_folder
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.task import TASKS, Task
from keras_janus.core.terminal import printable
from keras_janus.media.preprocessing import Region, check_region

Command = TypeVar("Command", bound=Callable[..., int | None])
T = TypeVar("T")

TABLE_WIDTH = 100


def option(
    text: str | None = None, *, least: float | None = None, most: float | None = None, **more: Any
) -> Parameter:
    """A flag's help, its limits, and any `more` of cyclopts's settings, such as its `group`."""
    if text is not None:
        more["help"] = text
    if least is not None:
        more |= {"converter": exact_number, "validator": Number(gte=least, lte=most)}
    return Parameter(**more)


def exact_number(kind: Any, tokens: Sequence[Token]) -> float:
    """Cyclopts itself would round 1.5 where a whole number is wanted."""
    return (int if kind in (int, int | None) else float)(tokens[0].value)


# For each positional argument, or a mistyped flag would be taken for its value.
Positional = Annotated[T, option(allow_leading_hyphen=False)]
BundlePath = Annotated[Positional[Path], option("A folder written by `export`.")]
AsJson = Annotated[bool, option("Print one JSON object a line.", name="--json")]
CaFile = Annotated[Path | None, option("The authority of an https server.")]
DeviceOut = Annotated[Path | None, option("Also write a copy for a device without TensorFlow.")]
Regions = Annotated[
    Sequence[str],
    option(
        "Look only at this part: left, top, right and bottom, from 0 to 1. May be repeated.",
        metavar="[NAME=]L,T,R,B",
    ),
]
FileColumn = Annotated[
    str | None,
    option("The list's column of files, by heading or by number from 1.", group="Data set"),
]
LabelColumn = Annotated[
    str | None,
    option(
        "The list's column of labels, by heading or by number from 1, or the level of the class "
        "folders: a number from 1, or `innermost`. `none` ignores all labels.",
        group="Data set",
    ),
]
Runtime = Annotated[
    str, option("litert, onnx, or auto: the faster one installed.", group="Runtime")
]
Providers = Annotated[
    Sequence[str],
    option(
        "One of ONNX Runtime's execution providers, the preferred first. May be repeated.",
        name="--provider",
        metavar="NAME",
        group="Runtime",
    ),
]
Threads = Annotated[
    int | None,
    option("The runtime's threads. Default: one a core, up to eight.", least=1, group="Runtime"),
]

# What a Python argument becomes on the command line: by its name, or else by its type.
_BY_NAME = {
    "file_column": FileColumn,
    "label_column": LabelColumn,
    "runtime": Runtime,
    "provider": Providers,
    "providers": Providers,
    "threads": Threads,
}
_NUMBERS = option(metavar="FLOAT (repeatable)")
_BY_TYPE = {
    PathLike: Path,
    PathLike | None: Path | None,
    PathLike | Sequence[PathLike] | None: Annotated[
        list[Path] | None, option(metavar="PATH (repeatable)")
    ],
    PathLike | Sequence[str] | None: Path | None,
    float | Sequence[float]: Annotated[list[float], _NUMBERS],
    Costs: Annotated[list[float] | None, _NUMBERS],
}


def options_of(
    source: Callable[..., object], /, **settings: Parameter
) -> Callable[[Command], Command]:
    """Makes each argument of `source` a flag of the command, with its default and its help.

    The command gets those that were given as `**options`. An argument that the command declares
    itself is left as it is there.

    Args:
        settings: An `option` for each flag that needs a group, limits, or other help.
    """

    def as_flag(argument: inspect.Parameter) -> inspect.Parameter:
        kind: Any = argument.annotation
        if isinstance(kind, str):  # A model or its preprocessing, which a command takes by name.
            kind = str | None
        kind = _BY_NAME.get(argument.name) or _BY_TYPE.get(kind, kind)
        kind = Annotated[kind, settings.get(argument.name, Parameter())]
        return argument.replace(kind=argument.KEYWORD_ONLY, annotation=kind)

    def decorate(command: Any) -> Any:
        own, theirs = inspect.signature(command).parameters, inspect.signature(source).parameters
        flags = [as_flag(x) for name, x in theirs.items() if name not in ("self", *own)]
        declared = [x for x in own.values() if x.kind is not x.VAR_KEYWORD]
        command.__signature__ = inspect.Signature(sorted(flags + declared, key=lambda x: x.kind))
        command.__doc__ = source.__doc__
        return command

    return decorate


def parse_regions(texts: Sequence[str]) -> dict[str, Region]:
    """In the order given. A region with no name is named by its place: "1", "2" and so on."""
    regions: dict[str, Region] = {}
    for place, text in enumerate(texts, 1):
        name, _, sides = text.rpartition("=")
        name = name.strip() or str(place)
        if name in regions:
            raise ValueError(
                f"Two regions are named {name!r:.100}. Received: --region {text!r:.100}"
            )
        try:
            regions[name] = check_region([float(side) for side in sides.split(",")])
        except ValueError:
            raise ValueError(
                "A region is [NAME=]LEFT,TOP,RIGHT,BOTTOM, as shares of the picture from 0 to 1, "
                "with left under right and top under bottom, such as plate=0,0,0.5,1. "
                f"Received: --region {text!r:.100}"
            ) from None
    return regions


@contextmanager
def updated(folder: Path, device_out: Path | None) -> Iterator[Bundle]:
    """The bundle for a command that changes it, and whose device copy is then written."""
    bundle = Bundle(folder)
    if device_out:
        check_device_folder(folder, device_out)
    yield bundle
    if device_out:
        bundle.write_device_copy(device_out)


def task_of(folder: Path) -> Task:
    return TASKS[BundleFolder.open(folder).output_kind]


def print_json(rows: Iterable[Row]) -> None:
    for row in rows:
        print(json.dumps(row))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], text: int = 1, keys: int = 1
) -> None:
    """Aligns the first `text` columns left and the rest right. No cell is ever cut short.

    Columns that do not fit go on in another table below, which repeats the first `keys` columns.
    """
    columns = []
    for place, cells in enumerate(zip(headings, *rows, strict=True)):
        shown, align = list(map(printable, cells)), str.ljust if place < text else str.rjust
        width = max(map(len, shown))
        columns.append([align(cell, width) for cell in shown])
    # Very long names make a table too wide anyway, and more tables would not help.
    room = max(TABLE_WIDTH - len("  ".join(x[0] for x in columns[:keys])), TABLE_WIDTH // 3)
    parts: list[list[list[str]]] = [[]]
    for column in columns[keys:]:
        if parts[-1] and sum(len(x[0]) + 2 for x in (*parts[-1], column)) > room:
            parts.append([])
        parts[-1].append(column)
    for number, part in enumerate(parts):
        lines = ("  ".join(cells).rstrip() for cells in zip(*columns[:keys], *part, strict=True))
        print("\n" * bool(number) + "\n".join(lines))
