"""Runs a command in this process, which has TensorFlow loaded already."""

import io
from contextlib import redirect_stdout
from typing import NamedTuple

from keras_janus.cli.app import app


class Done(NamedTuple):
    exit_code: int
    stdout: str
    exception: Exception | None = None


def invoke(arguments, catch_exceptions=True):
    """An error that `main` would print is returned, or else raised."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            return Done(app(list(map(str, arguments))), printed.getvalue())
        except Exception as error:
            if not catch_exceptions:
                raise
            return Done(1, printed.getvalue(), error)
